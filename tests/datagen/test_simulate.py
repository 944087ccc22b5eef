"""The manual's toy simulator, in a module of its own, gets all that a built-in one does."""

import json
import sys
from pathlib import Path

import httpx2
import numpy as np
import pytest
from scipy import stats

import annotators
import datagen
import trainer
from data_cards import PrefkitError, audit_dataset, decode_video, open_dataset, validate
from data_cards.format.facts import implied_facts
from data_cards.store.writer import DatasetWriter
from datagen.workers import ThisWorker

SIZES = {"episodes": 60, "eval_episodes": 20, "pairs": 1000, "eval_pairs": 100, "segment_length": 4}


@pytest.fixture
def write(manual, tmp_path, monkeypatch):
    """Writes the manual's module, with any replacements, and gives settings that name it."""
    (code,) = [block for _, block in manual["extending"] if block.startswith("# dot.py")]
    assert len(code.splitlines()) < 60
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(old="", new="", **changes):
        assert old in code
        sys.modules.pop("dot", None)
        (tmp_path / "dot.py").write_text(code.replace(old, new))
        return datagen.SimulateSettings(simulator="dot:Dot", **SIZES | changes)

    yield run
    sys.modules.pop("dot", None)


@pytest.mark.slow
def test_from_generation_to_a_policys_success(write, command):
    dataset = datagen.simulate(write(), "data/dot", workers=1)
    assert validate(dataset) == []
    assert audit_dataset(dataset).passed
    assert "# Dot preferences: centre" in (dataset.root / "README.md").read_text()
    episodes = {episode.episode_id: episode for episode in dataset.episodes()}
    for episode in episodes.values():
        np.testing.assert_allclose(episode.log_probs, stats.norm.logpdf(episode.raw_actions).sum(1), rtol=1e-5)
        np.testing.assert_allclose(episode.rewards, -np.linalg.norm(episode.observations[1:], axis=1), atol=1e-6)
    for pair in dataset.pairs()[:50]:
        a, b = episodes[pair.episode_a].rewards[pair.start_a :], episodes[pair.episode_b].rewards[pair.start_b :]
        assert pair.label == (a[:4].sum() > b[:4].sum())

    sizes = "--steps 600 --cloning-steps 50 --reward-steps 200 --hidden-size 32 --eval-episodes 40 --temperature 0.03"
    result = json.loads(command("pref-train", "piql", *sizes.split(), "--discount", 0.9, "--json"))
    assert result["success"]["centre"] > result["cloning_success"]["centre"] + 0.4
    filmed = json.loads(command("pref-train", "eval", "runs/piql", "--episodes", 1, "--video", "--json"))
    red, green, _ = decode_video(Path("runs/piql/video.mp4").read_bytes())[-1, 0, 0].tolist()
    assert (green > red) == filmed["success"]["centre"]

    facts = dataset.manifest.facts.simulator
    with annotators.browsing_page(
        dataset, annotators.LabelSettings(port=0), render=datagen.load_simulator(facts.name)
    ) as address:
        token = httpx2.get(f"{address}api/state", trust_env=False).json()["question"]["token"]
        frames = decode_video(httpx2.get(f"{address}clips/{token}/left.mp4", trust_env=False).content)
    (pair,) = [pair for pair in dataset.pairs() if pair.pair_id == token]
    places = [np.argwhere(frame[..., 0] > 160).mean(0)[::-1] for frame in frames]
    np.testing.assert_allclose(places, 28 * episodes[pair.episode_a].observations[pair.start_a :][:5] + 31, atol=1.5)

    Path("dot.py").unlink()
    del sys.modules["dot"]
    with pytest.raises(PrefkitError, match=r"(?s)dot:Dot.*--eval-episodes 0"):
        trainer.train(trainer.SFTSettings(data=dataset.root))


@pytest.mark.slow
def test_an_interrupted_dataset_resumes_unless_its_simulator_was_edited(write, monkeypatch, capsys):
    monkeypatch.setattr("data_cards.card.body.add_pictures", lambda draft, facts: {})
    whole, add = datagen.simulate(write(), "whole", workers=2), DatasetWriter.add_shard

    def stop_after_one(writer, name, shard):
        add(writer, name, shard)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DatasetWriter, "add_shard", stop_after_one)
        datagen.simulate(write(), "parts", workers=1)
    with pytest.raises(PrefkitError, match=r"dot:Dot.*--overwrite"):
        datagen.simulate(write("action / 10", "action / 5"), "parts")
    assert datagen.simulate(write(), "parts", workers=1).manifest.files == whole.manifest.files
    assert "1 of 4" in capsys.readouterr().err


@pytest.mark.slow
def test_a_users_policy_acts_and_episodes_may_end_early(write, monkeypatch):
    monkeypatch.setattr("data_cards.card.body.add_pictures", lambda draft, facts: {})
    Path("homing.py").write_text("def act(observation):\n    return -3 * observation, 0.1")
    settings = write("False, False", "distance < 0.15, False", policy=["homing:act", "random"], pairs=50, eval_pairs=5)
    dataset = datagen.simulate(settings, "data", workers=1)
    assert validate(dataset) == []
    homing = [episode for episode in dataset.episodes() if episode.policy == "homing:act"]
    assert len(homing) == 30
    assert all(episode.terminated and episode.success_step == len(episode) - 1 < 39 for episode in homing)


