"""A source of recordings, read one at a time, gives what the same episodes give from memory."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from data_cards import (
    Episode,
    EpisodeSource,
    Facts,
    Pair,
    PrefkitError,
    Recording,
    encode_video,
    import_episodes,
    validate,
    write_dataset,
)


def recording(number):
    rng = np.random.default_rng(number)
    steps = 3 + number % 4
    episode = Episode(
        task="pour",
        policy=f"p{number % 2}",
        observations=rng.normal(size=(steps + 1, 40)).astype(np.float32),
        actions=rng.normal(size=(steps, 2)),
        attributes={"source_index": number},
    )
    videos = {
        camera: encode_video(np.full((steps + 1, 8, 8, 3), grey, np.uint8))
        for camera, grey in (("wrist", number), ("top", 255 - number))
    }
    return Recording(episode, "train" if number % 3 else "validation", videos)


class Logs(EpisodeSource):
    def __init__(self, count=12, change=lambda last: last):
        self.count, self.change = count, change

    def tasks(self):
        return {"pour": "pour it"}

    def facts(self):
        return Facts(fps=30, cameras=["top", "wrist"])

    def recordings(self):
        yield from map(recording, range(self.count - 1))
        yield self.change(recording(self.count - 1))

    def pairs(self):
        a, b = (recording(number).episode.episode_id for number in (1, 2))
        yield Pair(
            task="pour",
            instruction="pour it",
            episode_a=a,
            start_a=0,
            episode_b=b,
            start_b=1,
            length=3,
            label=0.25,
            annotator="lab",
        )


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr("data_cards.exchange.episodes.SHARD_BYTES", 10_000)
    monkeypatch.setattr("data_cards.card.body.add_pictures", lambda draft, facts: {})


@pytest.mark.slow
def test_the_shards_are_those_of_write_dataset(tmp_path):
    source, every = Logs(), list(Logs().recordings())
    streamed = import_episodes(source, tmp_path / "streamed")
    whole = write_dataset(
        tmp_path / "whole",
        {split: [r.episode for r in every if r.split == split] for split in ("train", "validation")},
        source.pairs(),
        cameras={camera: {r.episode.episode_id: r.videos[camera] for r in every} for camera in ("top", "wrist")},
        facts=source.facts(),
    )
    assert streamed.manifest.files == whole.manifest.files and len(streamed.manifest.shards("episodes")) > 2
    assert streamed.manifest.model_dump(exclude={"generator"}) == whole.manifest.model_dump(exclude={"generator"})
    assert validate(streamed) == []
    assert [e.attributes["source_index"] for e in streamed.episodes("validation")] == [0, 3, 6, 9]
    assert [video for _, video in streamed.iter_videos("validation", "wrist")] == [
        r.videos["wrist"] for r in every[::3]
    ]
    assert import_episodes(source, tmp_path / "streamed").manifest == streamed.manifest
    with pytest.raises(PrefkitError, match="--overwrite"):
        import_episodes(Logs(13), tmp_path / "streamed")


def test_memory_does_not_grow_with_the_source_which_may_reuse_its_arrays(tmp_path, monkeypatch):
    monkeypatch.setattr("data_cards.exchange.source._WATCHED", 1)
    states, held = np.zeros((50, 500), np.float32), []

    class Reusing(EpisodeSource):
        tasks = Logs.tasks

        def recordings(self):
            tracemalloc.start()
            for number in range(40):
                states[:] = number
                held.append(tracemalloc.get_traced_memory()[0])
                yield Recording(Episode(task="pour", policy="p", observations=states, actions=states[:, :1]))
            tracemalloc.stop()

    monkeypatch.setattr("data_cards.exchange.episodes.SHARD_BYTES", 2 * states.nbytes)
    dataset = import_episodes(Reusing(), tmp_path / "data")
    assert [episode.observations.mean() for episode in dataset.episodes()] == list(range(40))
    assert max(held[30:]) - max(held[:10]) < 3 * states.nbytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda last: last.episode, "11 .*Episode.*Recording"),
        (lambda last: replace(last, split="dev"), "split 'dev'"),
        (lambda last: recording(0), "11 of the source.* id .*validation"),
        (lambda last: replace(last, videos={"top": last.videos["top"]}), "camera.*wrist"),
        (lambda last: replace(last, videos=recording(0).videos), "4 frames"),
        (lambda last: replace(last, episode=replace(last.episode, task="stir")), "task 'stir'"),
        (
            lambda last: replace(last, episode=replace(last.episode, actions=last.episode.actions * np.nan)),
            "episode 11 of the source",
        ),
    ],
)
def test_a_fault_in_the_last_recording_leaves_the_folder_as_it_was(tmp_path, change, cause):
    import_episodes(Logs(3), tmp_path / "data")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(PrefkitError, match=cause):
        import_episodes(Logs(12, change), tmp_path / "data", overwrite=True)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_copy_follows_its_original_into_its_split(tmp_path):
    def copy(_):
        first = recording(0)
        return Recording(replace(first.episode, attributes={"source_index": 4}, episode_id=""), "train", first.videos)

    dataset = import_episodes(Logs(5, copy), tmp_path / "data")
    assert [e.attributes["source_index"] for e in dataset.episodes("validation")] == [0, 3, 4]


def test_a_source_that_lacks_a_part_is_refused_by_name(tmp_path):
    class Half(EpisodeSource):
        tasks = Logs.tasks

    with pytest.raises(PrefkitError, match=r"Half.*recordings"):
        import_episodes(Half, tmp_path / "data")
    with pytest.raises(PrefkitError, match=r"list.*EpisodeSource"):
        import_episodes([], tmp_path / "data")
    assert not (tmp_path / "data").exists()
