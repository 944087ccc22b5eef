"""Whether a model agrees with labels that it did not train on more often than chance. Nothing here loads torch."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from data_cards.base.seeds import random_stream
from data_cards.format.records import Floats, Pair, Query

BETTER, NOT_SHOWN, TOO_FEW = "better than chance", "not shown to beat chance", "too few labels to tell"
VERDICT_KEYS = "verdict", "held_out", "task_verdicts"
FEWEST_PAIRS, FEWEST_EPISODES = 20, 10
"""With fewer held-out pairs that have a winner, or episodes in them, chance cannot be told from skill."""
FOLDS = 10
_LEAST_TRAINED = 0.4
"""The share of a task's pairs that a fold leaves to train on."""
_Z = 1.96
_RANK_CORRELATION = 1 / 9
"""That of two hits which share an episode, where labels and scores are unrelated rankings."""
_FOLD_INFLATION = 2
"""Two pairs of different folds each train the other's model, so their chance agreement is counted twice."""
Places = NDArray[np.intp]


@dataclass(frozen=True)
class Fold:
    """Places in a list of pairs. No pair of ``held`` shares an episode with one of ``trained``."""

    trained: Places
    held: Places


def episode_folds(pairs: Sequence[Query], count: int = FOLDS) -> list[Fold]:
    """Up to ``count`` folds, each with its share of every task. They depend on no label, and on no run's seed.

    No pair is held out twice. Some never are, where they share episodes with too many others.
    """
    episodes, tasks = episode_numbers(pairs), np.array([pair.task for pair in pairs])
    trained, held = np.ones((count, len(pairs)), bool), np.zeros((count, len(pairs)), bool)
    for task in dict.fromkeys(tasks):
        own = np.flatnonzero(tasks == task)
        sides = np.unique(episodes[own], return_inverse=True)[1].reshape(-1, 2)
        sides = random_stream(0, "folds").permutation(sides.max() + 1)[sides]
        waiting = np.ones(len(own), bool)
        for fold in range(count):
            out = _held_episodes(sides, waiting, math.ceil(waiting.sum() / (count - fold)))[sides]
            trained[fold, own], held[fold, own] = ~out.any(1), waiting & out.all(1)
            waiting &= ~out.all(1)
    return [Fold(np.flatnonzero(t), np.flatnonzero(h)) for t, h in zip(trained, held, strict=True) if h.any()]


def _held_episodes(sides: Places, waiting: NDArray[np.bool_], wanted: int) -> NDArray[np.bool_]:
    """Few episodes that hold ``wanted`` of the ``waiting`` pairs, since training loses all pairs of each."""
    out, left = np.zeros(sides.max() + 1, bool), sides[waiting]
    while (inside := out[left]).all(1).sum() < wanted:
        grown, half = out.copy(), inside.sum(1) == 1
        if half.any():
            grown[np.bincount(left[half][~inside[half]]).argmax()] = True
        else:
            grown[min(left[~inside.any(1)].tolist())] = True
        if (~grown[sides].any(1)).mean() < _LEAST_TRAINED:
            break
        out = grown
    return out


def episode_numbers(pairs: Sequence[Query]) -> Places:
    """(N, 2) a number for the episode of each side."""
    return np.unique([(pair.episode_a, pair.episode_b) for pair in pairs], return_inverse=True)[1].reshape(-1, 2)


def hits(logits: Floats, labels: Floats) -> Floats:
    """For each pair that has a winner, 1 if ``logits`` pick it, 0 if they do not, and 0.5 if they pick neither."""
    return (np.sign(logits) * np.sign(labels - 0.5) + 1)[labels != 0.5] / 2


