import importlib
import itertools
import runpy
import shutil
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from scipy import stats

import data_cards
import datagen
import trainer
from data_cards import PrefkitError, open_dataset, validate
from data_cards.base import files
from data_cards.card.dataset import edit_dataset
from trainer.core import loop
from trainer.online.feedback import History, Round

pytestmark = pytest.mark.slow
SIZES = {"rounds": 3, "round_episodes": 6, "cloning_steps": 10, "hidden_size": 8, "device": "cpu"}
OWN = {
    "loop": (trainer.LoopSettings, {"budget": 24, "steps": 10, "critic_steps": 10, "reward_steps": 10}),
    "ppl": (trainer.PPLSettings, {"queries": 24, "round_steps": 10, "online": True}),
    "pebble": (trainer.PebbleSettings, {"queries": 24, "round_steps": 10, "sac_steps": 5, "batch_size": 16}),
}


def small(method="loop", **changes):
    kind, own = OWN[method]
    return kind(**SIZES | own | {"data": "data/dot", "teacher": "oracle", "eval_episodes": 0} | changes)


def weights(run):
    return (run.path / "model.safetensors").read_bytes()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_random_actions_become_a_good_policy_and_an_ordinary_dataset(simulate, command):
    before = contents(simulate().root)
    sizes = "--steps 100 --critic-steps 150 --reward-steps 100 --cloning-steps 50 --hidden-size 32 --eval-episodes 40"
    printed = command("pref-train", "loop", "--teacher", "oracle", "--budget", 120, "--rounds", 4, *sizes.split())
    run = trainer.open_run("runs/loop")
    assert run.metrics["success"]["centre"] >= run.metrics["cloning_success"]["centre"] + 0.5
    assert "120 answers" in printed
    assert "--data runs/loop/data --labels loop" in printed
    assert Path("runs/loop/success.png").exists()
    assert contents("data/dot") == before

    grown = open_dataset(run.path / "data")
    pairs, episodes = grown.pairs("train", "loop"), {episode.episode_id: episode for episode in grown.episodes()}
    assert validate(grown) == []
    card = (grown.root / "README.md").read_text()
    assert ("loop-004" in card, "# pref-train loop" in card, "--extend" in card) == (True, True, False)
    assert len(pairs) == run.metrics["queries"] == run.metrics["curve"][-1]["queries"] == 120
    for pair in pairs:
        a, b = (episodes[name].rewards[start : start + length].sum() for name, start, length in pair.spans)
        assert (pair.label, pair.lengths) == (a > b, (4, 4))
    new = [episode for episode in episodes.values() if episode.policy != "random"]
    assert sum(map(len, new)) == run.metrics["environment_steps"]
    for episode in new:
        expected = stats.norm.logpdf(episode.raw_actions, episode.policy_means, episode.policy_stds).sum(1)
        np.testing.assert_allclose(episode.log_probs, expected, atol=1e-4)
    last = next(episode for episode in new if episode.policy == f"loop-00{run.metrics['kept_round']}")
    np.testing.assert_allclose(trainer.load_policy(run)(last.observations[:-1]), last.policy_means, atol=1e-5)

    first, *later = run.metrics["rounds"]
    assert first["accuracy"] is None
    assert np.mean([each["accuracy"] for each in later]) > 0.65
    for number, each in enumerate(later, start=2):
        wins = losses = 0
        for pair in pairs[run.metrics["rounds"][number - 2]["queries"] : each["queries"]]:
            a, b = episodes[pair.episode_a], episodes[pair.episode_b]
            if (a.seed, pair.start_a) == (b.seed, pair.start_b):
                assert {a.policy, b.policy} == {f"loop-00{number}", f"loop-00{each['rival']}"}
                won = (a if pair.label else b).policy == f"loop-00{number}"
                wins, losses = wins + won, losses + (not won)
        assert (each["wins"], each["losses"]) == (wins, losses) != (0, 0)


