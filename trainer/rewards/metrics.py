"""How often a reward model prefers the segment that the label prefers, and whether it is right as often as sure."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import expit, log_expit

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.records import Floats, Pair
from data_cards.store.reader import Dataset, as_dataset
from trainer.rewards.model import RewardModel, covered_tasks, load_reward
from trainer.rewards.plan import measured_tasks, require_decided
from trainer.runs.folder import open_run, training_dataset
from trainer.runs.sources import copy_warnings, is_simulated, judge_of, scored_pairs
from trainer.runs.verdict import VERDICT_KEYS, hits

MOST_GROUPS, FEWEST_PAIRS = 20, 5
_LONGEST_NAME = 100
_EDGES = np.linspace(0.5, 1, 11).round(2)


class Scorer:
    """A model's logits for a dataset's pairs. Two label sets of the same pairs are scored once."""

    def __init__(self, model: RewardModel, dataset: Dataset) -> None:
        self.model, self.dataset = model, dataset
        self._known: dict[tuple[str, object], float] = {}

    def logits(self, split: str, pairs: Sequence[Pair]) -> Floats:
        keys = [(split, (pair.spans, pair.aspect)) for pair in pairs]
        new = {key: pair for key, pair in zip(keys, pairs, strict=True) if key not in self._known}
        self._known.update(
            zip(new, self.model.logits(self.dataset, [*new.values()], split=split).tolist(), strict=True)
        )
        return np.array([self._known[key] for key in keys])


def evaluate_reward(
    run: str | os.PathLike[str], *, data: Dataset | str | os.PathLike[str] | None = None, eval_labels: str | None = None
) -> dict[str, Any]:
    """Accuracy on every split and task of ``data``; by default, on the run's own. The verdict stays the run's."""
    finished = open_run(run, "reward")
    settings = finished.config["settings"]
    dataset = as_dataset(data) if data else training_dataset(finished)
    labels = eval_labels or settings["eval_labels"]
    if not eval_labels and labels not in dataset.label_sets and DEFAULT_LABELS in dataset.label_sets:
        labels = DEFAULT_LABELS
    model = load_reward(run)
    tasks = covered_tasks([model], dataset) if data else readable_tasks(model, dataset, settings["tasks"])
    require_decided(dataset, labels, tasks)
    metrics = reward_metrics(Scorer(model, dataset), None if eval_labels else settings["labels"], labels, tasks)
    return metrics | {key: finished.metrics[key] for key in VERDICT_KEYS if key in finished.metrics}


def readable_tasks(model: RewardModel, dataset: Dataset, trained: Collection[str]) -> list[str]:
    """A run's own tasks, and the held-out ones that its model covers and whose inputs it can read."""
    tasks = []
    for task in filter(model.covers, measured_tasks(dataset, trained)):
        try:
            model.check_inputs(dataset, task)
            tasks.append(task)
        except PrefkitError:
            if task in trained:
                raise
            notice(f"{task} is not scored, since its fields are not those of the training tasks.")
    return tasks


def reward_metrics(
    scorer: Scorer,
    trained_on: str | None,
    labels: str,
    tasks: Collection[str],
    warnings: Sequence[str] = (),
) -> dict[str, Any]:
    """:func:`accuracy` against ``labels``. A model of people's or a model's labels is scored against those too."""
    metrics = accuracy(scorer, labels, tasks, warnings)
    if trained_on and trained_on != metrics["eval_labels"] and not is_simulated(scorer.dataset, trained_on):
        own = accuracy(scorer, trained_on, tasks)
        metrics["training_labels"] = {name: own[name] for name in ("eval_labels", "judge", "accuracy", "pairs", "ties")}
    return metrics


