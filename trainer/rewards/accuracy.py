"""How often a reward model prefers the segment that the label prefers."""

from collections.abc import Collection
from typing import Any

import numpy as np

from data_cards.reader import Dataset
from trainer.rewards.model import RewardModel


def accuracy(model: RewardModel, dataset: Dataset, labels: str, skip: Collection[str] = ()) -> dict[str, Any]:
    """``accuracy``, the ``pairs`` it is over and the ``ties`` left out of it, each by split and task.

    A predicted tie counts as half right.
    """
    metrics: dict[str, Any] = {"accuracy": {}, "pairs": {}, "ties": {}}
    for split in dataset.splits:
        for task in dataset.tasks(split):
            if task in skip or not model.covers(task):
                continue
            pairs = dataset.pairs(split, labels, tasks=[task])
            if decided := [pair for pair in pairs if pair.label != 0.5]:
                agreement = np.sign(model.logits(dataset, decided, split)) * np.sign([p.label - 0.5 for p in decided])
                metrics["accuracy"].setdefault(split, {})[task] = float((agreement + 1).mean() / 2)
            if pairs:
                metrics["pairs"].setdefault(split, {})[task] = len(decided)
                metrics["ties"].setdefault(split, {})[task] = len(pairs) - len(decided)
    return metrics
