"""Readouts, and scoring and steering by a sentence, on a toy robot that is judged by two aspects."""

import csv
import itertools
import json
import shutil
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from scipy.stats import spearmanr

import annotators
import trainer
from data_cards import Episode, Pair, PrefkitError, write_dataset

REASONS = {
    "fast": (0, 1, ["it moves faster", "the hand is quicker", "it hurries"]),
    "slow": (0, -1, ["it moves more slowly", "the hand is slower", "it takes its time"]),
    "high": (1, 1, ["it holds the hand higher", "the arm is raised", "it stays far above the table"]),
}
SMALL = {"steps": 300, "batch_size": 64, "hidden_size": 32, "language_model": "sentence-transformers/all-MiniLM-L6-v2"}


def toy(folder, change=lambda pair, split: pair):
    """The tasks share a sentence. Only the reasons of one say slow, and those of the other fast or high."""
    rng, episodes, pairs = np.random.default_rng(0), {"train": [], "validation": []}, []
    for (task, keys), (split, count) in itertools.product(
        {"=one": ["slow"], "two": ["fast", "high"]}.items(), {"train": 30, "validation": 10}.items()
    ):
        made = [
            Episode(task=task, policy="p", observations=rng.normal(size=(5, 1)), actions=rng.normal(style, 0.3, (4, 2)))
            for style in rng.normal(size=(count, 2))
        ]
        episodes[split] += made
        for a, b in itertools.combinations(made, 2):
            column, sign, sentences = REASONS[key := keys[rng.integers(len(keys))]]
            label = float(sign * (a.actions - b.actions)[:, column].sum() > 0)
            ids = {"episode_a": a.episode_id, "start_a": 0, "episode_b": b.episode_id, "start_b": 0, "length": 4}
            words = {"instruction": "do it", "reason": sentences[rng.integers(3)], "reason_key": key, "annotator": "x"}
            pairs.append(change(Pair(task=task, label=label, **ids, **words), split))
    return write_dataset(folder, episodes, pairs)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return toy(tmp_path_factory.mktemp("toy") / "data")


@pytest.fixture(scope="module")
def run(data):
    return trainer.train(trainer.RFPSettings(data=data.root, readout="reasons", **SMALL), data.root.parent / "run")


@pytest.mark.slow
def test_a_task_is_scored_along_its_own_training_reasons(run):
    assert run.metrics["accuracy"]["validation"]["=one"] > 0.9
    assert run.metrics["task_readout_accuracy"]["validation"]["=one"] < run.metrics["accuracy"]["validation"]["=one"]
    assert trainer.evaluate_reward(run)["accuracy"] == run.metrics["accuracy"]
    model, faster = trainer.load_reward(run), np.array([[-1.0, 0], [1, 0]])
    assert [np.diff(model.rewards(np.zeros((2, 1)), faster, task))[0] > 0 for task in ("=one", "two")] == [False, True]
    with pytest.raises(PrefkitError, match="knows no task 'dance'"):
        model.rewards(np.zeros((2, 1)), faster, "three", instruction="dance")


@pytest.mark.slow
def test_a_test_pairs_reason_reaches_no_weight_and_no_prediction(run, tmp_path):
    def lie(pair, split):
        return pair if split == "train" else replace(pair, reason=f"side {pair.choice} wins", reason_key=pair.choice)

    other = toy(tmp_path / "data", lie)
    again = trainer.train(trainer.RFPSettings(data=other.root, readout="reasons", **SMALL), tmp_path / "run")
    assert (again.path / "model.safetensors").read_bytes() == (run.path / "model.safetensors").read_bytes()
    regrouped = {"accuracy_by_reason": None}  # The same predictions, sorted by the reasons.
    assert (again.metrics | regrouped, again.config["model"]) == (run.metrics | regrouped, run.config["model"])


