"""``pref-gen ranking``: a Bradley–Terry fit to answers alone, and the pair of episodes that would tell it most."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import Literal

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import expit, stdtrit

from annotators.grades import mean_grades, ranks
from annotators.label_sets import Source
from annotators.settings import aspect_name
from data_cards import Grade, Pair, PrefkitError
from data_cards.base.console import notice
from data_cards.base.errors import unknown_name
from data_cards.base.seeds import random_stream
from data_cards.base.sheets import check_replaceable, write_sheet
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.records import Floats, Ints
from data_cards.store.catalog import Entry, catalog
from data_cards.store.reader import as_dataset, require_overall

Per = Literal["episode", "policy"]
_PRIOR_VARIANCE = 4.0
"""Of a score, in squared log-odds. It keeps the score of an episode that never lost finite."""
_CUT, _AWAY_FROM_CUT = 0.25, 0.05
"""The share of episodes below the cut, and the weight of doubt far from it, so that in time all are sorted."""
_UNANSWERED = 0.25
"""A pair that was skipped, or is still open, counts as this much information, so that its episodes rest."""
_REACH = 2.3
"""Standard errors in a 95% interval. With few answers the posterior is skewed, and the usual 1.96 cover only 91%."""
_INVERTED = 4000
"""The most parameters whose covariance is computed whole. With more, each one's variance is taken by itself."""


@dataclass(frozen=True)
class Standing:
    """An episode's or a policy's place among those of its task."""

    task: str
    rank: int
    """1 is the best. Equal scores share a rank."""
    source_index: int | None
    """An imported episode's own number."""
    episode_id: str | None
    policy: str
    score: float
    """In log-odds, from the task's mean: a lead of 1 wins 73% of comparisons."""
    low: float
    high: float
    """The ends of the score's 95% interval."""
    answers: int
    """The comparisons and grades that it had."""
    grade: float | None
    """Its mean grade."""
    group: int
    """No chain of answers links two groups, so they are taken to be equally good on average."""
    source: int | None
    """1 for an episode of the first import, 2 for one of the next, and so on."""


