"""How often a reward model prefers the segment that the label prefers."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.format.records import Floats, Pair
from data_cards.store.reader import Dataset
from trainer.rewards.breakdowns import breakdown, reason_of
from trainer.rewards.calibration import calibration, hits
from trainer.rewards.model import RewardModel
from trainer.runs.labels import copy_warnings, is_simulated, judge_of, scored_pairs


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


def reward_metrics(
    model: RewardModel,
    dataset: Dataset,
    trained_on: str | None,
    labels: str,
    skip: Collection[str],
    warnings: Sequence[str] = (),
) -> dict[str, Any]:
    """:func:`accuracy` against ``labels``. A model of people's or a model's labels is scored against those too."""
    metrics = accuracy(model, dataset, labels, skip, warnings)
    if trained_on and trained_on != metrics["eval_labels"] and not is_simulated(dataset, trained_on):
        own = accuracy(model, dataset, trained_on, skip)
        metrics["training_labels"] = {name: own[name] for name in ("eval_labels", "judge", "accuracy", "pairs", "ties")}
    return metrics


def accuracy(
    model: RewardModel, dataset: Dataset, labels: str, skip: Collection[str] = (), warnings: Sequence[str] = ()
) -> dict[str, Any]:
    """``accuracy``, the ``pairs`` it is over and the ``ties`` left out of it, each by split and task.

    All are of the label set ``eval_labels``, whose answers came from ``judge``. A predicted tie counts as half right.
    ``calibration``, ``accuracy_by_reason`` and ``accuracy_by_annotator`` are by split, over all its tasks.
    ``unscored_tasks`` lists the other tasks. Where a figure is missing or means nothing, ``warnings`` says so.
    """
    metrics: dict[str, Any] = {"eval_labels": dataset.label_set(labels), "judge": judge_of(dataset, labels)}
    metrics |= {"accuracy": {}, "pairs": {}, "ties": {}}
    tasks = [task for task in dataset.tasks() if task not in skip and model.covers(task)]
    found = [*warnings, *copy_warnings(dataset, labels, tasks)]
    for split in dataset.splits:
        scored, blocks = list[Pair](), []
        for task in dataset.tasks(split):
            if task not in tasks or not (pairs := scored_pairs(dataset, split, labels, [task])):
                continue
            logits, given = model.logits(dataset, pairs, split=split), np.array([pair.label for pair in pairs])
            if not np.isfinite(logits).all():
                raise PrefkitError(f"The model gives NaN or infinity for {task} in {split}. Train it again.")
            if len(right := hits(logits, given)):
                if not logits[given != 0.5].any():
                    found.append(f"The model sees no difference within any {split} pair of {task}, so 0.5 is chance.")
                metrics["accuracy"].setdefault(split, {})[task] = float(right.mean())
            else:
                found.append(f"Every {split} pair of {task} in {labels!r} is a tie, so it has no accuracy.")
            metrics["pairs"].setdefault(split, {})[task] = len(right)
            metrics["ties"].setdefault(split, {})[task] = len(pairs) - len(right)
            scored += pairs
            blocks.append(logits)
        for name, figures in _details(scored, np.concatenate(blocks)) if scored else ():
            metrics.setdefault(name, {})[split] = figures
    if unscored := [task for task in dataset.tasks() if not any(task in own for own in metrics["pairs"].values())]:
        metrics["unscored_tasks"] = unscored
    if list(metrics["accuracy"]) == ["train"]:
        found.append("Only the train split has an accuracy. For a model fitted to it, that may measure memory alone.")
    return metrics | ({"warnings": found} if found else {})


def _details(pairs: Sequence[Pair], logits: Floats) -> Iterator[tuple[str, dict[str, Any]]]:
    labels, decided = np.array([pair.label for pair in pairs]), [pair for pair in pairs if pair.label != 0.5]
    yield "calibration", calibration(logits, labels)
    right = hits(logits, labels).tolist()
    for kind, names in (("reason", list(map(reason_of, decided))), ("annotator", [p.annotator for p in decided])):
        if any(names):
            yield f"accuracy_by_{kind}", breakdown(names, right)
