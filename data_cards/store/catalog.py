"""A dataset's episodes without their steps, under the numbers that their owner knows them by."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from data_cards.base.files import STATE_FOLDER, read_json
from data_cards.format.records import SOURCE_INDEX
from data_cards.store.reader import Dataset, as_dataset
from data_cards.store.task_reader import TaskReader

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


def summarize(source: Dataset | str | os.PathLike[str]) -> dict[str, Any]:
    """Episodes by split, task and policy, pairs by label set, split and task, and queries, as JSON values."""
    dataset = as_dataset(source)
    return {
        "generator": dataset.manifest.generator.name,
        "command": "\n".join(dataset.manifest.commands()) or None,
        "bytes": sum(file.size for file in dataset.manifest.files.values()),
        "episodes": [row for split in dataset.splits for row in _episode_rows(dataset, split)],
        "pairs": [row for labels in dataset.label_sets for row in pair_rows(dataset, labels)],
        "queries": [
            {"split": split, "task": task, "queries": count}
            for split in dataset.splits
            for task, count in Counter(query.task for query in dataset.queries(split)).items()
        ],
        "cameras": dataset.cameras,
        "fps": dataset.manifest.facts.fps,
    }


def _episode_rows(dataset: Dataset, split: str) -> list[dict[str, Any]]:
    groups: dict[tuple[str, str], list[tuple[int, bool | None, float | None]]] = defaultdict(list)
    for episode in dataset.iter_episodes(split, arrays=["rewards"]):
        total = None if episode.rewards is None else float(episode.rewards.sum(dtype=float))
        groups[episode.task, episode.policy].append((len(episode), episode.success, total))
    rows = []
    for (task, policy), group in groups.items():
        steps, success, mean_return = map(_mean, zip(*group, strict=True))
        row = {"split": split, "task": task, "policy": policy, "episodes": len(group)}
        rows.append(row | {"mean_steps": steps, "success": success, "mean_return": mean_return})
    return rows


def _mean(values: tuple[float | None, ...]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def pair_rows(dataset: Dataset, labels: str) -> list[dict[str, Any]]:
    """One label set's part of :func:`summarize`, for which nothing else is read."""
    reader, rows = TaskReader(dataset), []
    for split, task in itertools.product(dataset.splits, reader.tasks):
        given, reasons, keys = reader.columns(labels, [split], task, ["label", "reason", "reason_key"])
        if given and split in reader.splits(task):
            rows.append(
                {
                    "labels": labels,
                    "split": split,
                    "task": task,
                    "pairs": len(given),
                    "a_wins": sum(label > 0.5 for label in given),
                    "b_wins": sum(label < 0.5 for label in given),
                    "ties": given.count(0.5),
                    "reasons": len(reasons) - reasons.count(None),
                    "reason_keys": dict(Counter(filter(None, keys))),
                }
            )
    return rows
