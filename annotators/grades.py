"""Grades of whole episodes, and the pairs that follow from them. Equal grades say too little to make a pair."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from annotators.questions import Question, mean_label
from data_cards import Dataset, Grade, Pair
from data_cards.base.seeds import derive_seed
from data_cards.format.records import GRADER, Floats
from data_cards.store.catalog import Entry

GRADES, FLAGS = (1, 5), (0, 1)
"""The worst and the best grade, and the same of success flags."""
_AMPLE_PAIRS = 5000
"""Of one task and split. Up to about 70 episodes, that is every pair."""
_FEWEST_PARTNERS = 5
_Key = TypeVar("_Key")


def grade_of(episode: Entry, grade: float, reason: str | None, annotator: str) -> Grade:
    return Grade(episode.episode_id, episode.task, grade, reason, annotator, episode.split)


def mean_grades(grades: Sequence[Grade]) -> dict[str, float]:
    """By episode id. In a merge of success flags with grades from 1 to 5, a success is no grade 1, and is left out."""
    given, flaggers = defaultdict(list), {grade.annotator for grade in grades if grade.grade == 0}
    for grade in [grade for grade in grades if grade.annotator not in flaggers] or grades:
        given[grade.episode_id].append(grade.grade)
    return {name: mean_label(values) for name, values in given.items()}


def as_graded(scores: Mapping[_Key, float], grades: Mapping[_Key, float]) -> dict[_Key, float]:
    """A model's ``scores``, which the graded episodes trade so that none is below one with a lower grade."""
    graded = sorted((key for key in scores if key in grades), key=lambda key: (grades[key], scores[key]))
    return {**scores, **dict(zip(graded, sorted(scores[key] for key in graded), strict=True))}


def ranks(scores: Floats) -> list[int]:
    """1 for the highest score. Equal scores share a rank."""
    return (1 + np.searchsorted(np.sort(-scores), -scores)).tolist()


def by_place(episodes: Iterable[Entry]) -> list[list[Entry]]:
    """The episodes of each split and task, within which any two make a pair."""
    groups = defaultdict(list)
    for episode in episodes:
        groups[episode.split, episode.task].append(episode)
    return list(groups.values())


def episode_pair(dataset: Dataset, one: Entry, other: Entry) -> Question:
    """Two whole episodes, not yet judged. Their sides are as good as random, and the same whoever pairs them."""
    a, b = sorted((one, other), key=lambda episode: episode.episode_id)
    if derive_seed("sides", a.episode_id, b.episode_id) % 2:
        a, b = b, a
    pair = Pair(
        task=a.task,
        instruction=dataset.manifest.tasks[a.task].instruction,
        episode_a=a.episode_id,
        start_a=0,
        episode_b=b.episode_id,
        start_b=0,
        length=a.steps,
        length_b=b.steps,
        label=0.5,
        annotator="",
    )
    return Question(a.split, pair)


def is_whole(pair: Pair, episodes: Mapping[str, Entry]) -> bool:
    """Whether a pair compares two whole episodes."""
    return all(length == episodes[name].steps for name, _, length in pair.spans)


def by_grades(question: Question, means: Mapping[str, float], name: str) -> Question | None:
    """A pair of whole episodes, as the grades of the set ``name`` judge it. ``None`` where they do not."""
    a, b = means.get(question.pair.episode_a), means.get(question.pair.episode_b)
    if a is None or b is None or a == b:
        return None
    cleared = dict.fromkeys(("reason", "reason_key", "votes"))
    return question.changed(label=float(a > b), score_a=a, score_b=b, annotator=GRADER + name, **cleared)


def graded_pairs(dataset: Dataset, episodes: Mapping[str, Entry], grades: Sequence[Grade], name: str) -> list[Question]:
    """Pairs of episodes of one split and task whose mean grades differ.

    A pair's reason says why its winner won. What was written beside any grade but the best may be a complaint, so it
    stays with its episode alone.
    """
    means, rows = mean_grades(grades), []
    praise = {grade.episode_id: grade.reason for grade in grades if grade.reason and grade.grade == GRADES[1]}
    for group in by_place(map(episodes.__getitem__, sorted(means, key=partial(derive_seed, "partners")))):
        for one, other in sorted(set(_partners([means[episode.episode_id] for episode in group]))):
            if row := by_grades(episode_pair(dataset, group[one], group[other]), means, name):
                reason = praise.get(row.pair.episode_a if row.pair.label else row.pair.episode_b)
                rows.append(row.changed(reason=reason) if reason else row)
    return rows


def _partners(grades: Sequence[float]) -> Iterator[tuple[int, int]]:
    """Places in ``grades``. Those of one grade take the others in turn, so that all are used about equally often."""
    values, wanted = np.array(grades), max(_AMPLE_PAIRS // len(grades), _FEWEST_PARTNERS)
    for value in np.unique(values):
        own, others = np.flatnonzero(values == value), np.flatnonzero(values != value)
        ones = own.repeat(min(wanted, len(others)))
        partners = np.resize(np.roll(others, -own[0]), len(ones))
        yield from zip(np.minimum(ones, partners).tolist(), np.maximum(ones, partners).tolist(), strict=True)
