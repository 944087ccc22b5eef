"""A dataset's episodes without their steps, under the numbers that their owner knows them by."""

from collections.abc import Mapping
from dataclasses import dataclass

from data_cards.base.documents import read_json
from data_cards.base.files import STATE_FOLDER
from data_cards.format.records import SOURCE_INDEX
from data_cards.store.reader import Dataset

SOURCES = f"{STATE_FOLDER}/sources.json"
"""It holds this machine's paths, so it is no part of the dataset."""


@dataclass(frozen=True, slots=True)
class Entry:
    episode_id: str
    split: str
    task: str
    policy: str
    steps: int
    success: bool | None
    number: int | None
    """Its number in its source, if it was imported."""
    source: int
    """1 for the dataset's first episodes, 2 for those that were appended first, and so on."""


def catalog(dataset: Dataset) -> dict[str, Entry]:
    """Every episode by its id, in stored order."""
    entries, manifest = {}, dataset.manifest
    for split in dataset.splits:
        count = sum(manifest.files[path].rows or 0 for path in manifest.shards("episodes", split))
        later = [n for n, part in enumerate(manifest.appended, start=2) for _ in range(part.splits.get(split, 0))]
        sources = [1] * (count - len(later)) + later
        for episode, source in zip(dataset.iter_episodes(split, arrays=()), sources, strict=False):
            name, number = episode.episode_id, episode.attributes.get(SOURCE_INDEX)
            facts = episode.task, episode.policy, len(episode), episode.success
            entries[name] = Entry(name, split, *facts, number, source)
    return entries


def shares_numbers(entries: Mapping[str, Entry]) -> bool:
    """Whether a number may name several episodes, so that it takes the source to tell them apart."""
    numbers = [entry.number for entry in entries.values() if entry.number is not None]
    return len(set(numbers)) < len(numbers)


def imported_sources(dataset: Dataset) -> list[str]:
    """The paths and Hub ids that its recordings were imported from, if that was done in this folder."""
    path = dataset.root / SOURCES
    return read_json(path, "Delete it.").get("sources", []) if path.is_file() else []
