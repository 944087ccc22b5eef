"""Values that are measured after generation, against those that the generator measures as it goes."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import annotators
import datagen
import trainer
from data_cards import PrefkitError, open_dataset, validate
from datagen import MetaWorldEnv
from datagen.metaworld.behavior import BiasedExpert
from datagen.metaworld.rollout import MetaWorldRecorder, replayed_values
from datagen.workers import ThisWorker
from trainer.policies import plan

SIZES = {"tasks": "button-press", "episodes": 4, "eval_episodes": 2, "pairs": 12, "eval_pairs": 2, "episode_length": 96}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("values")
    return [
        datagen.generate_metaworld(datagen.MetaWorldSettings(values=on, **SIZES), folder / str(on), workers=1)
        for on in (True, False)
    ]


@pytest.fixture
def bare(made, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return open_dataset(shutil.copytree(made[1].root, tmp_path / "bare"))


def label(dataset, teacher):
    settings = annotators.AnnotateSettings(teacher=teacher)
    return annotators.annotate(dataset, teacher, settings, values=datagen.values_of(dataset))


@pytest.mark.slow
def test_a_policy_method_adds_the_generators_own_labels_and_a_second_teacher_simulates_nothing(
    made, bare, tmp_path, monkeypatch
):
    settings = trainer.PPLSettings(data=bare.root, steps=1, cloning_steps=1, eval_episodes=0)
    assert trainer.train(settings, tmp_path / "run").config["settings"]["labels"] == "regret"
    monkeypatch.setattr("datagen.values.evaluation_pool", None)
    later = label(open_dataset(bare.root), "policy-regret")
    for name in ("regret", "policy-regret"):
        assert later.manifest.label_sets[name].dense
        for split in later.splits:
            assert later.pairs(split, name) == made[0].pairs(split, name)
    assert len({pair.score_a for pair in later.pairs("train", "regret")}) > 2
    assert all(later.manifest.files[path] == bare.manifest.files[path] for path in bare.manifest.shards("episodes"))


@pytest.mark.slow
def test_of_two_runs_that_start_together_the_second_leaves_the_firsts_labels_in_place(bare, monkeypatch):
    monkeypatch.setattr("datagen.values.evaluation_pool", lambda *simulator: ThisWorker())
    monkeypatch.setattr(plan, "choose_dataset", lambda *given: (bare, str(bare.root)))  # As both have found it.
    first, second = (plan.plan_policy(trainer.CPLSettings(data=bare.root)) for _ in range(2))
    assert first.dataset.manifest.files == second.dataset.manifest.files == open_dataset(bare.root).manifest.files
    assert validate(first.dataset) == []


@pytest.mark.slow
def test_damaged_kept_values_are_measured_again(made, bare):
    label(bare, "regret")
    kept = list((bare.root / ".prefkit/values").rglob("*.json"))
    for path, content in zip(kept, ["{", '{"a": 1}'], strict=True):
        path.write_text(content)
    assert label(bare, "policy-regret").pairs("train", "policy-regret") == made[0].pairs("train", "policy-regret")


@pytest.mark.slow
def test_without_the_simulator_the_teacher_says_what_to_pass(bare):
    with pytest.raises(PrefkitError, match=r"values=datagen\.values_of"):
        annotators.annotate(bare, "regret", annotators.AnnotateSettings(teacher="regret"))


def test_a_replay_that_strays_is_held_to_the_stored_states():
    """Actions that are 2% short stand in for another processor's rounding, and move the replay far more."""
    episode = MetaWorldRecorder(MetaWorldEnv("push"), 3).record(BiasedExpert("b", 0.3), 64)
    other, seen = MetaWorldEnv("push"), []
    episode = replace(episode, actions=0.98 * episode.actions)
    other.reset(seed=3)
    for action in episode.actions[:56]:
        other.step(action)
    assert np.abs(other.sim.data.qpos - episode.sim_states[56]).max() > 1e-3
    snapshot = other.snapshot
    other.snapshot = lambda: seen.append(other.sim.data.qpos.copy()) or snapshot()
    replayed_values(other, replace(episode, success_step=None), [56])
    np.testing.assert_array_equal(seen[0], episode.sim_states[56])


def test_an_episode_of_another_layout_is_refused():
    episode = MetaWorldRecorder((env := MetaWorldEnv("push")), 3).record(BiasedExpert("b", 0.3), 4)
    with pytest.raises(PrefkitError, match=r"seed.*push"):
        replayed_values(env, replace(episode, seed=4), [0])


def test_a_disturbed_value_does_not_depend_on_what_else_is_asked():
    episode = MetaWorldRecorder((env := MetaWorldEnv("reach", disturbance=0.5)), 3).record(BiasedExpert("b", 0.3), 8)
    assert replayed_values(env, episode, [4])[4] == replayed_values(env, episode, [0, 4, 8])[4] < 1000
