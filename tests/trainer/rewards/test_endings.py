"""What the end of an episode is worth: to the wrapper, to P-IQL, and in scores and relabelled rewards."""

import json
from dataclasses import replace

import gymnasium
import numpy as np
import pyarrow.parquet as pq
import pytest

import trainer
from data_cards import Episode, Pair, PrefkitError, write_dataset
from trainer.rewards.endings import ending_worths

pytestmark = pytest.mark.slow
STEPS = 12


@pytest.fixture(autouse=True)
def short_card(monkeypatch):
    monkeypatch.setattr("data_cards.card.body.add_pictures", lambda draft, facts: {})


class Drive(gymnasium.Env):
    """A step earns ``living`` plus its speed. It ends above a speed of 0.9, and with ``flags`` also below -0.9."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, living=1, flags=False):
        self.living, self.flags = living, flags

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        speed, self.steps = float(action[0]), self.steps + 1
        ends, info = (abs(speed) if self.flags else speed) > 0.9, {"is_success": speed < -0.9} if self.flags else {}
        return np.zeros(1, np.float32), self.living + speed, ends, self.steps == 100, info


def drives(living, flags=False):
    """Thirty episodes that are cut off, then thirty that end. With ``flags``, half of those succeed."""
    rng, episodes = np.random.default_rng(0), []
    for seed in range(60):
        speeds, ends = rng.uniform(-0.5, 0.7, STEPS if seed < 30 else 3 + seed % 4), seed >= 30
        success = (ends and seed % 2 == 1) if flags else None
        speeds[-1] = (-1 if success else 1) if ends else speeds[-1]
        arrays = {"observations": np.zeros((len(speeds) + 1, 1)), "actions": speeds[:, None]}
        facts = {"seed": seed, "terminated": ends, "success": success, "rewards": living + speeds}
        episodes.append(Episode(task="drive", policy="p", **arrays, **facts))
    return episodes


def compared(a, b, label=None, length=None):
    """The last ``length`` steps of each, or all. Without a ``label``, a formula compares their returns."""
    n, m = length or len(a), length or len(b)
    one, other = float(a.rewards[-n:].sum()), float(b.rewards[-m:].sum())
    verdict = {"label": float(one > other), "score_a": one, "score_b": other} if label is None else {"label": label}
    sides = {"episode_a": a.episode_id, "start_a": len(a) - n, "episode_b": b.episode_id, "start_b": len(b) - m}
    return Pair(task="drive", instruction="drive", **sides, length=n, length_b=m, annotator="t", **verdict)


def stored(folder, episodes, endings=()):
    pairs = [compared(episodes[a], episodes[b]) for a in range(30) for b in range(a)]
    return write_dataset(folder / "data", {"train": episodes}, [*pairs, *endings], tasks={"drive": "drive"}).root


def fitted(folder, episodes, endings=(), **settings):
    data = stored(folder, episodes, endings)
    return trainer.train(trainer.BTSettings(data=data, steps=150, hidden_size=16, **settings), folder / "bt")


def earned(env, speed, discount=0.99):
    """The discounted return of holding ``speed``."""
    env.reset(seed=0)
    results = [env.step(np.float32([speed]))]
    while not any(results[-1][2:4]):
        results.append(env.step(np.float32([speed])))
    return sum(discount**step * result[1] for step, result in enumerate(results))


def pays_to_end(reward, **options):
    """Whether ending at once beats every steady speed, or loses to every one. Anything between fails."""
    env = trainer.LearnedReward(Drive(), reward, "drive", **options)
    (verdict,) = {earned(env, 1) > earned(env, speed) for speed in (0, 0.3, 0.6)}
    return verdict


@pytest.mark.parametrize("count", [1, 30])
@pytest.mark.parametrize(("living", "good"), [(1, False), (-2, True)])
def test_sums_say_what_an_ending_is_worth_however_few(tmp_path, living, good, count):
    episodes = drives(living)
    run = fitted(tmp_path, episodes, map(compared, episodes[30 : 30 + count], episodes), lengths="sum")
    assert pays_to_end(run) == good
    ended = {episode.episode_id: episode.terminated for episode in episodes}
    assert ended[trainer.score_episodes(run)[0].episode_id] == good
    rows = pq.read_table(trainer.relabel(run)).to_pylist()
    assert {(ended[row["episode_id"]], row["ending_worth"]) for row in rows} == {(True, 0), (False, None)}
    assert ended[max(rows, key=lambda row: sum(row["rewards"]))["episode_id"]] == good


@pytest.mark.parametrize("length", [None, 3])
@pytest.mark.parametrize("labels", [[0], [1], [0, 1, 0], [1, 1, 0]])
def test_people_say_so_by_means_and_equal_lengths_too(tmp_path, labels, length):
    episodes = drives(1)
    endings = [compared(episodes[30 + n], episodes[n], label, length) for n, label in enumerate(labels)]
    assert pays_to_end(fitted(tmp_path, episodes, endings)) == (np.mean(labels) > 0.5)


@pytest.mark.parametrize("case", ["no label", "conflict", "goals and crashes", "a formula that likes the speed"])
def test_an_ending_that_nothing_speaks_of_is_asked_about(tmp_path, case):
    episodes = drives(1)
    faster = [(a, b) for a, b in zip(episodes[30:], episodes, strict=False) if (a.rewards[-3:] > b.rewards[-3:]).all()]
    endings = {"no label": [], "conflict": [compared(episodes[30 + n], episodes[n], n, 3) for n in (0, 1)]}
    endings["goals and crashes"] = [compared(episodes[30 + n], episodes[n], float(n < 6), 3) for n in range(10)]
    run = fitted(tmp_path, episodes, endings.get(case, [compared(a, b, length=3) for a, b in faster]))
    assert faster
    assert pq.read_table(trainer.relabel(run))["ending_worth"].null_count == len(episodes)
    with pytest.raises(PrefkitError, match="ending="):
        pays_to_end(run)
    assert [pays_to_end(run, ending=ending) for ending in ("bad", "good")] == [False, True]
    plain = trainer.load_reward(run).rewards(np.zeros((1, 1)), np.ones((1, 1)), "drive")[0]
    assert earned(trainer.LearnedReward(Drive(), run, "drive", discount=0), 1) == pytest.approx(plain)
    with pytest.raises(PrefkitError, match="good"):
        pays_to_end(run, ending="goal")


@pytest.mark.parametrize("recorded", [60, 30])
def test_success_flags_tell_a_goal_from_a_crash_though_the_data_held_neither(tmp_path, recorded):
    run = fitted(tmp_path, drives(1, flags=True)[:recorded])
    for discount in (0.9, 0.99):
        env = trainer.LearnedReward(Drive(flags=True), run, "drive", discount=discount)
        crash, slow, quick, goal = (earned(env, speed, discount) for speed in (1, 0, 0.6, -1))
        assert crash < slow < quick < goal
    with pytest.raises(PrefkitError, match="ending="):
        pays_to_end(run)


def test_recorded_successes_say_nothing_of_an_ending_that_has_no_flag(tmp_path):
    episodes = drives(1, flags=True)
    with pytest.raises(PrefkitError, match="ending="):
        pays_to_end(fitted(tmp_path, episodes[:30] + episodes[31::2]))


@pytest.mark.parametrize("label", [0, 1])
def test_an_environments_flag_overrules_what_people_said_of_endings_without_one(tmp_path, label):
    episodes = drives(1)
    run = fitted(tmp_path, episodes, [compared(episodes[30], episodes[0], label, 3)])
    crash, slow, quick, goal = (
        earned(trainer.LearnedReward(Drive(flags=True), run, "drive"), v) for v in (1, 0, 0.6, -1)
    )
    assert crash < slow < quick < goal


def test_a_high_grade_says_that_an_ending_is_good_where_a_formula_would_not():
    episodes = drives(1)
    ended, cut_off = episodes[30], episodes[0]
    rewards = {ended.episode_id: np.ones(len(ended)), cut_off.episode_id: np.zeros(len(cut_off))}
    pair = replace(compared(ended, cut_off, 1), score_a=5, score_b=1)
    assert ending_worths([pair], episodes, rewards, summed=False) == {}
    graded = ending_worths([replace(pair, annotator="grades/me")], episodes, rewards, summed=False)
    assert min(graded.values()) > 1


def test_relabel_gives_each_kind_of_ending_its_worth(tmp_path):
    episodes = drives(1, flags=True)
    rows = {row["episode_id"]: row for row in pq.read_table(trainer.relabel(fitted(tmp_path, episodes))).to_pylist()}
    steps = np.concatenate([rows[episode.episode_id]["rewards"] for episode in episodes[:30]])
    crash, goal = (rows[episode.episode_id]["ending_worth"] for episode in episodes[30:32])
    assert crash < steps.min() < steps.max() < goal


def test_a_run_of_the_first_releases_asks_unless_it_learned_from_sums(tmp_path):
    episodes = drives(1)
    run = fitted(tmp_path, episodes, map(compared, episodes[30:], episodes), lengths="sum")
    model = {key: value for key, value in run.config["model"].items() if key not in ("offsets", "ending_worths")}
    (run.path / "config.json").write_text(json.dumps(run.config | {"model": model}))
    assert not pays_to_end(run.path)
    (run.path / "config.json").write_text(json.dumps(run.config | {"model": model | {"counted_tasks": []}}))
    with pytest.raises(PrefkitError, match="ending="):
        pays_to_end(run.path)
    assert not pays_to_end(run.path, ending="bad")


@pytest.mark.parametrize(("living", "good"), [(1, False), (-2, True)])
def test_steering_keeps_an_ending_good_or_bad(tmp_path, living, good):
    episodes = drives(living)
    model = trainer.load_reward(fitted(tmp_path, episodes, map(compared, episodes[30:], episodes), lengths="sum"))
    for sign in (5, -5):
        assert pays_to_end(model.along(sign * model.task_embeddings[0], task_weight=1)) == good


def test_vector_environments_are_wrapped_one_by_one(tmp_path):
    episodes = drives(1)
    run = fitted(tmp_path, episodes, [compared(episodes[30], episodes[0], 0)])
    envs = gymnasium.vector.SyncVectorEnv([lambda: trainer.LearnedReward(Drive(), run, "drive")] * 2)
    envs.reset(seed=0)
    assert envs.step(np.float32([[1], [0]]))[1][0] == earned(trainer.LearnedReward(Drive(), run, "drive"), 1)
    with pytest.raises(PrefkitError, match="make_vec"):
        trainer.LearnedReward(envs, run, "drive")


def lead_over_cloning(data, out, **settings):
    """How much faster P-IQL drives than its clone. The fastest action of the data is the one that ends an episode."""
    sizes = {"steps": 300, "cloning_steps": 100, "hidden_size": 16, "learning_rate": 5e-3, "batch_size": 128}
    sizes |= {} if "reward" in settings else {"reward_steps": 100}
    run = trainer.train(trainer.PIQLSettings(data=data, discount=0.9, temperature=0.05, **sizes, **settings), out)
    return float(trainer.load_policy(run)(np.zeros(1))[0] - trainer.load_policy(run, clone=True)(np.zeros(1))[0])


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(("living", "good"), [(1, False), (-2, True)])
def test_iql_obeys_one_label(tmp_path, living, good, given):
    episodes = drives(living)
    run = fitted(tmp_path, episodes, [compared(episodes[30], episodes[0])], lengths="sum")
    settings = {"reward": str(run.path)} if given else {"lengths": "sum"}
    assert (lead_over_cloning(tmp_path / "data", tmp_path / "piql", **settings) > 0.5) == good


def test_iql_obeys_success_flags(tmp_path):
    assert lead_over_cloning(stored(tmp_path, drives(1, flags=True)), tmp_path / "piql") < -0.3


@pytest.mark.parametrize("given", [False, True])
def test_iql_asks_before_it_trains_where_nothing_speaks(tmp_path, given):
    run = fitted(tmp_path, drives(1))
    data, settings = tmp_path / "data", {"reward": str(run.path)} if given else {}
    with pytest.raises(PrefkitError, match="--ending"):
        lead_over_cloning(data, tmp_path / "bad", **settings)
    bad, good = (lead_over_cloning(data, tmp_path / ending, ending=ending, **settings) for ending in ("bad", "good"))
    assert bad < 0.5 < good
