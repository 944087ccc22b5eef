"""A policy that sees is shown what its dataset's videos show, and knows only the robot's own state."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import datagen
from data_cards import PrefkitError, decode_video, encode_video, open_dataset, validate
from datagen.evaluation import Trial, controller, film, play_trials
from datagen.workers import Job, ThisWorker, WorkerPool

FIXTURES = Path(__file__).parents[1] / "fixtures"
TWO_VIEWS = """
    views = ("main", "mirror")

    def frame(self, task, view):
        return self.env(task).render()[:, :: 1 if view == "main" else -1]
"""


class Replay:
    """Takes an episode's actions again, and looks at every ``chunk``-th step."""

    def __init__(self, episode, cameras, chunk=4):
        self.actions, self.cameras, self.chunk, self.step, self.seen = episode.actions, cameras, chunk, 0, []

    def __call__(self, observation, frames):
        if self.step % self.chunk == 0 and self.step <= len(self.actions):
            self.seen.append(frames())
        self.step += 1
        return self.actions[min(self.step, len(self.actions)) - 1]


def replayed(dataset, episodes, chunk=4):
    """What is seen of each episode, in one simulator."""
    info, seen = dataset.manifest.facts.simulator, []
    sizes = {
        name: decode_video(next(dataset.iter_videos("train", name))[1], [0]).shape[1:3] for name in dataset.cameras
    }
    simulator = datagen.load_simulator(info.name, info.arguments)
    for episode in episodes:
        trial = Trial(info.name, episode.task, Replay(episode, sizes, chunk), [episode.seed], info.arguments)
        simulator.outcomes(episode.task, controller(trial, simulator), trial.seeds)
        seen.append(trial.act.seen)
    simulator.close()
    return seen


def errors(frame, stored):
    """The number of pixels that differ by more than compression explains, against each stored frame."""
    return (np.abs(stored.astype(int) - frame).mean(-1) > 40).sum(axis=(1, 2))


def distances(frame, stored):
    return np.square(stored.astype(float) - frame).mean(axis=(1, 2, 3))


def check_against_videos(dataset, episodes):
    for episode, seen in zip(episodes, replayed(dataset, episodes), strict=True):
        for name in dataset.cameras:
            stored = decode_video(dict(dataset.iter_videos("train", name))[episode.episode_id])[:-1:4]
            assert len(seen) == len(stored)
            for step, frames in enumerate(seen):
                assert errors(frames[name], stored)[step] < 0.005 * frames[name][..., 0].size
            for step in (0, len(seen) - 1):
                assert distances(seen[step][name], stored[[0, -1]]).argmin() == bool(step)


@pytest.mark.slow
def test_metaworld_shows_the_stored_frames_of_each_camera_and_layout(tmp_path):
    sizes = {"episodes": 2, "eval_episodes": 2, "pairs": 2, "eval_pairs": 1, "segment_length": 8, "episode_length": 32}
    settings = datagen.MetaWorldSettings(tasks="door-open", values=False, obs="rgb", image_size=64, **sizes)
    dataset = datagen.generate_metaworld(settings, tmp_path / "data", workers=1)
    assert dataset.cameras == ["side", "corner"]
    for episode, seen in zip(dataset.episodes(), replayed(dataset, dataset.episodes(), 1), strict=True):
        for name in dataset.cameras:
            video = encode_video(np.stack([frames[name] for frames in seen]), fps=80)
            assert video == dict(dataset.iter_videos("train", name))[episode.episode_id]


def maniskill_frames(episode, swapped):
    """The first frame of an evaluation that starts where ``episode`` did, and those of its later steps."""
    from datagen.maniskill import simulator
    from datagen.maniskill.scenes import draw_layout

    simulator.draw_layout = lambda task, rng: draw_layout(task, np.random.default_rng(episode.seed))
    loaded = datagen.load_simulator("maniskill", {"swapped": swapped})
    trial = Trial("maniskill", episode.task, Replay(episode, {None: (64, 64)}, 16), [0], {})
    played = loaded.play(episode.task, controller(trial, loaded), 0, len(episode))
    return played.attributes["large_color"], [frames[None] for frames in trial.act.seen]


@pytest.mark.slow
def test_maniskill_shows_the_stored_frames_and_swaps_the_colours_as_a_twin_does(maniskill_data):
    splits = ("validation", "test_swapped")
    episodes = [maniskill_data.episodes(split, tasks=["pick"])[0] for split in splits]
    videos = [dict(maniskill_data.iter_videos(s))[e.episode_id] for s, e in zip(splits, episodes, strict=True)]
    with WorkerPool(1) as pool:
        found = pool.map([Job("frames", maniskill_frames, (episodes[0], swapped)) for swapped in (False, True)])
        steady = Replay(episodes[0], {None: (64, 64)}, 100)
        movie = decode_video(*pool.map([Job("a film", short_film, (Trial("maniskill", "pick", steady, [0], {}),))]))
    assert [color for color, _ in found] == ["red", "blue"]
    for own, (_, seen) in enumerate(found):
        for step, frame in enumerate(seen):
            twins = np.concatenate([decode_video(video, [16 * step]) for video in videos])
            assert distances(frame, twins).argmin() == own
            assert errors(frame, twins)[own] < 0.02 * 64**2
    assert movie.shape == (5 + 10, 320, 320, 3)


