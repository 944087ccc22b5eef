"""What a teacher is asked and what it answers, and how its answers become labelled pairs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from annotators.segments import Frames, Renderer, Segment, Segments, no_frames
from annotators.teachers.reasons import ReasonAnnotator
from data_cards import Pair
from data_cards.base import limits
from data_cards.base.seeds import random_stream


@dataclass(frozen=True)
class Judgment:
    label: float
    """The probability that a is preferred."""
    score_a: float | None = None
    score_b: float | None = None
    reason: str | None = None
    """Why the winner won, where the teacher can say so itself."""


def by_scores(score_a: float, score_b: float) -> Judgment:
    """The higher score wins, and equal scores tie."""
    return Judgment(0.5 if score_a == score_b else float(score_a > score_b), score_a, score_b)


Rule = Callable[[Segment, Segment, np.random.Generator], Judgment | None]
"""A built-in teacher. It judges one pair or skips it with ``None``, and takes all randomness from the generator."""
Answer = Judgment | float | None
"""The probability that a is preferred, a :class:`Judgment`, or ``None`` to skip."""


@dataclass(frozen=True)
class Comparison:
    """One question for a teacher. It does not reveal any earlier label."""

    a: Segment
    b: Segment
    rng: np.random.Generator
    """This pair's own random stream, which does not depend on which other pairs are asked about."""
    _render: Renderer = field(default=no_frames, repr=False)

    def frames(self) -> tuple[Frames, Frames]:
        """The RGB frames (T, H, W, 3) of a and of b. Nothing is decoded or drawn until this is called."""
        return self._render(self.a), self._render(self.b)


class Teacher(ABC):
    """Labels several pairs at a time. Subclass it, define ``judge``, and name it as ``module:Class``."""

    batch_size: int = 16
    """The most comparisons in one call. A failure loses at most this many answers."""

    @abstractmethod
    def judge(self, comparisons: Sequence[Comparison]) -> Iterable[Answer]:
        """One answer for each comparison, in order. They are all of one task."""

    def __call__(self, a: Segment, b: Segment, rng: np.random.Generator) -> Answer:
        """Judge one pair, without frames."""
        (answer,) = self.judge([Comparison(a, b, rng)])
        return answer


def label_queries(
    queries: Iterable[Segments], rule: Rule, *, annotator: str, reasons: ReasonAnnotator | None = None, seed: int = 0
) -> list[Pair]:
    """:func:`ask`, for a teacher that is a function of one pair."""
    return ask(list(queries), lambda batch: (rule(c.a, c.b, c.rng) for c in batch), annotator, reasons, seed, no_frames)


def ask(
    queries: Sequence[Segments],
    judge: Callable[[Sequence[Comparison]], Iterable[Judgment | None]],
    annotator: str,
    reasons: ReasonAnnotator | None,
    seed: int,
    render: Renderer,
) -> list[Pair]:
    """Ask ``judge`` about each query. A skipped query has no pair, and a tie has no reason.

    Each pair has its own random streams, so its label and reason do not depend on the other queries.
    """
    pairs = []
    for start in range(0, len(queries), limits.TEACHER_BATCH):
        block = [(unjudged(a, b, annotator), a, b) for a, b in queries[start : start + limits.TEACHER_BATCH]]
        asked = [Comparison(a, b, random_stream(seed, "label", pair.pair_id), render) for pair, a, b in block]
        for (pair, a, b), judgment in zip(block, judge(asked), strict=True):
            if judgment is None:
                continue
            judged = replace(pair, label=judgment.label, score_a=judgment.score_a, score_b=judgment.score_b)
            has_own = judgment.reason and judgment.label != 0.5
            pairs.append(replace(judged, reason=judgment.reason) if has_own else explain(judged, (a, b), reasons, seed))
    return pairs


def unjudged(a: Segment, b: Segment, annotator: str) -> Pair:
    """The pair of two segments, as a tie until it is judged."""
    return Pair(
        task=a.episode.task,
        instruction=a.task_info.instruction,
        episode_a=a.episode.episode_id,
        start_a=a.start,
        episode_b=b.episode.episode_id,
        start_b=b.start,
        length=a.length,
        length_b=b.length,
        label=0.5,
        annotator=annotator,
    )


def explain(pair: Pair, query: Segments, reasons: ReasonAnnotator | None, seed: int) -> Pair:
    """``pair`` with a reason for its own label, mistaken or not. A tie is returned as it is."""
    if reasons is None or pair.label == 0.5:
        return pair
    winner, loser = query if pair.label > 0.5 else query[::-1]
    reason = reasons(winner, loser, random_stream(seed, "reason", pair.pair_id))
    return pair if reason is None else replace(pair, reason=reason.sentence, reason_key=reason.key)