def rank_by_answers(
    source: Source,
    labels: str | None = None,
    *,
    per: Per = "episode",
    aspect: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> list[Standing]:
    """Rank the episodes or the behaviour policies of each task, best first, and write them to the CSV file ``out``.

    A comparison of two segments counts for their episodes. What has no answer is left out. ``labels`` is needed where
    the dataset has several label sets, and ``aspect`` where the set compares by aspect.
    """
    dataset, header = as_dataset(source), [field.name for field in fields(Standing)]
    if per not in ("episode", "policy"):
        raise unknown_name("--per", per, ("episode", "policy"))
    if labels is None and len(dataset.label_sets) > 1:
        raise PrefkitError(f"Name one of {', '.join(dataset.label_sets)}, as in --labels {dataset.label_sets[-1]}.")
    labels = dataset.label_set(labels or next(iter(dataset.label_sets), DEFAULT_LABELS))
    if aspect is None:
        require_overall(dataset, labels, "Choose one with --aspect.")
    elif (aspect := aspect_name(aspect)) not in (aspects := dataset.aspects(labels)):
        raise PrefkitError(f"{labels!r} has no aspect {aspect!r}. Its aspects: {', '.join(aspects) or 'none'}.")
    if out is not None:
        check_replaceable(Path(out).expanduser(), header, "a ranking from pref-gen ranking")
    episodes, pairs, grades = catalog(dataset), defaultdict(list), defaultdict(list)
    for split in dataset.splits:
        for pair in dataset.pairs(split, labels):
            if aspect in (None, pair.aspect):
                pairs[pair.task].append(pair)
    for grade in dataset.grades(labels):
        grades[grade.task].append(grade)
    tasks = [task for task in dataset.manifest.tasks if task in pairs or task in grades]
    rows = [row for task in tasks for row in standings(episodes, pairs[task], grades[task], per)]
    if per == "policy" and len(rows) == len(tasks):
        raise PrefkitError(f"In {labels!r}, each task's episodes are all of one policy. Leave out --per policy.")
    if per == "episode" and len(rows) < len(episodes):
        notice(f"{len(episodes) - len(rows)} of the {len(episodes)} episodes have no answer, and are left out.")
    if apart := sorted({row.task for row in rows if row.group > 1}):
        groups = f"The episodes of {', '.join(apart[:5])} fall into groups that were never compared, such as splits."
        notice(f"{groups} The groups are assumed to be equally good on average.")
    if out is not None:
        write_sheet(Path(out).expanduser(), header, map(astuple, rows))
    return rows


def standings(
    episodes: Mapping[str, Entry], pairs: Sequence[Pair], grades: Sequence[Grade], per: Per = "episode"
) -> list[Standing]:
    """Those of one task. A policy's score is the mean of its episodes', which share a parameter for that policy."""
    pairs = [pair for pair in pairs if not pair.from_grades]
    answers = Counter(name for pair in pairs for name in (pair.episode_a, pair.episode_b))
    answers.update(grade.episode_id for grade in grades)
    judged = [episodes[name] for name in answers]
    owners = [episode.policy if per == "policy" else episode.episode_id for episode in judged]
    _, firsts, owner = np.unique(owners, return_index=True, return_inverse=True)
    design, labels = _outcomes(list(answers), pairs, grades)
    members = sparse.csr_array((np.ones(len(judged)), (owner, range(len(judged)))), (len(firsts), design.shape[1]))
    totals = sparse.eye_array(design.shape[1], format="csr")  # From the parameters to the scores.
    if per == "policy":
        totals = sparse.hstack([totals, members.T], format="csr")
    fitted, precision = _fit(design @ totals, labels)
    sizes, own = np.bincount(owner), (totals @ fitted)[: len(judged)]
    scores, variances = np.bincount(owner, own) / sizes, _variances(members @ totals / sizes[:, None], precision)
    reach = _REACH * np.sqrt(variances)
    if per == "policy":  # Other episodes of the same policy would give another mean.
        spreads = (np.bincount(owner, (own - scores[owner]) ** 2) + _PRIOR_VARIANCE) / sizes
        reach = np.hypot(reach, stdtrit(sizes, 0.975) * np.sqrt(spreads / sizes))
    links = sparse.vstack([design, members])
    graph = sparse.block_array([[None, links.T], [links, None]])
    parts, numbers = connected_components(abs(graph))[1][firsts], dict[int, int]()
    scores, means = (scores - scores.mean()).round(3), mean_grades(grades)
    counts = np.bincount(owner, list(answers.values()))
    given = np.array([means.get(name, math.nan) for name in answers])
    graded, summed = np.bincount(owner, ~np.isnan(given)), np.bincount(owner, np.nan_to_num(given))
    places, rows = ranks(scores), []
    for n in sorted(range(len(firsts)), key=lambda n: (places[n], judged[firsts[n]].number or 0)):
        episode, score = judged[firsts[n]], float(scores[n]) + 0.0
        row = Standing(
            task=episode.task,
            rank=places[n],
            source_index=episode.number,
            episode_id=episode.episode_id,
            policy=episode.policy,
            score=score,
            low=round(score - float(reach[n]), 3),
            high=round(score + float(reach[n]), 3),
            answers=int(counts[n]),
            grade=float(summed[n] / graded[n]) if graded[n] else None,
            group=numbers.setdefault(parts[n], len(numbers) + 1),
            source=None if episode.number is None else episode.source,
        )
        rows.append(row if per == "episode" else replace(row, source_index=None, episode_id=None, source=None))
    return rows


def _outcomes(
    names: Sequence[str], pairs: Sequence[Pair], grades: Sequence[Grade]
) -> tuple[sparse.csr_array, list[float]]:
    """Who met whom, with the episodes ``names`` in the first columns, and the labels.

    A grade is a win against each step of its grader's scale that it passes, and a loss against the others. So it counts
    once, however many pairs follow from it, and each grader's strictness is fitted too.
    """
    columns: dict[str | tuple[str, int], int] = {name: place for place, name in enumerate(names)}
    met, labels = [(columns[p.episode_a], columns[p.episode_b]) for p in pairs], [pair.label for pair in pairs]
    by_grader = defaultdict(list)
    for grade in grades:
        by_grader[grade.annotator].append(grade)
    for grader, own in by_grader.items():
        lowest = math.floor(min(grade.grade for grade in own))
        for step in range(lowest, max(math.ceil(max(grade.grade for grade in own)), lowest + 1)):
            column = columns.setdefault((grader, step), len(columns))
            met += [(columns[grade.episode_id], column) for grade in own]
            labels += [min(max(grade.grade - step, 0), 1) for grade in own]
    return _differences(met, len(columns)), labels


def _variances(weights: sparse.csr_array, precision: sparse.csr_array) -> Floats:
    """Of each weighted sum of the parameters, less the mean of those sums."""
    if precision.shape[0] > _INVERTED:
        return np.asarray(weights.power(2) @ (1 / precision.diagonal()))
    centred = weights.toarray() - weights.mean(axis=0)
    return np.asarray((centred * np.linalg.solve(precision.toarray(), centred.T).T).sum(axis=1))


def _differences(pairs: Sequence[tuple[int, int]], count: int) -> sparse.csr_array:
    """(pairs, count) with 1 in the column of each pair's a, and -1 in that of its b."""
    columns, starts = np.array(pairs, np.int32).ravel(), np.arange(len(pairs) + 1, dtype=np.int32) * 2
    return sparse.csr_array((np.tile([1.0, -1.0], len(pairs)), columns, starts), shape=(len(pairs), count))


def _fit(design: sparse.csr_array, labels: Sequence[float]) -> tuple[Floats, sparse.csr_array]:
    """The likeliest parameters, where a wins with probability sigmoid(``design`` @ them), and their precision matrix.

    That is a logistic regression. A tie or a soft label is part of a win and part of a loss.
    """
    fitted, wins = np.zeros(design.shape[1]), np.array(labels, float)
    if len(wins):
        from sklearn.linear_model import LogisticRegression  # Slow to import.

        model = LogisticRegression(C=_PRIOR_VARIANCE, fit_intercept=False, tol=1e-4 / len(wins), max_iter=10_000)
        model.fit(sparse.vstack([design, design]), np.repeat([1, 0], len(wins)), np.concatenate([wins, 1 - wins]))
        fitted = model.coef_[0]
    chances = expit(design @ fitted)
    information = design.T @ (design * (chances * (1 - chances))[:, None])
    return fitted, sparse.csr_array(information + sparse.eye_array(len(fitted)) / _PRIOR_VARIANCE)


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
    scores, precision = _fit(_differences([pair for pair, _ in answers], count), [x for _, x in answers])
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