def short_film(trial):
    from datagen.maniskill.simulator import ManiSkill

    ManiSkill.horizon = 4
    return film([trial], ThisWorker())


@pytest.mark.slow
def test_gymnasium_shows_the_stored_frames(tmp_path):
    sizes = {"episodes": 2, "eval_episodes": 2, "pairs": 2, "eval_pairs": 1, "segment_length": 4, "episode_length": 12}
    settings = datagen.GymSettings(env_id="Pendulum-v1", obs="rgb", image_size=64, **sizes)
    dataset = datagen.generate_gym(settings, tmp_path / "data", workers=1)
    check_against_videos(dataset, dataset.episodes())
    assert dataset.manifest.facts.robot_fields is None


@pytest.fixture
def dot(manual, tmp_path, monkeypatch):
    """Writes the manual's simulator, with more methods."""
    (code,) = [block for _, block in manual["extending"] if block.startswith("# dot.py")]
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    sys.modules.pop("dot", None)
    yield lambda more: (tmp_path / "dot.py").write_text(code + more)
    sys.modules.pop("dot", None)


@pytest.mark.slow
def test_a_users_simulator_stores_and_shows_each_of_its_views(dot):
    dot(TWO_VIEWS)
    sizes = {"episodes": 2, "eval_episodes": 2, "pairs": 2, "eval_pairs": 1, "segment_length": 4}
    dataset = datagen.simulate(datagen.SimulateSettings(simulator="dot:Dot", obs="rgb", **sizes), "data", workers=1)
    assert (dataset.cameras, validate(dataset)) == (["main", "mirror"], [])
    check_against_videos(dataset, [episode for episode in dataset.episodes() if not episode.success])


class Looking:
    def __init__(self, **cameras):
        self.cameras = cameras

    def __call__(self, observation, frames):
        return 0 * frames()[next(iter(self.cameras))][0, 0, :2]


@pytest.mark.parametrize(
    ("more", "cameras", "cause"),
    [
        ("", {"wrist": (64, 64)}, "wrist.*main"),
        ("", {"main": (48, 64)}, r"\(48, 64\).*\(64, 64\)"),
        ("    views = ('main', 'top')\n", {"top": (64, 64)}, "frame method"),
        (
            "    def successes(self, task, act, seeds):\n        return [act(DotEnv().reset()[0]).any()]\n",
            {"main": (64, 64)},
            "frame method",
        ),
    ],
)
def test_frames_that_cannot_be_the_datasets_are_refused(dot, more, cameras, cause):
    dot(more)
    with pytest.raises(PrefkitError, match=cause):
        play_trials([Trial("dot:Dot", "centre", Looking(**cameras), [0], {})], ThisWorker())


def test_the_robot_of_an_older_dataset_is_the_one_that_its_simulator_states():
    for folder, name, count in (("dataset", "metaworld", 8), ("videos", "maniskill", 23)):
        fields = open_dataset(FIXTURES / "format-1" / folder).manifest.facts.robot_fields
        assert fields == datagen.load_simulator(name).facts().robot_fields
        assert len(fields) == count
        assert not [field for field in fields if any(word in field for word in ("object", "cube", "goal"))]
    assert open_dataset(FIXTURES / "format-2/cartpole").manifest.facts.robot_fields is None


@pytest.mark.parametrize(
    ("fields", "robot"),
    [
        (["pan.pos", "lift.pos"], ["pan.pos", "lift.pos"]),
        (["state.x", "environment_state_0"], ["state.x"]),
        (["object_pose_0", "state_0"], ["state_0"]),
        (["environment_state_0", "environment_state_1"], None),
    ],
)
def test_the_robot_of_an_older_lerobot_import_is_its_state(tmp_path, fields, robot):
    shutil.copytree(FIXTURES / "format-2/dataset", tmp_path / "data")
    manifest = json.loads((file := tmp_path / "data/manifest.json").read_text())
    manifest["facts"]["citations"] = ["Episodes: the LeRobot dataset arm."]
    for task in manifest["tasks"].values():
        task["observation_fields"] = fields
    file.write_text(json.dumps(manifest))
    assert open_dataset(tmp_path / "data").manifest.facts.robot_fields == robot