@pytest.mark.parametrize("method", OWN)
def test_the_learner_never_reads_the_true_reward_or_success(method, world, simulate):
    """Both are reversed, in the data and in the simulator, and the judge goes by what it sees."""
    runs = []
    for world.SIGN in (1, -1):
        data = simulate(f"data/{world.SIGN}").root
        runs.append(
            trainer.train(small(method, data=data, teacher="world:nearer", eval_episodes=5), f"run{world.SIGN}")
        )
    assert runs[0].metrics["success"] != runs[1].metrics["success"]
    assert runs[0].metrics["rounds"] == runs[1].metrics["rounds"]
    assert contents(runs[0].path / "rounds")[runs[0].path / "rounds/003.safetensors"] != weights_of_round(runs[0], 1)
    assert [weights_of_round(runs[0], n) for n in (2, 3)] == [weights_of_round(runs[1], n) for n in (2, 3)]
    assert weights(runs[0]) == weights(runs[1])


def weights_of_round(run, number):
    return (run.path / f"rounds/{number:03d}.safetensors").read_bytes()


def test_a_simulated_teachers_scores_do_not_reach_the_learner(simulate, monkeypatch):
    seen, learn = [], trainer.LoopSettings.learn

    def watched(self, learner, lesson):
        seen.append((learner.experience.steps.episodes[:], [*learner.pairs.pairs, *itertools.chain(*lesson.answers)]))
        learn(self, learner, lesson)

    simulate()
    monkeypatch.setattr(trainer.LoopSettings, "learn", watched)
    run = trainer.train(small(labels="pairs"))
    episodes, pairs = seen[-1]
    assert {(e.rewards, e.reward_terms, e.success, e.success_step, e.values) for e in episodes} == {(None,) * 5}
    assert {(pair.score_a, pair.score_b) for pair in pairs} == {(0, 0)}
    assert len({pair.pair_id for pair in pairs}) == 30 + 16
    assert run.metrics["answers"] == 24


def test_a_new_segment_is_set_against_one_that_the_reward_rates_alike(simulate, monkeypatch):
    """The reward is a stand-in that the test can compute too: the dot's first coordinate."""
    dataset = simulate()
    monkeypatch.setattr(trainer.LoopSettings, "step_scores", lambda self, learner: learner.experience.states[:, 0])
    grown = open_dataset(trainer.train(small(budget=120)).path / "data")
    episodes = {episode.episode_id: episode for episode in grown.episodes()}

    def gap(pair):
        a, b = (episodes[name].observations[start : start + length, 0].mean() for name, start, length in pair.spans)
        return abs(a - b)

    pairs = grown.pairs("train", "loop")
    chosen = [pair for pair in pairs[48:96] if episodes[pair.episode_a].seed != episodes[pair.episode_b].seed]
    assert all("loop-002" in (episodes[pair.episode_a].policy, episodes[pair.episode_b].policy) for pair in chosen)
    assert len(chosen) >= 30
    assert np.mean([*map(gap, chosen)]) < np.mean([*map(gap, dataset.pairs("train"))]) / 2


def test_a_sentence_steers_the_policy_or_is_refused_with_no_answer_lost(simulate):
    simulate()

    def rise(sentence, **changes):
        sizes = {"budget": 90, "rounds": 2, "steps": 60, "critic_steps": 80, "hidden_size": 32, "prefer_weight": 4}
        run = trainer.train(small(**sizes | {"teacher": "aspects", "prefer": sentence} | changes))
        return trainer.load_policy(run)(np.random.default_rng(0).uniform(-0.5, 0.5, (50, 2)))[:, 1].mean()

    with pytest.raises(PrefkitError, match=r"(?s)\+more_altitude.*--data runs/loop/data --labels loop"):
        rise("+quiet")
    assert rise("+more_altitude", data="runs/loop/data", labels="loop") > 0.2 > -0.2 > rise("+less_altitude")


def test_an_earlier_policy_that_the_judge_prefers_is_kept(simulate, capsys):
    simulate()
    run = trainer.train(small(teacher="world:nostalgic", rounds=4, budget=40))
    assert (run.metrics["kept_round"], [each.get("rival") for each in run.metrics["rounds"]]) == (2, [None, 1, 2, 2])
    assert weights(run) == weights_of_round(run, 2) != weights_of_round(run, 4)
    assert "round 2" in run.metrics["warnings"][0]
    assert run.metrics["warnings"][0] in capsys.readouterr().err


