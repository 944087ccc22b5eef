"""Finding equal episodes, and copying episodes from one dataset to another with their videos and pairs."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from data_cards.format import schema
from data_cards.format.folders import video_configs
from data_cards.format.records import COPY, Episode, Query
from data_cards.store.draft import Draft
from data_cards.store.reader import Dataset

_Row = TypeVar("_Row", bound=Query)


class Home(NamedTuple):
    """Where an episode is stored."""

    episode_id: str
    split: str


@dataclass
class Content:
    home: Home
    steps: str
    """Equal episodes share it, and belong in one split."""
    whole: str
    """See :func:`whole_id`. Where the observations never change, the videos count too."""


def contents(dataset: Dataset) -> dict[str, Content]:
    """By episode id."""
    found = {}
    for split in dataset.splits:
        stateless, filmed = set(), set()
        for episode in dataset.iter_episodes(split, arrays=["observations", "rewards"]):
            name = episode.episode_id
            found[name] = Content(Home(name, split), episode.steps_id(), whole_id(episode))
            if episode.told_by_frames(split):
                filmed.add(name)
            elif (episode.observations == episode.observations[0]).all():
                stateless.add(name)
        if not (filmed or stateless):
            continue
        for camera in sorted(dataset.cameras):
            for name, video in dataset.iter_videos(split, camera):
                frames = hashlib.sha256(video).hexdigest()
                if name in filmed:
                    found[name].steps += frames
                if name in filmed or name in stateless:
                    found[name].whole += frames
    return found


def whole_id(episode: Episode) -> str:
    """A hash of the steps and rewards. An episode that shares it with a stored one is that one, under another id."""
    copy = {COPY: episode.attributes.get(COPY)}
    return replace(episode, policy="", seed=None, attributes=copy).content_id()


def copy_episodes(
    source: Dataset, draft: Draft, place: Callable[[Episode, str], tuple[Episode, str] | None]
) -> dict[str, Home]:
    """Copy episodes with their videos, a shard at a time, and return the new home of each by its old id.

    ``place`` takes an episode and its split, and gives them as they are to be stored, or ``None`` to leave it out.
    """
    homes, folders = {}, video_configs(draft.manifest.facts.cameras or source.cameras)
    for given in source.splits:
        for path in source.manifest.shards("episodes", given):
            episodes = defaultdict(list)
            for episode in source.read_episodes(path):
                if placed := place(episode, given):
                    episodes[placed[1]].append(placed[0])
                    homes[episode.episode_id] = Home(placed[0].episode_id, placed[1])
            for split, group in episodes.items():
                draft.add_table("episodes", split, schema.episodes_to_table(group))
    for camera, config in source.manifest.camera_configs().items():
        for path in source.manifest.shards(config):
            videos: dict[str, dict[str, bytes]] = defaultdict(dict)
            for row in source.read_table(path).to_pylist():
                if home := homes.get(row["episode_id"]):
                    videos[home.split][home.episode_id] = row["video"]["bytes"]
            for split, clips in videos.items():
                draft.add_table(folders[camera], split, schema.videos_to_table(clips))
    return homes


def moved_rows(rows: Iterable[_Row], split: str, homes: Mapping[str, Home]) -> list[_Row]:
    """The pairs whose episodes both have their homes in ``split``, with those episodes' ids."""
    moved = []
    for row in rows:
        a, b = homes.get(row.episode_a), homes.get(row.episode_b)
        if a and b and a.split == b.split == split:
            moved.append(replace(row, episode_a=a.episode_id, episode_b=b.episode_id, pair_id=""))
    return moved
