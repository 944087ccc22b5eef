import json
import subprocess
import sys

import h5py
import numpy as np
import pytest

from data_cards import ImportSettings, PrefkitError, decode_video, import_source, validate

RECORD = """
import gymnasium, numpy as np
import datagen.maniskill.envs
from mani_skill.utils.wrappers import RecordEpisode
env = gymnasium.make("PickLargerCube-v1", obs_mode="state", control_mode="pd_joint_pos", render_backend="none")
env, seen = RecordEpisode(env, ".", trajectory_name="demos", save_video=False), []
for seed in (7, 8):
    seen.append([env.reset(seed=seed)[0], *(env.step(np.full(8, step / 10))[0] for step in range(3))])
env.close()
np.save("seen.npy", np.array(seen))
"""


@pytest.fixture
def write(recordings, tmp_path):
    def source(kind):
        if kind.startswith("v"):
            return recordings.lerobot(tmp_path / "source", kind)
        return getattr(recordings, kind)(tmp_path / "source")

    return source


def by_number(dataset):
    return {e.attributes["source_index"]: e for split in dataset.splits for e in dataset.episodes(split)}


def contents(path):
    return {file: file.read_bytes() for file in (path, *path.rglob("*")) if file.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["v2.1", "v3.0", "robomimic", "minari"])
def test_every_value_and_frame_lands_in_its_own_episode(kind, write, recordings, tmp_path):
    before = contents(source := write(kind))
    dataset = import_source(source, tmp_path / "data")
    assert (validate(dataset), contents(source)) == ([], before)
    episodes, kept = by_number(dataset), slice(-1 if kind.startswith("v") else None)
    assert sorted(episodes) == list(range(12))
    assert dataset.cameras == (["top", "wrist-cam"] if kind.startswith("v") else ["top"])
    for camera in dataset.cameras:
        videos = {name: video for split in dataset.splits for name, video in dataset.iter_videos(split, camera)}
        for number, episode in episodes.items():
            np.testing.assert_allclose(episode.observations, recordings.states(number)[kept])
            np.testing.assert_allclose(episode.actions, recordings.actions(number), rtol=1e-6)
            np.testing.assert_allclose(episode.rewards, recordings.rewards(number), rtol=1e-6)
            shown, true = decode_video(videos[episode.episode_id]), recordings.frames(number)[kept]
            np.testing.assert_allclose(shown[:, [4, 28], 24], true[:, [4, 28], 24].astype(int), atol=6)


def test_lerobot_keeps_its_sentences_names_and_licence(write, recordings, tmp_path):
    dataset = import_source(source := write("v3.0"), tmp_path / "data", ImportSettings(image_size=32))
    tasks, facts = dataset.manifest.tasks, dataset.manifest.facts
    assert all(tasks[e.task].instruction == recordings.SENTENCES[n % 2] for n, e in by_number(dataset).items())
    assert {(*task.observation_fields, *task.action_fields) for task in tasks.values()} == {
        ("lift", "grip", "lift.pos", "grip.pos")
    }
    assert (facts.fps, facts.absolute_actions) == (30, True)
    assert decode_video(next(dataset.iter_videos())[1]).shape[1:] == (21, 32, 3)
    card = (dataset.root / "README.md").read_text().replace("\\", "")
    assert "the LeRobot dataset source" in card
    assert "under the licence apache-2.0" in card
    assert str(tmp_path) not in card
    with pytest.raises(PrefkitError, match=r"has 2 tasks.*--instruction"):
        import_source(source, tmp_path / "other", ImportSettings(task="lift"))


def test_robomimics_own_validation_set_is_kept_unless_a_fraction_is_given(write, tmp_path):
    own = import_source(source := write("robomimic"), tmp_path / "own")
    assert [episode.attributes["source_index"] for episode in own.episodes("validation")] == [2, 3, 10]
    assert import_source(source, tmp_path / "none", ImportSettings(validation_fraction=0)).splits == ["train"]


def test_minari_keeps_success_endings_seeds_and_bounds(write, tmp_path):
    dataset = import_source(write("minari"), tmp_path / "data")
    first = [(e.success, e.success_step, e.terminated, e.seed) for e in map(by_number(dataset).get, range(3))]
    assert first == [(False, None, False, 50), (True, 7, True, 51), (True, 7, False, 52)]
    assert dataset.manifest.facts.action_space.high == [2, None]


@pytest.mark.slow
def test_what_maniskills_own_recorder_wrote(tmp_path):
    subprocess.run([sys.executable, "-P", "-c", RECORD], cwd=tmp_path, check=True, capture_output=True)
    dataset = import_source(tmp_path / "demos.h5", tmp_path / "data")
    episodes = dataset.episodes()
    np.testing.assert_array_equal([e.observations for e in episodes], np.load(tmp_path / "seen.npy")[:, :, 0])
    assert [(e.seed, e.success, len(e), e.task) for e in episodes] == [
        (seed, False, 3, "picklargercube-v1") for seed in (7, 8)
    ]
    assert dataset.manifest.facts.absolute_actions


