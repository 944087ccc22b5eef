"""The first observation shows the scene that the episode runs in, and data where it does not is found out."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from metaworld.env_dict import ALL_V3_ENVIRONMENTS
from metaworld.types import Task

import trainer
from annotators import Segment
from data_cards import PrefkitError, open_dataset, validate
from datagen import MetaWorldEnv, MetaWorldRenderer, MetaWorldSettings, generate_metaworld
from datagen.metaworld.behavior import expert
from datagen.metaworld.rendering import HEIGHT, WIDTH
from datagen.metaworld.tasks import GOAL, INSTRUCTIONS, OBJECT

FORMAT_1 = Path(__file__).resolve().parents[2] / "fixtures" / "format-1"
JUMPED = ["dial-turn", "drawer-open", "faucet-open", "lever-pull", "window-close", "window-open"]
OBJECTS = np.r_[4:7, 11:14]
TINY = {"episodes": 2, "eval_episodes": 2, "pairs": 2, "eval_pairs": 1, "segment_length": 2, "episode_length": 4}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "lock" not in path.name}


def jumps(dataset):
    episodes = [episode for split in dataset.splits for episode in dataset.episodes(split)]
    return [np.linalg.norm(e.observations[1, OBJECT] - e.observations[0, OBJECT]) for e in episodes]


@pytest.mark.slow
@pytest.mark.parametrize("task", INSTRUCTIONS)
def test_nothing_jumps_after_a_reset_and_nothing_survives_one(task):
    env, starts = MetaWorldEnv(task), []
    for seed in (1, 2, 1):
        first = env.reset(seed=seed)[0]
        second, reward, *_ = env.step(np.zeros(4))
        # A loose object settles by a few millimetres.
        np.testing.assert_allclose(second[OBJECTS], first[OBJECTS], atol=1e-3 if task in JUMPED else 8e-3, rtol=0)
        np.testing.assert_array_equal(second[GOAL], first[GOAL])
        np.testing.assert_array_equal([first[18:36], second[18:36]], [first[:18]] * 2)
        starts.append([*first, *second, reward])
        for _ in range(5):
            env.step(np.array([1, 1, -1, 1]))
    assert starts[0] == starts[2] != starts[1]


@pytest.mark.slow
@pytest.mark.parametrize("task", JUMPED)
def test_steps_and_rewards_are_those_of_metaworlds_own_fixed_layout(task):
    env, theirs = MetaWorldEnv(task), ALL_V3_ENVIRONMENTS[f"{task}-v3"]()
    observation, info = env.reset(seed=1)
    layout = {"env_cls": type(theirs), "rand_vec": env.sim._last_rand_vec, "partially_observable": False}
    theirs.set_task(Task(task, pickle.dumps(layout)))  # As MT1 does.
    theirs.hand_init_pos = np.array(info["hand_start"])
    theirs.reset()
    for _ in range(100):
        action = expert(task)(observation).astype(np.float32)
        (observation, reward, *_), (expected, their_reward, *_) = env.step(action), theirs.step(action)
        np.testing.assert_allclose(observation[:18], expected[:18], atol=1e-6)
        assert reward == pytest.approx(their_reward, abs=1e-5)


@pytest.mark.slow
def test_validate_names_old_first_observations_and_its_advice_loses_nothing(command, follow, tmp_path):
    folder = shutil.copytree(FORMAT_1 / "jumping", tmp_path / "my data")
    before = files(folder)
    command("pref-gen", "validate", "my data", fails=True)
    message = command.notices
    assert f"wrong place in window-open (by up to {100 * max(jumps(open_dataset(folder))):.1f} cm)" in message
    assert "rewards of window-open" in message
    follow(message, more="--workers 1")
    assert files(folder) == before
    assert "is valid" in command("pref-gen", "validate", "my data-2")
    assert max(jumps(open_dataset(tmp_path / "my data-2"))) < 1e-3


@pytest.mark.slow
def test_old_data_still_trains_and_its_clips_show_the_true_scene(tmp_path):
    dataset = open_dataset(FORMAT_1 / "jumping")
    settings = trainer.SFTSettings(
        data=dataset.root, labels="regret", steps=2, cloning_steps=2, hidden_size=4, eval_episodes=0
    )
    policy = trainer.load_policy(trainer.train(settings, tmp_path / "run"))
    episode, render = dataset.episodes()[0], MetaWorldRenderer()
    assert np.isfinite(policy(episode.observations[0])).all()
    render(Segment(episode, None, 0, 0))
    drawn = render._scene("window-open", WIDTH, HEIGHT).env.sim.data.site("handleOpenStart").xpos.copy()
    render.close()
    assert drawn == pytest.approx(episode.observations[1, OBJECT], abs=1e-4)
    assert drawn != pytest.approx(episode.observations[0, OBJECT], abs=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("fixture", ["jumping", "jumping-unfinished"])
def test_old_first_observations_are_neither_passed_off_nor_mixed_in(fixture, command, follow, tmp_path):
    folder = shutil.copytree(FORMAT_1 / fixture, tmp_path / "my data")
    before = files(folder)
    same = MetaWorldSettings(tasks="window-open", value_retries=0, **TINY).command("metaworld").split()
    message = command("pref-gen", *same, "--out", "my data", fails=True)
    assert ("metaworld_reset" if fixture == "jumping" else "unfinished") in message
    assert files(folder) == before
    follow(message, "--overwrite", "pref-gen", *same, "--out", "my data", more="--workers 1")
    assert validate(folder) == []
    assert max(jumps(open_dataset(folder))) < 1e-3
    if fixture == "jumping":
        assert [pair.reason for pair in open_dataset(tmp_path / "my data.kept-1").pairs(labels="ann")] == [
            "it gets nearer"
        ]
    command("pref-gen", *same, "--out", "my data")
    assert "already holds this dataset" in command.notices


def test_old_data_of_other_tasks_is_still_current(tmp_path, capsys):
    folder = shutil.copytree(FORMAT_1 / "dataset", tmp_path / "data")
    generate_metaworld(MetaWorldSettings.from_file(folder), folder)
    assert "already holds this dataset" in capsys.readouterr().err
    assert validate(folder) == []


@pytest.mark.slow
def test_an_online_runs_old_first_observations_are_reported(command, follow, tmp_path):
    (problem,) = validate(shutil.copytree(FORMAT_1 / "jumping-online", tmp_path / "run") / "data")
    follow(problem)
    assert max(jumps(open_dataset(tmp_path / "runs/ppl/data"))) < 1e-3


@pytest.mark.slow
def test_stick_push_data_from_before_its_success_was_seen_is_reported_and_not_reused(tmp_path):
    sizes = {"episodes": 2, "eval_episodes": 2, "pairs": 1, "eval_pairs": 1, "segment_length": 4, "episode_length": 4}
    settings = MetaWorldSettings(tasks="stick-push", values=False, **sizes)
    dataset = generate_metaworld(settings, tmp_path / "data", workers=1)
    assert validate(dataset) == []
    del dataset.manifest.versions["metaworld_stick_push"]
    dataset.manifest.save(dataset.root)
    (problem,) = validate(dataset.root)
    assert "stick-push is marked a failure" in problem
    with pytest.raises(PrefkitError, match="stick_push"):
        generate_metaworld(settings, dataset.root, workers=1)