def accuracy(scorer: Scorer, labels: str, tasks: Collection[str], warnings: Sequence[str] = ()) -> dict[str, Any]:
    """``accuracy``, the ``pairs`` it is over and the ``ties`` left out of it, each by split and task.

    All are of the label set ``eval_labels``, whose answers came from ``judge``. A predicted tie counts as half right.
    ``calibration``, ``accuracy_by_reason`` and ``accuracy_by_annotator`` are by split, over all its tasks.
    ``unscored_tasks`` lists the other tasks. Where a figure is missing or means nothing, ``warnings`` says so.
    """
    dataset = scorer.dataset
    metrics: dict[str, Any] = {"eval_labels": dataset.label_set(labels), "judge": judge_of(dataset, labels)}
    metrics |= {"accuracy": {}, "pairs": {}, "ties": {}}
    found = [*warnings, *copy_warnings(dataset, labels, tasks)]
    for split in dataset.splits:
        scored, blocks = list[Pair](), []
        for task in dataset.tasks(split):
            if task not in tasks or not (pairs := scored_pairs(dataset, split, labels, [task])):
                continue
            logits, given = scorer.logits(split, pairs), np.array([pair.label for pair in pairs])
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
        found.append("Only the train split has an accuracy. A model that was trained on it may have memorised it.")
    return metrics | ({"warnings": found} if found else {})


def _details(pairs: Sequence[Pair], logits: Floats) -> Iterator[tuple[str, dict[str, Any]]]:
    """Predictions are made first, and only then grouped. The case and spacing of a free reason make no difference."""
    labels, decided = np.array([pair.label for pair in pairs]), [pair for pair in pairs if pair.label != 0.5]
    yield "calibration", calibration(logits, labels)
    reasons = [pair.reason_key or " ".join((pair.reason or "").lower().split()) for pair in decided]
    for kind, names in (("reason", reasons), ("annotator", [pair.annotator for pair in decided])):
        if any(names):
            yield f"accuracy_by_{kind}", breakdown(names, hits(logits, labels).tolist())


def log_loss(logits: Floats, labels: Floats) -> float:
    """The mean cross-entropy, in nats, of ``logits`` (N,) against the probabilities (N,) that a is preferred."""
    return float(-(labels * log_expit(logits) + (1 - labels) * log_expit(-logits)).mean())


def calibration(logits: Floats, labels: Floats) -> dict[str, Any]:
    """``log_loss``, ``brier``, and the expected calibration error ``ece`` over the reliability ``bins`` with pairs.

    Every pair counts, with its label as the probability that it is: a tie as 0.5, as in training.
    A bin sets the probability given to the side that the model favours against the label's for that side. So nothing
    depends on which side is called a.
    """
    confidence, observed = expit(np.abs(logits)), 0.5 + np.sign(logits) * (labels - 0.5)
    places = np.digitize(confidence, _EDGES[1:-1])
    bins = [
        {
            "low": float(_EDGES[place]),
            "high": float(_EDGES[place + 1]),
            "pairs": int((places == place).sum()),
            "confidence": float(confidence[places == place].mean()),
            "observed": float(observed[places == place].mean()),
        }
        for place in np.unique(places)
    ]
    return {
        "pairs": len(logits),
        "log_loss": log_loss(logits, labels),
        "brier": float(np.square(expit(logits) - labels).mean()),
        "ece": sum(each["pairs"] * abs(each["confidence"] - each["observed"]) for each in bins) / len(logits),
        "bins": bins,
    }


def breakdown(names: Sequence[str], hits: Sequence[float]) -> dict[str, Any]:
    """The largest ``groups`` by name, all ``others`` as one, and the pairs whose name is empty as ``none``."""
    found = defaultdict[str, list[float]](list)
    for name, hit in zip(names, hits, strict=True):
        found[name].append(hit)
    unnamed = found.pop("", [])
    largest = sorted(found, key=lambda name: (-len(found[name]), name))[:MOST_GROUPS]
    groups = [{"name": _cut(name), **_mean(found.pop(name))} for name in largest if len(found[name]) >= FEWEST_PAIRS]
    rest = {"others": [hit for group in found.values() for hit in group], "none": unnamed}
    return {"groups": groups} | {key: _mean(group) for key, group in rest.items() if group}


def _mean(hits: Sequence[float]) -> dict[str, float]:
    return {"accuracy": fmean(hits), "pairs": len(hits)}


def _cut(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
