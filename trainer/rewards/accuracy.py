"""How often a reward model prefers the segment that the label prefers."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.store.reader import Dataset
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


def accuracy(
    model: RewardModel, dataset: Dataset, labels: str, skip: Collection[str] = (), warnings: Sequence[str] = ()
) -> dict[str, Any]:
    """``accuracy``, the ``pairs`` it is over and the ``ties`` left out of it, each by split and task.

    A predicted tie counts as half right. Where a figure is missing or means nothing, ``warnings`` says so.
    """
    metrics: dict[str, Any] = {"accuracy": {}, "pairs": {}, "ties": {}}
    found = list(warnings)
    for split in dataset.splits:
        for task in dataset.tasks(split):
            if task in skip or not model.covers(task) or not (pairs := dataset.pairs(split, labels, tasks=[task])):
                continue
            if decided := [pair for pair in pairs if pair.label != 0.5]:
                logits = model.logits(dataset, decided, split=split)
                if not np.isfinite(logits).all():
                    raise PrefkitError(f"The model gives NaN or infinity for {task} in {split}. Train it again.")
                if not logits.any():
                    found.append(f"The model sees no difference within any {split} pair of {task}, so 0.5 is chance.")
                agreement = np.sign(logits) * np.sign([p.label - 0.5 for p in decided])
                metrics["accuracy"].setdefault(split, {})[task] = float((agreement + 1).mean() / 2)
            else:
                found.append(f"Every {split} pair of {task} in {labels!r} is a tie, so it has no accuracy.")
            metrics["pairs"].setdefault(split, {})[task] = len(decided)
            metrics["ties"].setdefault(split, {})[task] = len(pairs) - len(decided)
    if list(metrics["accuracy"]) == ["train"]:
        found.append("Only the train split has an accuracy. For a model fitted to it, that may measure memory alone.")
    return metrics | ({"warnings": found} if found else {})
