"""What runs measured, and each group's test against the first: policies by their means, rewards on shared pairs.

Each source of chance adds a variance, which has its own degrees of freedom.
"""

import math
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean, variance
from typing import Literal, NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import stdtrit

from data_cards import Dataset, Pair, PrefkitError
from data_cards.format.records import Floats
from data_cards.store.reader import as_dataset
from trainer.comparison.groups import Group
from trainer.runs.folder import Run, changed_file
from trainer.runs.sources import copy_warnings, scored_pairs
from trainer.runs.verdict import FEWEST_EPISODES, hits, mean_interval, standard_error

ALL_TASKS = "(all tasks)"
Interval = tuple[float, float]
Scope = Literal["pairs", "pairs and seeds", "starts", "starts and seeds", "seeds"]
_LEAST_P = 1e-10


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


class Chance(NamedTuple):
    """What one source adds to the variance of an estimate."""

    variance: float
    freedom: float

    def over(self, count: int) -> "Chance":
        """What it adds to the mean of ``count`` independent estimates."""
        return Chance(self.variance / count**2, self.freedom)


def t_test(estimate: float, *kinds: Sequence[Chance]) -> tuple[Interval | None, float | None]:
    """The 95% interval, and the two-sided p against 0.

    The sources of one kind are pooled, as Welch and Satterthwaite do. Each kind keeps its own critical value, as in
    Banerjee's interval. Pooled with hundreds of pairs, two seeds that agree by luck would pass for certainty.
    """
    pooled = [_pooled(sources) for sources in kinds if any(source.variance for source in sources)]
    if not pooled:
        return None, 1.0 if any(kinds) and estimate == 0 else None
    variances, freedoms = np.array(pooled).T

    def half(p: float) -> float:
        return math.sqrt(variances @ stdtrit(freedoms, p / 2) ** 2)

    size = min(max(abs(estimate), half(1)), half(_LEAST_P))
    return (estimate - half(0.05), estimate + half(0.05)), brentq(lambda p: half(p) - size, _LEAST_P, 1)


def _pooled(sources: Sequence[Chance]) -> Chance:
    total = sum(source.variance for source in sources)
    return Chance(total, 1 / sum((source.variance / total) ** 2 / source.freedom for source in sources))


def of_seeds(ours: Mapping[int, float], theirs: Mapping[int, float], step: float = 0) -> list[Chance]:
    """For the difference of two means over seeds: paired if the seeds are the same, and nothing if either has one.

    Values that move in steps of ``step`` may agree by luck, so their spread counts as at least that.
    """
    if min(len(ours), len(theirs)) < 2:
        return []
    sides = [{seed: ours[seed] - theirs[seed] for seed in ours}] if ours.keys() == theirs.keys() else [ours, theirs]
    return [Chance(max(variance(side.values()), step**2) / len(side), len(side) - 1) for side in sides]


def of_pairs(differences: Floats, episodes: Sequence[tuple[str, str]]) -> Chance | None:
    """For the mean of ``differences``, one for each pair of ``episodes``. It is unknown where those are too few.

    Pairs that share an episode are not independent. The dyadic estimate allows for that, but falls short by the
    share of all two pairs that overlap, which is made up for. One pair's worth is added, so that a handful of
    disagreements proves nothing.
    """
    count, links = len(episodes), Counter(frozenset(pair) for pair in episodes)
    uses = np.array([*Counter(name for pair in episodes for name in set(pair)).values()], float)
    overlap = (uses @ uses - sum(n**2 for link, n in links.items() if len(link) == 2)) / count**2
    if len(uses) < FEWEST_EPISODES or overlap >= 1:
        return None
    numbers = np.unique(episodes, return_inverse=True)[1].reshape(count, 2)
    error = standard_error(differences, numbers)
    return Chance(error**2 / (1 - overlap) + 1 / count**2, min(uses.sum() ** 2 / (uses @ uses), count) - 1)


def of_successes(ours: Sequence[tuple[float, int]], theirs: Sequence[tuple[float, int]]) -> list[Chance]:
    """For the difference of two means of success rates, each with its number of starts. The rate is pooled."""
    if min(starts for _, starts in (*ours, *theirs)) < 2:
        return []
    rate = fmean(*zip(*ours, *theirs, strict=True))
    return [Chance(rate * (1 - rate) / n, n - 1).over(len(side)) for side in (ours, theirs) for _, n in side]


def holm(values: Sequence[float]) -> list[float]:
    """The p-values, adjusted for being several."""
    order = np.argsort(values)
    adjusted = np.maximum.accumulate(np.asarray(values)[order] * np.arange(len(values), 0, -1)).clip(max=1)
    return adjusted[np.argsort(order)].tolist()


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
    if metric.measure != "return" or min(own["episodes"] for own in ours + theirs) < 2:
        return []
    found = []
    for side in sides:
        for own in side:  # A return's variance is read back from its stored 95% interval.
            (low, high), freedom = own["return_interval"][metric.task], own["episodes"] - 1
            found.append(Chance(float((high - low) / 2 / stdtrit(freedom, 0.975)) ** 2, freedom).over(len(side)))
    return found


class Answers(NamedTuple):
    """A group's answers in one split and task."""

    pairs: list[Pair]
    right: dict[int, Floats]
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
            notes.append(f"{group.name} has no test, since it shares no held-out pair with {groups[0].name}.")
        elif kept < (most := max(sum(len(side[metric].pairs) for metric in shared) for side in (own, base))):
            notes.append(
                f"{group.name} is tested on {kept} of {most} pairs: those that {groups[0].name} has too, with the "
                "same winner. So its differences need not equal those of the means."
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
        notes.append(f"{group.name} has no test, since its accuracy was measured only on its training pairs.")
        return {}
    if (dataset := _dataset(group, moved)) is None:
        notes.append(
            f"{group.name} has no test, since its dataset {group.first.config['settings']['data']} is missing or has "
            "changed. If it has moved, name it with --data."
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
