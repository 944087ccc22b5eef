"""A linear Bradley–Terry probe, scored only on episodes that it was not fitted to."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from data_cards.format.records import Floats, Ints

FOLDS = 3
_MIN_FIT = 6
_MAX_COLUMNS = 128
_RIDGE = 1.0
_NEWTON_STEPS = 8
_REACH = 10
"""A margin counts up to this many times its column's median, so that one extreme value cannot set the scale."""


@dataclass(frozen=True)
class Probe:
    weights: Floats
    strongest: int | None
    """The column whose sign alone most often names the winner."""
    reach: Floats
    """Where each column is clipped."""

    def hits(self, margins: Floats) -> Floats:
        """(pairs,) 1 where it names the winner, 0 where the loser, and 0.5 where it sees no difference."""
        return (np.sign(margins.clip(-self.reach, self.reach) @ self.weights) + 1) / 2


def fit_probe(margins: Floats) -> Probe:
    """Fit to ``margins`` (pairs, columns), each row being the winner's features minus the loser's."""
    weights = np.zeros(margins.shape[1])
    reach = _REACH * np.array([np.median(size[size > 0]) if size.any() else 1 for size in np.abs(margins).T])
    margins = margins.clip(-reach, reach)
    scale = reach * np.sqrt(((margins / reach) ** 2).mean(axis=0))
    if not (varying := np.flatnonzero(scale > 0)).size:
        return Probe(weights, None, reach)
    alone = np.sign(margins).mean(axis=0)
    columns = varying[np.argsort(-np.abs(alone[varying]), kind="stable")[:_MAX_COLUMNS]]
    x, best = margins[:, columns] / scale[columns], int(columns[0])
    fitted = np.zeros(len(columns))
    for _ in range(_NEWTON_STEPS):
        wrong = 0.5 - 0.5 * np.tanh(x @ fitted / 2)
        curvature = (x.T * (wrong * (1 - wrong))) @ x + _RIDGE * np.eye(len(columns))
        fitted += np.linalg.solve(curvature, x.T @ wrong - _RIDGE * fitted)
    # With few pairs, idle columns would drown the one that gives the label away.
    if abs(alone[best]) >= min(float(np.sign(x @ fitted).mean()), 0.95):
        weights[best] = np.sign(alone[best])
    else:
        weights[columns] = fitted / scale[columns]
    return Probe(weights, best, reach)


def episode_folds(episodes: Sequence[tuple[str, str]]) -> Ints:
    """(pairs, 2) the fold of each pair's two episodes. Partners share a fold where they still can."""
    folds: dict[str, int] = {}
    sizes = [0] * FOLDS
    for both in episodes:
        fold = next((folds[name] for name in both if name in folds), sizes.index(min(sizes)))
        for name in both:
            sizes[fold] += name not in folds
            folds.setdefault(name, fold)
    return np.array([(folds[a], folds[b]) for a, b in episodes])


def cross_validate(margins: Floats, folds: Ints) -> Floats:
    """The hits on those pairs that a probe can be tested on which saw neither of their episodes."""
    hits: list[Floats] = [np.zeros(0)]
    for fold in range(FOLDS):
        test, fit = (folds == fold).all(axis=1), (folds != fold).all(axis=1)
        if test.any() and fit.sum() >= _MIN_FIT:
            hits.append(fit_probe(margins[fit]).hits(margins[test]))
    return np.concatenate(hits)