def standard_error(values: ArrayLike, episodes: ArrayLike) -> float:
    """Of the mean of ``values`` (N,), where pairs that share one of their ``episodes`` (N, 2) are not independent.

    This is the dyadic estimate of Fafchamps and Gubert (2007), and never less than that of independent pairs.
    """
    errors = np.asarray(values, float) - np.asarray(values, float).mean()
    return math.sqrt(max(_shared_products(errors, np.asarray(episodes)), errors @ errors)) / len(errors)


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval, which one value does not have."""
    from scipy.special import stdtrit  # scipy.stats takes half a second more to load.

    if len(values) < 2:
        return None
    half = float(stdtrit(len(values) - 1, 0.975) * stdev(values) / math.sqrt(len(values)))
    return fmean(values) - half, fmean(values) + half


def _shared_products(values: Floats, episodes: Places) -> float:
    """The sum of values[i] × values[j] over all i and j that share an episode."""
    low, high = np.sort(episodes).T
    apart = low != high
    by_episode = np.bincount(np.append(low, high[apart]), np.append(values, values[apart]))
    twice = np.bincount(np.unique((low * (high.max() + 1) + high)[apart], return_inverse=True)[1], values[apart])
    return float(by_episode @ by_episode - twice @ twice)


def can_tell(pairs: Sequence[Pair]) -> bool:
    """Whether enough of ``pairs`` have a winner, and span enough episodes, for a verdict."""
    decided = [pair for pair in pairs if pair.label != 0.5]
    return len(decided) >= FEWEST_PAIRS and len(np.unique(episode_numbers(decided))) >= FEWEST_EPISODES


def judge(pairs: Sequence[Pair], logits: ArrayLike, *, cross_validated: bool) -> dict[str, Any]:
    """The ``verdict`` on held-out ``logits`` (N,) for side a, and under ``held_out`` the figures behind it.

    Ties are left out, as are pairs whose logit is NaN since no fold held them. The 95% ``interval`` is Wilson's, on
    as many independent pairs as these are worth. A model is better than chance when all of it is above a half.
    """
    margins = np.asarray(logits, float)
    kept = [place for place, pair in enumerate(pairs) if pair.label != 0.5 and not np.isnan(margins[place])]
    episodes, count = episode_numbers([pairs[place] for place in kept]), len(kept)
    found: dict[str, Any] = {"pairs": count, "episodes": len(np.unique(episodes)), "cross_validated": cross_validated}
    if not can_tell([pairs[place] for place in kept]):
        return {"verdict": TOO_FEW, "held_out": found}
    right = hits(margins[kept], labels := np.array([pairs[place].label for place in kept]))
    measured = count * standard_error(right, episodes) ** 2 / right.var() if right.var() else 1
    expected = 1 + _RANK_CORRELATION * (_shared_products(np.ones(count), episodes) / count - 1)
    # With success flags, a few episodes may lose every pair. This is the variance of random scores on such labels.
    leads = np.bincount(episodes.ravel(), np.outer(np.sign(labels - 0.5), (1, -1)).ravel())
    expected = max(expected, (1 + float(leads @ leads) / count) / 3)
    worth = count / (max(measured, expected) + (_FOLD_INFLATION - 1) * cross_validated * measured)
    mean, pull = float(right.mean()), _Z**2 / worth
    reach = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
    low, high = (min(max((mean + pull / 2 + side * reach) / (1 + pull), 0), 1) for side in (-1, 1))
    found |= {"accuracy": mean, "interval": [low, high]}
    return {"verdict": BETTER if low > 0.5 else NOT_SHOWN, "held_out": found}


def judge_tasks(pairs: Sequence[Pair], logits: ArrayLike, *, cross_validated: bool) -> dict[str, Any]:
    """:func:`judge` of all ``pairs``, and where they are of several tasks, each one's under ``task_verdicts``."""
    margins, places = np.asarray(logits, float), defaultdict[str, list[int]](list)
    for place, pair in enumerate(pairs):
        places[pair.task].append(place)
    verdicts = {
        task: judge([pairs[place] for place in own], margins[own], cross_validated=cross_validated)["verdict"]
        for task, own in places.items()
    }
    found = judge(pairs, margins, cross_validated=cross_validated)
    return found | {"task_verdicts": verdicts} if len(verdicts) > 1 else found


def beats_chance(metrics: Mapping[str, Any]) -> bool:
    """Whether a reward run's metrics show it. Those of version 0.1.0 have no verdict, and so do not."""
    return bool(metrics.get("verdict") == BETTER)


def verdict_sentence(metrics: Mapping[str, Any]) -> str:
    """The verdict in a reward run's metrics, in plain words."""
    if "verdict" not in metrics:
        return f"Verdict: {NOT_SHOWN}, since this run is older than that check. Train it again to find out."
    verdict, found = metrics["verdict"], metrics["held_out"]
    counted = f"{found['pairs']} held-out pairs from {found['episodes']} episodes"
    if verdict == TOO_FEW:
        needed = f"{FEWEST_PAIRS} pairs with a winner, from {FEWEST_EPISODES} episodes"
        return f"Verdict: {verdict}. It takes {needed}, and there were {counted}. Label more before you rely on it."
    low, high = found["interval"]
    how = "In cross-validation" if found["cross_validated"] else "In the validation split"
    sentence = (
        f"Verdict: {verdict}. {how}, the model agrees with {found['accuracy']:.0%} of its labels "
        f"(95% interval {low:.0%} to {high:.0%}; {counted})."
    )
    if verdict == NOT_SHOWN:
        return f"{sentence} Its scores may be noise: add labels, or check them."
    if doubtful := [task for task, own in metrics.get("task_verdicts", {}).items() if own != BETTER]:
        return f"{sentence} That is over all tasks. It is not shown for these on their own: {', '.join(doubtful)}."
    return sentence