def test_a_kill_at_any_write_loses_no_answer_and_changes_nothing(world, simulate, monkeypatch):
    """Each attempt is cut off a few writes further on than the one before it."""
    simulate()
    settings = small(teacher="world:nearer")
    whole, asked = trainer.train(settings, "whole"), world.CALLS[:]
    world.CALLS.clear()
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    replace = Path.replace

    class Killed(BaseException):
        pass

    def failing(self, target):
        if (left := next(writes)) <= 0 and files.STATE_FOLDER not in self.parts:
            raise Killed(left)
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", failing)
    kills, allowed, state = 0, 0, None
    while not Path("parts/metrics.json").exists():
        writes = itertools.count(allowed, -1)
        try:
            resumed = trainer.train(settings, "parts", resume=True)
        except Killed:
            kept = {path: content for path, content in contents("parts").items() if "tfevents" not in path.name}
            kept = {path: content for path, content in kept.items() if files.STATE_FOLDER not in path.parts}
            kills, allowed, state = kills + 1, allowed + 2 if kept == state else 1, kept
    assert kills > 15
    assert asked == world.CALLS
    assert (weights(resumed), resumed.metrics) == (weights(whole), whole.metrics)
    assert validate(resumed.path / "data") == []


def test_a_judge_that_stops_answering_ends_the_run_which_can_go_on(world, simulate, command, follow):
    simulate()
    settings = small(teacher="world:nearer")
    whole, asked = trainer.train(settings, "whole"), world.CALLS[:]
    world.CALLS.clear()
    world.LAST_CALL = 11
    printed = command(*settings.command("pref-train loop").split())
    stopped = trainer.open_run("runs/loop")
    assert "the judge is away" in command.notices
    assert (stopped.metrics["stopped"], weights(stopped)) == (True, weights_of_round(whole, 2))
    assert validate(stopped.path / "data") == []
    shutil.rmtree("data/dot")
    Path("world.py").write_text(Path("world.py").read_text() + "# The judge is mended.\n")
    asked_before = world.CALLS
    importlib.reload(world).CALLS = asked_before
    follow(printed)
    resumed = trainer.open_run("runs/loop")
    assert (asked, weights(resumed), resumed.metrics) == (world.CALLS, weights(whole), whole.metrics)


def test_a_judge_that_skips_everything_leaves_the_clone(simulate):
    simulate()
    run = trainer.train(small(teacher="world:silent"))
    assert (run.metrics["stopped"], run.metrics["answers"]) == (True, 0)
    assert weights(run) == (run.path / "clone.safetensors").read_bytes()
    assert trainer.load_policy(run)(np.zeros(2)).shape == (2,)
    assert len(trainer.train(trainer.LoopSettings(), run.path, resume=True).metrics["rounds"]) == 3


def test_a_small_round_that_is_skipped_does_not_end_the_run(simulate):
    simulate()
    calls = itertools.count()
    run = trainer.train(small(teacher=lambda a, b, rng: None if next(calls) in (2, 3) else 1, budget=6))
    assert (run.metrics["answers"], run.metrics["queries"], "stopped" in run.metrics) == (4, 6, False)


def test_ties_alone_leave_the_clone(simulate):
    simulate()
    run = trainer.train(small(teacher=lambda a, b, rng: 0.5))
    assert weights(run) == (run.path / "clone.safetensors").read_bytes()
    assert run.metrics["warnings"]


def test_a_collapse_in_the_last_round_is_not_hidden_by_even_ones_before_it():
    history = History()
    for number, (wins, losses) in enumerate([(0, 0), (9, 3), *[(6, 6)] * 4, (7, 17)]):
        names = [f"{number}-{n}" for n in range(wins + losses)]
        history.rounds.append(Round(names, dict.fromkeys(names, "a"), 1, 0))
        for name, choice in zip(names, "a" * wins + "b" * losses, strict=True):
            history.answers[name] = SimpleNamespace(pair_id=name, choice=choice)
    assert history.preferred() == (2, 7, 17)