@pytest.mark.slow
def test_a_users_values_give_regret_and_are_measured_again_after_an_edit(write, monkeypatch):
    monkeypatch.setattr("data_cards.card.body.add_pictures", lambda draft, facts: {})
    monkeypatch.setattr("datagen.values.evaluation_pool", lambda *simulator: ThisWorker())
    code = """from data_cards import TaskInfo
        fields = {"observation_fields": ["x", "y"], "action_fields": ["dx", "dy"]}
        return {"centre": TaskInfo(instruction="go", max_reward=0, value_discount=0.5, **fields)}

    def values(self, episode, steps):
        return """

    def valued(values):
        old = 'return {"centre": "move the dot to the middle"}'
        return write(old, code + values, episodes=4, eval_episodes=2, pairs=20, eval_pairs=2)

    def regret():
        settings = annotators.AnnotateSettings(teacher="regret")
        return annotators.annotate(dataset, "regret", settings, overwrite=True, values=datagen.values_of(dataset))

    dataset = datagen.simulate(valued("None"), "data", workers=1)
    failures = {episode.episode_id: episode for episode in dataset.episodes() if not episode.success}
    for factor in (1, -7):
        valued(f"{{np.int64(t): np.float32({factor} * episode.rewards[:t].sum()) for t in steps}}")
        pairs = [pair for pair in regret().pairs("train", "regret") if pair.episode_a in failures]
        assert pairs
        for pair in pairs:
            rewards, start = failures[pair.episode_a].rewards, pair.start_a
            gain = factor * (rewards[: start + 4].sum() / 16 - rewards[:start].sum())
            assert pair.score_a == pytest.approx(rewards[start : start + 4] @ [1, 0.5, 0.25, 0.125] + gain, abs=1e-4)
    for values in ("dict.fromkeys(steps, np.nan)", "dict.fromkeys(steps, 1e39)", "{}", "[1.0] * 99", "None"):
        valued(values)
        with pytest.raises(PrefkitError, match=r"dot:Dot.values"):
            regret()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def make_env", "def other", "make_env"),
        ("(datagen.Simulator)", "", "datagen.Simulator"),
        ('{"success": distance < 0.15}', "{}", "success"),
        ("self.np_random", "np.random", "reset.seed"),
        ("action_space = gymnasium.spaces.Box(-1, 1, (2,))", "action_space = gymnasium.spaces.Discrete(3)", "flat Box"),
        ("-distance,", "np.nan,", "rewards.*NaN"),
        ("action / 10", "action / missing", "NameError"),
        ('{"centre": "move the dot to the middle"}', '["centre"]', "tasks of dot:Dot"),
        ("horizon = 40", "packages = ('absent',)", "package absent"),
    ],
)
def test_an_unsound_simulator_is_refused_before_any_work(old, new, message, write, tmp_path):
    with pytest.raises(PrefkitError, match=message):
        datagen.simulate(write(old, new), "data")
    assert not (tmp_path / "data").exists()


@pytest.mark.slow
def test_a_clip_that_would_show_another_episode_is_refused(write, monkeypatch):
    monkeypatch.setattr("data_cards.card.body.add_pictures", lambda draft, facts: {})
    dataset = datagen.simulate(write(episodes=2, eval_episodes=2, pairs=1, eval_pairs=1), "data", workers=1)
    write("action / 10", "action / 5")
    with pytest.raises(PrefkitError, match="step 1 "):
        datagen.load_simulator("dot:Dot").draw(
            annotators.Segment(dataset.episodes()[0], dataset.manifest.tasks["centre"], 0, 4)
        )


def test_a_dataset_cannot_name_a_function_to_be_called(tmp_path):
    with pytest.raises(PrefkitError, match="os:mkdir"):
        datagen.load_simulator("os:mkdir", {"path": str(tmp_path / "made")})
    assert not (tmp_path / "made").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["metaworld_data", "maniskill_data"])
def test_an_older_dataset_gets_the_facts_that_its_generator_now_writes(name, request):
    manifest = open_dataset(request.getfixturevalue(name).root).manifest
    implied = implied_facts(manifest.generator.name, manifest.generator.settings)
    assert implied.model_copy(update={"robot_fields": manifest.facts.robot_fields}) == manifest.facts


@pytest.mark.slow
def test_a_policy_that_was_edited_and_loaded_again_acts_in_the_same_session(write, monkeypatch):
    monkeypatch.setattr("data_cards.card.body.add_pictures", lambda draft, facts: {})
    for std in (0.5, 0.25):
        Path("still.py").write_text(f"def act(observation):\n    return 0 * observation, {std}")
        sys.modules.pop("still", None)
        settings = write(policy=["still:act"], episodes=2, eval_episodes=2, pairs=1, eval_pairs=1)
        assert (datagen.simulate(settings, f"data-{std}", workers=1).episodes()[0].policy_stds == std).all()
