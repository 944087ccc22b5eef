"""What runs measured, and what a comparison makes of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

from trainer.comparison.groups import Group
from trainer.comparison.statistics import Interval
from trainer.policies.evaluation import mean_interval
from trainer.runs.folder import Run

ALL_TASKS = "(all tasks)"
Scope = Literal["pairs", "pairs and seeds", "starts", "starts and seeds", "seeds"]


class Metric(NamedTuple):
    measure: str
    split: str | None
    task: str


Values = dict[Metric, dict[str, dict[int, float]]]
"""By metric, group and seed."""


@dataclass(frozen=True)
class _Row:
    measure: str
    split: str | None
    task: str
    group: str


@dataclass(frozen=True)
class Mean(_Row):
    """One group's result in a ``measure``, ``split`` and ``task``."""

    values: dict[int, float]
    """By seed."""
    mean: float
    interval: Interval | None
    """Student's 95% interval over seeds, which one seed does not have."""


@dataclass(frozen=True)
class Difference(_Row):
    """One group's result, minus that of the first group."""

    difference: float
    interval: Interval | None
    p: float | None
    allows_for: Scope | None
    """The chance that the test takes into account. Without seeds, it speaks of these models, and not of a method."""
    pairs: int | None = None
    """The shared pairs that a reward's difference is over."""
    p_holm: float | None = None
    """``p``, adjusted for all the tests of this comparison."""


def measured(groups: Sequence[Group]) -> Values:
    """Every stored metric. Where all groups have the same several tasks, their mean follows, but not for returns."""
    found: Values = {}
    for group in groups:
        for seed, run in group.runs.items():
            for metric, value in _metrics(run).items():
                found.setdefault(metric, {}).setdefault(group.name, {})[seed] = value
    values: Values = {}
    for part in dict.fromkeys(metric[:2] for metric in found):
        values |= (tasks := {metric: own for metric, own in found.items() if metric[:2] == part})
        first, *others = tasks.values()
        if others and all(own.keys() == first.keys() for own in others) and part[0] != "return":
            values[Metric(*part, ALL_TASKS)] = {
                name: {seed: fmean(own[name][seed] for own in tasks.values()) for seed in seeds}
                for name, seeds in first.items()
            }
    return values


def means(values: Values) -> list[Mean]:
    rows = []
    for metric, by_group in values.items():
        for group, by_seed in by_group.items():
            mean, interval = fmean(by_seed.values()), mean_interval(list(by_seed.values()))
            if interval and metric.measure != "return":
                interval = max(interval[0], 0.0), min(interval[1], 1.0)
            rows.append(Mean(*metric, group, by_seed, mean, interval))
    return rows


def _metrics(run: Run) -> dict[Metric, float]:
    """A policy that no simulator measured has its accuracy on validation pairs."""
    metrics = run.metrics
    parts = {("accuracy", split): tasks for split, tasks in metrics.get("accuracy", {}).items()}
    parts |= {(name, None): metrics[name] for name in ("success", "return") if metrics.get(name)}
    if not parts:
        diagnostics = metrics.get("diagnostics", {})
        parts["accuracy", "validation"] = {task: found["validation_accuracy"] for task, found in diagnostics.items()}
    return {Metric(*part, task): v for part, tasks in parts.items() for task, v in tasks.items() if v is not None}
