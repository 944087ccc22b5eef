"""What runs measured, and each group's test against the first: policies by their means, rewards on shared pairs."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from data_cards.base.errors import PrefkitError
from data_cards.format.records import Pair
from data_cards.store.reader import Dataset, as_dataset
from trainer.comparison.groups import Group
from trainer.comparison.statistics import Chance, Interval, of_interval, of_pairs, of_seeds, of_successes, t_test
from trainer.runs.folder import Run, changed_file
from trainer.runs.sources import copy_warnings, scored_pairs
from trainer.runs.verdict import hits, mean_interval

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


def policy_differences(groups: Sequence[Group], values: Values) -> Iterator[Difference]:
    """Each group against the first, in every metric that both have."""
    base = groups[0]
    for group in groups[1:]:
        for metric, by_group in values.items():
            if not {group.name, base.name} <= by_group.keys():
                continue
            ours, theirs = by_group[group.name], by_group[base.name]
            estimate = fmean(ours.values()) - fmean(theirs.values())
            step = 1 / min(each.first.metrics["episodes"] for each in (group, base)) if metric[0] == "success" else 0
            seeds = of_seeds(ours, theirs, step)
            interval, p = t_test(estimate, seeds or _of_starts(metric, group, base))
            scope: Scope = "seeds" if metric.measure == "accuracy" else "starts and seeds" if seeds else "starts"
            yield Difference(*metric, group.name, estimate, interval, p, None if p is None else scope)


def _of_starts(metric: Metric, *groups: Group) -> list[Chance]:
    """As if no start were shared, since the outcome of each is not stored."""
    ours, theirs = sides = [[run.metrics for run in group.runs.values()] for group in groups]
    if metric.measure == "success":
        tasks = list(ours[0]["success"]) if metric.task == ALL_TASKS else [metric.task]
        rates = ([[(own["success"][task], own["episodes"]) for own in side] for side in sides] for task in tasks)
        return [chance.over(len(tasks)) for both in rates for chance in of_successes(*both)]
    if metric.measure == "return" and min(own["episodes"] for own in ours + theirs) > 1:
        returns = [(own["return_interval"][metric.task], own["episodes"], len(side)) for side in sides for own in side]
        return [of_interval(interval, starts).over(runs) for interval, starts, runs in returns]
    return []


@dataclass(frozen=True)
class Answers:
    """A group's answers in one split and task."""

    pairs: list[Pair]
    right: dict[int, NDArray[np.float64]]
    """By seed, (N,) 1 for each pair that was right, 0 if wrong, and a half for a predicted tie."""

    def at(self, places: list[int]) -> "Answers":
        return Answers([self.pairs[n] for n in places], {seed: right[places] for seed, right in self.right.items()})


def reward_differences(
    groups: Sequence[Group], values: Values, moved: Sequence[Dataset], notes: list[str]
) -> Iterator[Difference]:
    """Each group against the first, in every split but ``train``. ``notes`` is told of each test that is missing."""
    metrics = [metric for metric in values if metric.split != "train"]
    if not (base := _answers(groups[0], metrics, values, moved, notes)):
        return
    for group in groups[1:]:
        if not (own := _answers(group, metrics, values, moved, notes)):
            continue
        shared = {metric: both for metric in own if metric in base and (both := _shared(own[metric], base[metric]))}
        kept = sum(len(ours.pairs) for ours, _ in shared.values())
        if not kept:
            notes.append(f"{group.name} has no test, since it shares no unseen pair with {groups[0].name}.")
        elif kept < (most := max(sum(len(side[metric].pairs) for metric in shared) for side in (own, base))):
            notes.append(
                f"{group.name} is tested on {kept} of {most} pairs: those that {groups[0].name} has too, with the "
                "same winner. So its differences are not those of the means."
            )
        for metric in metrics:
            tasks = [m for m in metrics if m.split == metric.split and m.task != ALL_TASKS]
            if set(parts := tasks if metric.task == ALL_TASKS else [metric]) <= shared.keys():
                yield difference(metric, group.name, [shared[part] for part in parts])


def difference(metric: Metric, group: str, tasks: Sequence[tuple[Answers, Answers]]) -> Difference:
    """That of the mean accuracy over ``tasks``, each of which has two groups' answers to the same pairs."""
    ours, theirs = (
        {seed: fmean(answers.right[seed].mean() for answers in side) for seed in side[0].right}
        for side in zip(*tasks, strict=True)
    )
    estimate, count = fmean(ours.values()) - fmean(theirs.values()), sum(len(own.pairs) for own, _ in tasks)
    pairs: list[Chance] = []
    for sides in tasks:
        own, base = (np.mean(list(side.right.values()), axis=0) for side in sides)
        if (chance := of_pairs(own - base, [(pair.episode_a, pair.episode_b) for pair in sides[0].pairs])) is None:
            return Difference(*metric, group, estimate, None, None, None, count)
        pairs.append(chance.over(len(tasks)))
    seeds = of_seeds(ours, theirs)
    interval, p = t_test(estimate, pairs, seeds)
    return Difference(*metric, group, estimate, interval, p, "pairs and seeds" if seeds else "pairs", count)


def _shared(ours: Answers, theirs: Answers) -> tuple[Answers, Answers] | None:
    """The answers to pairs that both have, with the same winner."""
    here, there = ({(pair.pair_id, pair.choice): n for n, pair in enumerate(side.pairs)} for side in (ours, theirs))
    keys = [key for key in here if key in there]
    return (ours.at([here[key] for key in keys]), theirs.at([there[key] for key in keys])) if keys else None


def _answers(
    group: Group, metrics: Sequence[Metric], values: Values, moved: Sequence[Dataset], notes: list[str]
) -> dict[Metric, Answers]:
    if not (metrics := [m for m in metrics if m.task != ALL_TASKS and group.name in values[m]]):
        notes.append(f"There is no test with {group.name}, which has an accuracy only on the pairs it was trained on.")
        return {}
    if (dataset := _dataset(group, moved)) is None:
        notes.append(
            f"There is no test with {group.name}, since its data is no longer as it was in "
            f"{group.first.config['settings']['data']}. If it has moved, name it with --data."
        )
        return {}
    found: dict[Metric, Answers] = {}
    labels = group.first.config["settings"]["eval_labels"]
    if "judge" not in group.first.metrics and copy_warnings(dataset, labels, [metric.task for metric in metrics]):
        notes.append(
            f"The stored validation accuracy of {group.name} counts copies of training episodes, and its tests do not. "
            f"For the right figure, run: pref-train eval {shlex.quote(str(group.first))}"
        )
    for metric in metrics:
        pairs = scored_pairs(dataset, str(metric.split), labels, [metric.task])
        if decided := [pair for pair in pairs if pair.label != 0.5]:
            found[metric] = Answers(decided, {})
    from trainer.rewards.model import load_reward  # Comparing policies needs no torch.

    for seed, run in group.runs.items():
        model = load_reward(run)
        for metric, answers in found.items():
            logits = model.logits(dataset, answers.pairs, split=str(metric.split))
            answers.right[seed] = hits(logits, np.array([pair.label for pair in answers.pairs]))
    return found


def _dataset(group: Group, moved: Sequence[Dataset]) -> Dataset | None:
    """One that holds the files that the group's runs read."""
    for source in (*moved, *(run.config["settings"]["data"] for run in group.runs.values())):
        with suppress(PrefkitError):
            if changed_file(group.first, dataset := as_dataset(source)) is None:
                return dataset
    return None
