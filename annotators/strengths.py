"""A Bradley–Terry fit to answers alone, and the choice of the pair of episodes that would tell it most."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.special import expit

from data_cards.base.seeds import random_stream
from data_cards.format.records import Floats, Ints

PRIOR_VARIANCE = 4.0
"""Of a score, in squared log-odds. It keeps the score of an episode that never lost finite."""
_CUT, _AWAY_FROM_CUT = 0.25, 0.05
"""The share of episodes below the cut, and the weight of doubt far from it, so that in time all are sorted."""
_UNANSWERED = 0.25
"""A pair that was skipped, or is still open, counts as this much information, so that its episodes rest."""


def differences(pairs: Sequence[tuple[int, int]], count: int) -> sparse.csr_array:
    """(pairs, count) with 1 in the column of each pair's a, and -1 in that of its b."""
    columns, starts = np.array(pairs, np.int32).ravel(), np.arange(len(pairs) + 1, dtype=np.int32) * 2
    return sparse.csr_array((np.tile([1.0, -1.0], len(pairs)), columns, starts), shape=(len(pairs), count))


def fit_strengths(design: sparse.csr_array, labels: Sequence[float]) -> tuple[Floats, sparse.csr_array]:
    """The likeliest parameters, where a wins with probability sigmoid(``design`` @ them), and their precision matrix.

    That is a logistic regression. A tie or a soft label is part of a win and part of a loss.
    """
    from sklearn.linear_model import LogisticRegression  # Slow to import.

    fitted, wins = np.zeros(design.shape[1]), np.array(labels, float)
    if len(wins):
        model = LogisticRegression(C=PRIOR_VARIANCE, fit_intercept=False, tol=1e-4 / len(wins), max_iter=10_000)
        model.fit(sparse.vstack([design, design]), np.repeat([1, 0], len(wins)), np.concatenate([wins, 1 - wins]))
        fitted = model.coef_[0]
    chances = expit(design @ fitted)
    information = design.T @ (design * (chances * (1 - chances))[:, None])
    return fitted, sparse.csr_array(information + sparse.eye_array(len(fitted)) / PRIOR_VARIANCE)


def next_pair(
    partners: Sequence[Ints], asked: Sequence[tuple[int, int]], labels: Sequence[float | None], seed: int
) -> tuple[int, int] | None:
    """The episode whose place is most in doubt, and the partner against which an answer would tell most.

    Doubt about which side of the cut an episode lies on counts most, since a ranking is mostly used to drop the worst.
    Episodes are numbered from 0, and ``partners`` are those that each may meet. A pair that was ``asked`` has a label,
    or ``None`` if it has none. It is not asked again, so in the end there is no pair.
    """
    count, rng = len(partners), random_stream(seed, "next pair", len(asked))
    answers = [(pair, label) for pair, label in zip(asked, labels, strict=True) if label is not None]
    scores, precision = fit_strengths(differences([pair for pair, _ in answers], count), [x for _, x in answers])
    ends, unanswered = np.array(asked, int).reshape(-1, 2), np.array([label is None for label in labels], bool)
    information = precision.diagonal() + _UNANSWERED * np.bincount(ends[unanswered].ravel(), minlength=count)
    variances = rng.uniform(1, 1.001, count) / information  # The seed decides among equals.
    doubts = variances * (np.exp(-((scores - np.quantile(scores, _CUT)) ** 2) / variances / 2) + _AWAY_FROM_CUT)
    for one in np.argsort(-doubts).tolist():
        others = np.setdiff1d(partners[one], [one, *ends[(ends == one).any(axis=1)].ravel()])
        if others.size:
            spreads = variances[one] + variances[others]
            chances = expit((scores[one] - scores[others]) / np.sqrt(1 + np.pi * spreads / 8))
            return one, int(others[np.argmax(chances * (1 - chances) * (doubts[one] + doubts[others]))])
    return None