@pytest.mark.slow
def test_a_run_that_is_resumed_after_its_last_step_has_the_same_readout(run, tmp_path):
    folder = shutil.copytree(run.path, tmp_path / "run")
    (folder / "metrics.json").unlink()
    again = trainer.train(trainer.RFPSettings(), folder, resume=True)
    assert (again.metrics, again.config["model"]) == (run.metrics, run.config["model"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sentence", "key"),
    [("it is fast", "fast"), ("go slowly", "slow"), ("keep the hand high", "high")],
)
def test_a_new_wording_ranks_episodes_by_what_it_means(sentence, key, run, data, command, tmp_path):
    command("pref-train", "score", run, "--by", sentence)
    assert "warning" not in command.notices
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert [(row["task"], int(row["rank"])) for row in rows] == list(itertools.product(["'=one", "two"], range(1, 41)))
    column, sign, _ = REASONS[key]
    true = {e.episode_id: sign * e.actions[:, column].mean() for split in data.splits for e in data.episodes(split)}
    assert spearmanr([(float(row["score"]), true[row["episode_id"]]) for row in rows])[0] > 0.9


@pytest.mark.slow
def test_a_score_is_the_mean_reward_and_only_earlier_scores_are_replaced(run, data, tmp_path):
    scored = {each.episode_id: each.score for each in trainer.score_episodes(run, out=tmp_path / "scores.csv")}
    episode = data.episodes()[0]
    rewards = trainer.load_reward(run).rewards(episode.observations, episode.actions, episode.task)
    assert scored[episode.episode_id] == pytest.approx(rewards.mean(), abs=1e-5)
    assert len(trainer.score_episodes(run, tasks="two", out=tmp_path / "scores.csv")) == 40
    (tmp_path / "mine.csv").write_text("my,notes\n")
    with pytest.raises(PrefkitError, match="is not the scores"):
        trainer.score_episodes(run, out=tmp_path / "mine.csv")


@pytest.mark.slow
@pytest.mark.parametrize(
    "sentence",
    [
        "interest rates fell in March",
        "fast and quiet",
        "too slow",
        "+speed",
        "+fast -fast",
        "high, -fast",
        "- fast",
        "fast-",
        "not high and slow",
    ],
)
def test_a_sentence_that_is_unclear_is_refused_with_the_aspects(sentence, run):
    with pytest.raises(PrefkitError, match=r"(?s)\+slow.*\+high"):
        trainer.score_episodes(run, by=sentence)


TYPED = {
    "fast": ["quicker", "the other one was so slow", "it moves fatser"],
    "slow": ["it is slower", "the other one was rushing", "too fast"],
    "high": ["the other one was jerky", "less jerky", "the other shakes a lot"],
}


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    """The second action stands for smoothness here, of which the reasons speak only by the loser's fault."""

    def retype(pair, split):
        return replace(
            pair, reason=TYPED[pair.reason_key][REASONS[pair.reason_key][2].index(pair.reason)], reason_key=None
        )

    data = toy(tmp_path_factory.mktemp("typed") / "data", retype)
    return trainer.train(trainer.RFPSettings(data=data.root, **SMALL), data.root.parent / "run")


def follows(model, weights):
    actions = np.random.default_rng(0).normal(size=(200, 2))
    return spearmanr(model.rewards(np.zeros((200, 1)), actions, "two"), actions @ weights)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sentence", "weights"),
    [
        ("jerky", [0, -1]),
        ("not shaky", [0, 1]),
        ("the other one was jerky", [0, 1]),
        ("slow", [-1, 0]),
        ("the other one was slower", [1, 0]),
        ("smooth and fast", [1, 1]),
        ("slow smooth movements", [-1, 1]),
        ("least smooth", [0, -1]),
        ("dont be jerky", [0, 1]),
        ("-speed", [-1, 0]),
        ("\N{EN DASH}speed", [-1, 0]),
    ],
)
def test_after_free_text_a_sentence_is_scored_the_way_it_says(sentence, weights, typed):
    model = trainer.load_reward(typed)
    assert follows(model.by(sentence), weights) > 0.85
    assert follows(model.preferring(sentence, 50), weights) > 0.85


@pytest.mark.slow
def test_a_run_with_ungrouped_text_is_refused_as_those_of_earlier_releases_are(typed, tmp_path):
    path = shutil.copytree(typed.path, tmp_path / "run") / "config.json"
    config = json.loads(path.read_text())
    config["model"]["reasons"] = {text: {"sentences": [text], "spread": 1} for text in TYPED["high"]}
    path.write_text(json.dumps(config))
    with pytest.raises(PrefkitError, match="pref-gen reasons"):
        trainer.load_reward(path.parent).by("jerky")


@pytest.mark.slow
def test_training_follows_a_corrected_sheet_and_free_text_gets_its_encoder(tmp_path):
    data = toy(tmp_path / "data", lambda pair, split: replace(pair, reason=f"{pair.reason_key}!", reason_key=None))
    groups = {"fast!": "zest,", "slow!": ",zest", "high!": "lift,"}
    ids = {pair.reason: pair.pair_id for pair in data.pairs()}
    rows = ["pair_id,more,less,reason", *(f"{ids[text]},{cells},{text}" for text, cells in groups.items())]
    (tmp_path / "sheet.csv").write_text("\n".join(rows))
    annotators.group_reasons(data.root, "pairs", corrections=tmp_path / "sheet.csv")
    run = trainer.train(trainer.RFPSettings(data=data.root, steps=200, hidden_size=32), tmp_path / "run")
    assert "mpnet" in run.config["settings"]["language_model"]
    assert follows(trainer.load_reward(run).by("-zest, +lift"), [-1, 1]) > 0.85