@pytest.mark.parametrize("teacher", [lambda a, b, rng: 0.5, lambda a, b, rng: None if rng.random() < 0.3 else 0.8])
def test_a_python_teacher_may_tie_skip_and_be_unsure(teacher, simulate):
    simulate()
    run = trainer.train(small(teacher=teacher))
    assert (run.metrics["queries"], "stopped" in run.metrics) == (24, False)
    assert len(open_dataset(run.path / "data").pairs("train", "loop")) == run.metrics["answers"]


def test_a_run_goes_on_from_the_dataset_of_another(simulate):
    simulate(tasks="centre,again")
    first = trainer.train(small(tasks="again", budget=2, rounds=1))
    second = trainer.train(small(tasks="again", data=first.path / "data", labels="loop"))
    grown = open_dataset(second.path / "data")
    assert [len(grown.pairs("train", name)) for name in ("loop", "loop-2")] == [2, 24]
    assert validate(grown) == []


@pytest.mark.parametrize("method", OWN)
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_gymnasium_with_discrete_actions_terminations_and_other_units(env_id, method, world):
    sizes = {"episodes": 8, "eval_episodes": 2, "pairs": 8, "eval_pairs": 1, "segment_length": 8, "episode_length": 40}
    datagen.generate_gym(datagen.GymSettings(env_id=env_id, **sizes), "data/dot")
    run = trainer.train(small(method, eval_episodes=2))
    grown, policy = open_dataset(run.path / "data"), trainer.load_policy(run)
    assert validate(grown) == []
    assert (run.metrics["answers"], set(run.metrics["curve"][0])) == (24, {"queries", "environment_steps", "return"})
    episode = next(each for each in grown.episodes() if each.policy == f"loop-00{run.metrics['kept_round']}")
    if env_id == "CartPole-v1":
        taken = policy.probabilities(episode.observations[:-1])[range(len(episode)), episode.actions[:, 0].astype(int)]
        np.testing.assert_allclose(np.exp(episode.log_probs), 0.9 * taken + 0.05, atol=1e-5)
        assert any(pair.length_b for pair in grown.pairs("train", "loop"))
        episodes, second = {e.episode_id: e for e in grown.episodes()}, run.metrics["rounds"][0]["queries"]
        duel = grown.pairs("train", "loop")[second]
        assert any(episodes[name].terminated and start + n == len(episodes[name]) for name, start, n in duel.spans)
        with pytest.raises(PrefkitError, match="--lengths"):
            trainer.train(small(method, labels="pairs", teacher="world:nearer"))
    else:
        np.testing.assert_allclose(policy(episode.observations[:-1]), episode.policy_means, atol=1e-5)
        assert method == "loop" or np.abs(policy(np.random.default_rng(0).normal(0, 1e4, (50, 3)))).max() <= 2


def test_metaworld_with_a_regret_teacher(metaworld_data, world):
    task = metaworld_data.tasks("train")[0]
    settings = small(data=metaworld_data.root, tasks=task, teacher="regret", budget=4, rounds=2, round_episodes=2)
    run = trainer.train(settings)
    assert (run.metrics["answers"], validate(run.path / "data")) == (4, [])


def test_maniskill_episodes_are_stored_as_its_generator_stores_them(maniskill_data, tmp_path, capsys):
    task = maniskill_data.tasks("train")[0]
    settings = small(data=maniskill_data.root, tasks=task, budget=4, rounds=2, round_episodes=2, episode_length=70)
    grown = open_dataset(trainer.train(settings, tmp_path / "run").path / "data")
    assert validate(grown) == []
    assert "bare one" not in capsys.readouterr().err
    old, *_, new = grown.episodes(tasks=[task])
    assert (new.policy, len(new), new.sim_states.shape[1]) == ("loop-002", 70, old.sim_states.shape[1])
    np.testing.assert_array_equal(new.observations[:, :9], new.sim_states[:, :9])
    space = grown.manifest.facts.action_space
    np.testing.assert_allclose(new.actions, new.raw_actions.clip(space.low, space.high), atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"teacher": None}, "--teacher"),
        ({"teacher": "success"}, "success"),
        ({"teacher": "orakle"}, "Did you mean 'oracle'"),
        ({"teacher": "world:missing"}, "missing"),
        ({"teacher": "vlm"}, "--model"),
        ({"teacher": "vlm", "model": "m", "endpoint": "localhost"}, "--endpoint"),
        ({"teacher": "person", "beta": 2}, "--beta"),
        ({"port": 0}, "--port"),
        ({"prefer": "it is fast"}, "reasons"),
        ({"prefer": "it is fast", "labels": "pairs"}, "reasons"),
        ({"tasks": None}, "--tasks centre"),
        ({"labels": "alice"}, "alice"),
        ({"budget": 2}, "--rounds"),
        ({"segment_length": 17}, "--segment-length"),
    ],
)
def test_what_is_wrong_is_refused_before_anything_is_written(changes, named, simulate):
    simulate(tasks="centre,again")
    with pytest.raises(PrefkitError, match=named):
        trainer.train(small(**{"tasks": "centre"} | changes), "run")
    assert not Path("run").exists()


