"""Intervals and tests. Each source of chance adds a variance, which has its own degrees of freedom."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, variance
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import stdtrit

from trainer.runs.verdict import FEWEST_EPISODES, standard_error

Interval = tuple[float, float]
_LEAST_P = 1e-10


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


def of_pairs(differences: NDArray[np.float64], episodes: Sequence[tuple[str, str]]) -> Chance | None:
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


def of_interval(interval: Sequence[float], count: int) -> Chance:
    """For a mean of ``count`` values, from its 95% interval."""
    return Chance(float((interval[1] - interval[0]) / 2 / stdtrit(count - 1, 0.975)) ** 2, count - 1)


def holm(values: Sequence[float]) -> list[float]:
    """The p-values, adjusted for being several."""
    order = np.argsort(values)
    adjusted = np.maximum.accumulate(np.asarray(values)[order] * np.arange(len(values), 0, -1)).clip(max=1)
    return adjusted[np.argsort(order)].tolist()
