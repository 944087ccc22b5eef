"""What Minari's own writer stores comes in with the values that its own reader gives."""

import json
import shutil

import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from data_cards import PrefkitError, decode_video, import_source, validate

pytestmark = pytest.mark.usefixtures("no_plots")
STORAGES = ("hdf5", "arrow", "parquet")
VECTOR, MATRIX = spaces.Box(-1, 1, (3,)), spaces.Box(-2, 2, (5, 4))
SEEDS = (2**64 - 1, 2**63, 7)


def stacked(space, samples):
    if isinstance(space, spaces.Dict):
        return {key: stacked(part, [sample[key] for sample in samples]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(stacked(part, [sample[n] for sample in samples]) for n, part in enumerate(space))
    return list(samples)


def write(folder, storage, observed, acted, observation=None):
    observed.seed(0), acted.seed(0)
    folder.mkdir(parents=True)
    store = MinariStorage.new(folder / "data", observed, acted, data_format=storage)
    for number, seed in enumerate(SEEDS):
        steps = 3 + number
        seen = [observation(number, t) if observation else observed.sample() for t in range(steps + 1)]
        last = np.arange(steps) == steps - 1
        episode = EpisodeBuffer(
            seed=seed,
            observations=stacked(observed, seen),
            actions=stacked(acted, [acted.sample() for _ in range(steps)]),
            rewards=list(np.arange(steps) / 4 + number),
            terminations=list(last & (number == 1)),
            truncations=list(last & (number != 1)),
            infos={"success": [t >= 4 for t in range(steps + 1)], "distance": [0.5] * (steps + 1)},
        )
        store.update_episodes([episode])
    store.update_metadata({"dataset_id": "toy-v0", "minari_version": minari.__version__})
    return folder


def columns(space, values, from_zero=False):
    """The numbers of what Minari read, a row for each step."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        return np.hstack([columns(space[key], values[key], from_zero) for key in keys])
    if isinstance(space, spaces.Text):
        return np.zeros((len(values), 0))
    return (values - (getattr(space, "start", 0) if from_zero else 0)).reshape(len(values), -1)


SPACES = {
    "matrices": (MATRIX, MATRIX, {"kind": "box", "low": [-2] * 20, "high": [2] * 20}),
    "large matrix": (spaces.Box(0, 1, (50, 50)), spaces.Discrete(4), {"kind": "discrete", "n": 4}),
    "start": (spaces.Discrete(9, start=-3), spaces.Discrete(3, start=-1), {"kind": "discrete", "n": 3}),
    "multi-discrete": (
        spaces.MultiDiscrete([4, 9]),
        spaces.MultiDiscrete([[3, 2], [5, 4]], start=[[1, 0], [-2, 0]]),
        {"kind": "multi_discrete", "sizes": [3, 2, 5, 4]},
    ),
    "binary": (spaces.MultiBinary([2, 3]), spaces.MultiBinary(3), {"kind": "multi_discrete", "sizes": [2, 2, 2]}),
    "long tuples": (
        spaces.Tuple([spaces.Box(n, n + 1, (1,)) for n in range(12)]),
        spaces.Tuple([spaces.Discrete(n + 2) for n in range(12)]),
        {"kind": "multi_discrete", "sizes": list(range(2, 14))},
    ),
    "nested": (
        spaces.Dict({"arm": spaces.Tuple([VECTOR, spaces.Dict({"pose": MATRIX})]), "note": spaces.Text(5)}),
        spaces.Dict({"arm": VECTOR, "hand": spaces.Tuple([spaces.Discrete(3, start=5)]), "say": spaces.Text(5)}),
        {"kind": "box", "low": [-1, -1, -1, 0], "high": [1, 1, 1, 2]},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("kind", SPACES)
def test_values_are_those_that_minari_reads(tmp_path, kind, storage):
    observed, acted, space = SPACES[kind]
    dataset = import_source(source := write(tmp_path / "toy", storage, observed, acted), tmp_path / "data")
    ours = dataset.episodes()
    for episode, theirs in zip(ours, minari.MinariDataset(source / "data"), strict=True):
        np.testing.assert_array_equal(episode.observations, columns(observed, theirs.observations))
        np.testing.assert_array_equal(episode.actions, columns(acted, theirs.actions, from_zero=True))
        np.testing.assert_array_equal(episode.rewards, theirs.rewards)
    assert [(e.seed, e.terminated, e.success_step) for e in ours] == list(
        zip(SEEDS, (False, True, False), (None, 3, 3), strict=True)
    )
    assert ours[0].attributes == {"source_index": 0}
    assert dataset.manifest.facts.action_space.model_dump(exclude_none=True) == space
    assert validate(dataset) == []


@pytest.mark.parametrize("storage", STORAGES[:2])
@pytest.mark.parametrize("shape", [(32, 48, 3), (32, 48)])
def test_pictures_are_a_camera_and_a_mission_is_the_instruction(tmp_path, storage, shape):
    def observation(number, step):
        picture = np.full(shape, 20 + 60 * number + 15 * step, np.uint8)
        return {"image": picture, "direction": np.int64(step), "mission": ("go left", "go right")[number % 2]}

    parts = {"image": spaces.Box(0, 255, shape, np.uint8), "direction": spaces.Discrete(9), "mission": spaces.Text(9)}
    source = write(tmp_path / "toy", storage, spaces.Dict(parts), VECTOR, observation)
    dataset = import_source(source, tmp_path / "data")
    episodes, videos = dataset.episodes(), dict(dataset.iter_videos())
    assert [dataset.manifest.tasks[e.task].instruction for e in episodes] == ["go left", "go right", "go left"]
    for episode, theirs in zip(episodes, minari.MinariDataset(source / "data"), strict=True):
        frames = theirs.observations["image"].reshape(len(episode) + 1, 32, 48, -1).astype(int)
        assert np.abs(decode_video(videos[episode.episode_id]) - frames).max() < 5
        np.testing.assert_array_equal(episode.observations[:, 0], theirs.observations["direction"])


def test_a_large_grid_of_symbols_is_no_picture(tmp_path):
    grid = spaces.Box(0, 10, (32, 32, 3), np.uint8)
    dataset = import_source(source := write(tmp_path / "toy", "arrow", grid, VECTOR), tmp_path / "data")
    theirs = minari.MinariDataset(source / "data")[0].observations
    np.testing.assert_array_equal(dataset.episodes()[0].observations, theirs.reshape(4, -1))


@pytest.mark.parametrize("spaces_stored", [True, False])
def test_metadata_may_be_attributes_as_before_minari_0_5(tmp_path, spaces_stored):
    source = write(tmp_path / "toy", "hdf5", VECTOR, spaces.Discrete(2))
    theirs = minari.MinariDataset(source / "data")[2]
    metadata = json.loads((source / "data/metadata.json").read_text())
    (source / "data/metadata.json").unlink()
    with h5py.File(source / "data/main_data.hdf5", "a") as file:
        file.attrs.update({key: value for key, value in metadata.items() if spaces_stored or "space" not in key})
        file["episode_2"].attrs["seed"] = "None"
    dataset = import_source(source, tmp_path / "data")
    assert (dataset.episodes()[2].seed, dataset.manifest.facts.discrete_actions) == (None, 2)
    np.testing.assert_array_equal(dataset.episodes()[2].observations, theirs.observations)


@pytest.mark.parametrize("spoil", [shutil.rmtree, lambda folder: (folder / "part-0.arrow").write_bytes(b"junk")])
def test_a_missing_or_damaged_arrow_episode_is_named(tmp_path, spoil):
    spoil(write(tmp_path / "toy", "arrow", VECTOR, VECTOR) / "data/1")
    with pytest.raises(PrefkitError, match="episode 1"):
        import_source(tmp_path / "toy", tmp_path / "data")
    assert not (tmp_path / "data").exists()


def test_no_folder_or_author_of_the_source_is_stored(tmp_path):
    file = write(tmp_path / "alice", "hdf5", VECTOR, VECTOR) / "data/metadata.json"
    spec = json.dumps({"id": "/home/alice/envs/Toy-v0", "kwargs": {"xml_file": "/home/alice/toy.xml"}})
    private = {"dataset_id": None, "author": ["alice"], "author_email": ["alice@example.org"], "env_spec": spec}
    file.write_text(json.dumps(json.loads(file.read_text()) | private))
    dataset = import_source(file.parent, tmp_path / "data")
    assert list(dataset.manifest.tasks) == ["toy-v0"]
    assert not any("alice" in (dataset.root / name).read_text() for name in ("README.md", "manifest.json"))