def edit(file, name, value):
    with h5py.File(file, "a") as opened:
        del opened[name]
        if value is not None:
            opened[name] = value


MINARI = "data/main_data.hdf5"
VIDEO = "videos/observation.images.top/episode_000009.mp4"
SHARED = "videos/observation.images.top/chunk-000/file-001.mp4"


@pytest.mark.parametrize(
    ("kind", "spoil", "message"),
    [
        ("v2.1", lambda s, r: (s / VIDEO).unlink(), "episode_000009.mp4.*episode 9"),
        ("v2.1", lambda s, r: (s / VIDEO).write_bytes(b"junk"), "episode 9"),
        ("v2.1", lambda s, r: r.write_video(s / VIDEO, r.frames(9)[:5]), "episode_000009.mp4.*episode 9"),
        ("v3.0", lambda s, r: r.write_video(s / SHARED, r.frames(9)), "file-001.mp4.*episode 9"),
        ("v3.0", lambda s, r: (s / "meta/info.json").write_text("{}"), "codebase_version"),
        ("v3.0", lambda s, r: (s / "meta/info.json").unlink(), "meta/info.json"),
        ("robomimic", lambda s, r: edit(s, "data/demo_9/actions", None), "episode 9"),
        ("robomimic", lambda s, r: edit(s, "data/demo_9/actions", np.ones((3, 2))), "Episode 9 .* for 3 actions"),
        ("robomimic", lambda s, r: edit(s, "data/demo_9/actions", np.ones((8, 5))), "episode 9.*action.*5"),
        ("robomimic", lambda s, r: edit(s, "data/demo_9/rewards", [np.nan] * 8), "Episode 9 .* NaN .* in rewards"),
        ("robomimic", lambda s, r: s.write_bytes(s.read_bytes().replace(b"HEAP", b"junk")), "Cannot read .*source"),
        ("minari", lambda s, r: edit(s / MINARI, "episode_9/actions", None), "episode 9 of .*lacks 'actions'"),
        ("minari", lambda s, r: (s / MINARI).write_bytes(b"junk"), "main_data.hdf5"),
    ],
)
def test_a_fault_is_named_before_any_frame_is_encoded(kind, spoil, message, write, recordings, tmp_path, monkeypatch):
    spoil(source := write(kind), recordings)
    monkeypatch.setattr("data_cards.exchange.conversion.encode_frames", lambda *_, **__: pytest.fail("too late"))
    with pytest.raises(PrefkitError, match=message):
        import_source(source, tmp_path / "data")
    assert not (tmp_path / "data").exists()


def test_jpegs_of_one_size_are_frames_and_a_grid_of_symbols_is_a_state(recordings, tmp_path):
    file = recordings.minari(tmp_path / "source", count=1) / "data/main_data.hdf5"
    still = np.frombuffer(recordings.encoded(recordings.frames(0)[0], "JPEG"), np.uint8)
    edit(file, "episode_0/observations/top", np.tile(still, (7, 1)))
    edit(file, "episode_0/observations/arm", grid := np.arange(7 * 12, dtype=np.uint8).reshape(7, 2, 2, 3))
    dataset = import_source(file, tmp_path / "data")
    assert decode_video(next(dataset.iter_videos())[1]).shape == (7, 32, 48, 3)
    np.testing.assert_array_equal(dataset.episodes()[0].observations, grid.reshape(7, 12))


def test_cameras_are_chosen_a_listed_licence_is_read_and_a_partial_download_is_refused(write, tmp_path):
    ((source := write("v2.1")) / "README.md").write_text("---\nlicense:\n- cc-by-nc-4.0\n---\n")
    dataset = import_source(source, tmp_path / "data", ImportSettings(cameras="Wrist_Cam"))
    assert dataset.cameras == ["wrist-cam"]
    assert "cc-by-nc-4.0" in dataset.manifest.facts.licenses[0]
    info = source / "meta/info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"total_episodes": 13}))
    with pytest.raises(PrefkitError, match=r"13.*12"):
        import_source(source, tmp_path / "other")


def test_a_pair_file_that_also_has_obs_and_action_keeps_its_labels(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {kind + side: rng.normal(size=(2, 4, 3)) for kind in ("obs", "action") for side in ("", "_1", "_2")}
    np.savez(tmp_path / "in.npz", **arrays, label=[0, 1])
    assert len(import_source(tmp_path / "in.npz", tmp_path / "data", ImportSettings(task="t")).pairs()) == 2