@pytest.mark.slow
def test_answers_by_aspect_teach_each_aspect_and_name_it_exactly(tmp_path):
    plain = toy(tmp_path / "plain")
    means = {e.episode_id: e.actions.mean(0) for split in plain.splits for e in plain.episodes(split)}
    pairs = [
        replace(pair, aspect=name, label=float(means[pair.episode_a][n] > means[pair.episode_b][n]), pair_id="")
        for split in plain.splits
        for pair in plain.pairs(split)[::3]
        for n, name in enumerate(["jerky", "too_high"])
    ]
    data = write_dataset(tmp_path / "data", {split: plain.episodes(split) for split in plain.splits}, pairs)
    run = trainer.train(trainer.RFPSettings(data=data.root, **SMALL | {"steps": 150}), tmp_path / "run")
    assert run.metrics["accuracy"]["validation"]["two"] > 0.85  # One reward for both could reach only 0.75.
    model = trainer.load_reward(run)
    for sentence, weights in {"Jerky": [1, 0], "-jerky": [-1, 0], "too high and jerky": [1, 1]}.items():
        assert follows(model.by(sentence), weights) > 0.85
    assert follows(model.by("high"), [0, 1]) > 0.85
    assert follows(model.preferring("-jerky"), [-1, 0]) > 0.85
    with pytest.raises(PrefkitError, match="no overall reward"):
        trainer.score_episodes(run)
    assert trainer.score_episodes(run, by="jerky")
    small = {"steps": 100, "cloning_steps": 50, "reward_steps": 100, "critic_steps": 60, "rounds": 1}
    steered = trainer.train(
        trainer.ImproveSettings(data=data.root, tasks="two", prefer="-too_high", **small), tmp_path / "p"
    )
    jerky, high = trainer.load_policy(steered)(np.linspace(-1, 1, 9)[:, None]).mean(0)
    assert high < -abs(jerky)


@pytest.mark.parametrize("readout", ["task", "reasons"])
def test_a_model_that_learned_no_reasons_refuses_a_sentence(readout, data, tmp_path):
    blind = trainer.train(
        trainer.BTMultiSettings(data=data.root, readout=readout, **SMALL | {"steps": 1}), tmp_path / "r"
    )
    with pytest.raises(PrefkitError, match=r"learned no reasons.*Train rfp or recouple"):
        trainer.score_episodes(blind, by="it is fast")


class Still(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-9, 9, (1,)), gymnasium.spaces.Box(-9, 9, (2,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 0.0, False, False, {}


@pytest.mark.slow
def test_the_wrapper_adds_a_sentence_at_a_multiple_of_the_tasks_spread(run):
    def rewards(**given):
        env = trainer.LearnedReward(Still(), run, "=one", **given)
        env.reset()
        return np.array([env.step(action)[1] for action in actions])

    actions = np.random.default_rng(0).normal(size=(100, 2))
    plain = rewards()
    once, twice = (rewards(prefer="the arm is raised", prefer_weight=weight) - plain for weight in (1, 2))
    np.testing.assert_allclose(twice, 2 * once, atol=1e-3)
    assert spearmanr(once, actions[:, 1])[0] > 0.9
    assert 0.5 < once.std() / plain.std() < 2


@pytest.mark.slow
def test_opposite_sentences_move_a_policy_in_opposite_directions(run, data, tmp_path):
    def speed(sentence):
        sizes = {"steps": 300, "cloning_steps": 50, "hidden_size": 16, "learning_rate": 0.01, "prefer_weight": 4}
        settings = trainer.PIQLSettings(data=data.root, tasks="two", reward=run, prefer=sentence, **sizes)
        steered = trainer.train(settings, tmp_path / sentence)
        assert steered.config["settings"]["temperature"] == 0.07
        return trainer.load_policy(steered)(np.linspace(-1, 1, 9)[:, None])[:, 0].mean()

    assert speed("it is fast") > 0.5 > -0.5 > speed("go slowly")
    with pytest.raises(PrefkitError, match="--reward true"):
        trainer.PIQLSettings(prefer="it is fast", reward="true")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "sizes"), [(trainer.ImproveSettings, {"rounds": 1, "critic_steps": 60}), (trainer.PIQLSettings, {})]
)
def test_a_policy_is_steered_by_the_labels_alone(method, sizes, data, tmp_path):
    def action(sentence, folder):
        small = {"steps": 150, "cloning_steps": 50, "reward_steps": 30, "hidden_size": 16, "learning_rate": 0.01}
        settings = method(data=data.root, tasks="two", prefer=sentence, prefer_weight=4, **small, **sizes)
        return trainer.load_policy(trainer.train(settings, tmp_path / folder))(np.linspace(-1, 1, 9)[:, None]).mean(0)

    assert (action("+fast", "a") - action("-fast", "b")) @ [1, 0] > 0.4
    with pytest.raises(PrefkitError, match=r"\+high"):
        action("+slow", "c")  # Only the other task's reasons speak of it.
    assert not (tmp_path / "c").exists()
