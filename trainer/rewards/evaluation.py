"""Measuring a finished reward model's accuracy on a dataset."""

import os
from typing import Any

from data_cards.base.errors import PrefkitError
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.store.reader import Dataset, as_dataset
from trainer.rewards.accuracy import reward_metrics, unscored_tasks
from trainer.rewards.model import load_reward
from trainer.rewards.plan import require_decided
from trainer.runs.folder import open_run, training_dataset


def evaluate_reward(
    run: str | os.PathLike[str], *, data: Dataset | str | os.PathLike[str] | None = None, eval_labels: str | None = None
) -> dict[str, Any]:
    """Accuracy on every split and task of ``data``; by default, on those of the run's own metrics."""
    finished = open_run(run, "reward")
    settings = finished.config["settings"]
    dataset = as_dataset(data) if data else training_dataset(finished)
    labels = eval_labels or settings["eval_labels"]
    if not eval_labels and labels not in dataset.label_sets and DEFAULT_LABELS in dataset.label_sets:
        labels = DEFAULT_LABELS
    model = load_reward(run)
    skip = {task for task in dataset.tasks() if not model.covers(task)}
    if skip == set(dataset.tasks()):
        raise PrefkitError(f"{run} has no model for the tasks of {dataset.root}. Choose other data, or train bt-multi.")
    skip |= set() if data else unscored_tasks(model, dataset, settings["tasks"])
    require_decided(dataset, labels, skip)
    return reward_metrics(model, dataset, None if eval_labels else settings["labels"], labels, skip)