def test_frames_without_states_are_refused(world, monkeypatch):
    spec = EnvSpec("SeenDot-v0", lambda: gymnasium.wrappers.AddRenderObservation(world.DotEnv()), max_episode_steps=8)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    sizes = {"episodes": 4, "eval_episodes": 2, "pairs": 4, "eval_pairs": 1, "segment_length": 4}
    datagen.generate_gym(datagen.GymSettings(env_id="SeenDot-v0", **sizes), "data/dot")
    with pytest.raises(PrefkitError, match="pref-train improve"):
        trainer.train(small())


def test_answers_by_aspect_are_not_taken_for_overall_ones(simulate):
    dataset = simulate()
    with edit_dataset(dataset.root) as draft:
        rows = [replace(pair, aspect="jerky", pair_id="") for pair in dataset.pairs("train")]
        draft.add_labels("aspects", dataset.manifest.label_sets["pairs"], [("train", rows)])
    with pytest.raises(PrefkitError, match="by aspect"):
        trainer.train(small(labels="aspects", prefer="jerky"))


def test_a_teacher_that_does_not_suit_the_simulator_is_an_error(simulate):
    simulate()
    with pytest.raises(PrefkitError, match="no expert"):
        trainer.train(small(teacher="advantage"))


def test_reward_terms_are_recorded_where_the_data_has_them(world):
    sizes = {"episodes": 4, "eval_episodes": 2, "pairs": 8, "eval_pairs": 1, "segment_length": 4, "episode_length": 8}
    datagen.generate_gym(datagen.GymSettings(env_id="Reacher-v5", **sizes), "data/dot")
    grown = open_dataset(trainer.train(small(teacher="aspects")).path / "data")
    assert ({episode.reward_terms.shape for episode in grown.episodes()}, validate(grown)) == ({(8, 3)}, [])


def test_recordings_are_told_how_to_do_the_rounds_by_hand(simulate):
    data_cards.write_dataset("data/real", {"train": simulate().episodes()}, tasks={"centre": "centre it"})
    with pytest.raises(PrefkitError, match=r"(?s)no simulator.*pref-train improve.*pref-gen import .* --append"):
        trainer.train(small(data="data/real"))


def test_a_model_judges_from_drawn_frames_and_its_address_is_never_stored(simulate, request, monkeypatch):
    monkeypatch.delenv("PREFKIT_API_KEY", raising=False)
    simulate()
    with runpy.run_path(str(request.config.rootpath / "tests/annotators/vlm/conftest.py"))["StandIn"]() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        request.addfinalizer(server.shutdown)
        server.answer = lambda call: server.error(401) if call.number == 22 else server.sees(call)
        endpoint = f"{server.url}?key=hush-hush"
        run = trainer.train(small(teacher="vlm", model="seer", endpoint=endpoint, concurrency=1), "run")
        assert (run.metrics["stopped"], run.metrics["answers"]) == (True, 8)
        with pytest.raises(PrefkitError, match="--endpoint"):
            trainer.train(trainer.LoopSettings(), "run", resume=True)
        run = trainer.train(trainer.LoopSettings(endpoint=endpoint), "run", resume=True)
    assert (len(server.calls), run.metrics["answers"]) == (2 * 24 + 1, 24)
    assert not any(b"hush-hush" in content for content in contents("run").values())
