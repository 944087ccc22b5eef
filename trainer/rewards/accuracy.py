"""How often a reward model prefers the segment that the label prefers."""

from collections.abc import Collection
from typing import Any

import numpy as np

from data_cards.console import notice
from data_cards.errors import PrefkitError
from data_cards.reader import Dataset
from trainer.rewards.model import RewardModel


def unscored_tasks(model: RewardModel, dataset: Dataset, trained: Collection[str]) -> set[str]:
    """The training tasks that a run left out, and held-out ones whose inputs its model cannot read."""
    tasks = set(dataset.tasks("train")) - set(trained)
    for task in set(dataset.tasks()) - set(dataset.tasks("train")):
        try:
            model.check_inputs(dataset, task)
        except PrefkitError:
            notice(f"{task} is not scored, since its fields are not those of the training tasks.")
            tasks.add(task)
    return tasks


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
                logits = model.logits(dataset, decided, split=split)
                agreement = np.sign(logits) * np.sign([p.label - 0.5 for p in decided])
                metrics["accuracy"].setdefault(split, {})[task] = float((agreement + 1).mean() / 2)
            if pairs:
                metrics["pairs"].setdefault(split, {})[task] = len(decided)
                metrics["ties"].setdefault(split, {})[task] = len(pairs) - len(decided)
    return metrics
