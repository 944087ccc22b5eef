"""What a dataset holds, in numbers counted from its rows."""

import os
from collections import Counter, defaultdict
from statistics import fmean
from typing import Any

from data_cards.format.format1 import remaking_command
from data_cards.store.reader import Dataset, as_dataset


def summarize(source: Dataset | str | os.PathLike[str]) -> dict[str, Any]:
    """Episodes by split, task and policy, pairs by label set, split and task, and queries, as JSON values."""
    dataset = as_dataset(source)
    return {
        "generator": dataset.manifest.generator.name,
        "command": remaking_command(dataset.manifest.generator),
        "bytes": sum(file.size for file in dataset.manifest.files.values()),
        "episodes": [row for split in dataset.splits for row in _episode_rows(dataset, split)],
        "pairs": [
            row
            for labels in dataset.label_sets
            for split in dataset.splits
            for row in _pair_rows(dataset, labels, split)
        ],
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


def _pair_rows(dataset: Dataset, labels: str, split: str) -> list[dict[str, Any]]:
    rows = []
    for task in dataset.tasks(split):
        if pairs := dataset.pairs(split, labels, tasks=[task]):
            rows.append(
                {
                    "labels": labels,
                    "split": split,
                    "task": task,
                    "pairs": len(pairs),
                    "a_wins": sum(pair.label > 0.5 for pair in pairs),
                    "b_wins": sum(pair.label < 0.5 for pair in pairs),
                    "ties": sum(pair.label == 0.5 for pair in pairs),
                    "reasons": sum(pair.reason is not None for pair in pairs),
                    "reason_keys": dict(Counter(pair.reason_key for pair in pairs if pair.reason_key)),
                }
            )
    return rows
