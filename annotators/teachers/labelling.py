"""Turning queries into labelled pairs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from annotators.frames import Renderer, no_frames
from annotators.segments import Segment, Segments
from annotators.teachers.judgment import Judgment, Rule
from annotators.teachers.reasons import ReasonAnnotator
from annotators.teachers.teacher import Comparison
from data_cards.base import limits
from data_cards.base.seeding import random_stream
from data_cards.format.records import Pair

Judge = Callable[[Sequence[Comparison]], Iterable[Judgment | None]]
"""A teacher's ``judge``, whose answers are known to be sound."""


def pair_by_pair(rule: Rule) -> Judge:
    return lambda comparisons: (rule(each.a, each.b, each.rng) for each in comparisons)


def label_queries(
    queries: Iterable[Segments], rule: Rule, *, annotator: str, reasons: ReasonAnnotator | None = None, seed: int = 0
) -> list[Pair]:
    """:func:`ask`, for a teacher that is a function of one pair."""
    return ask(list(queries), pair_by_pair(rule), annotator=annotator, reasons=reasons, seed=seed)


def ask(
    queries: Sequence[Segments],
    judge: Judge,
    *,
    annotator: str,
    reasons: ReasonAnnotator | None,
    seed: int,
    render: Renderer = no_frames,
) -> list[Pair]:
    """Ask ``judge`` about each query. A skipped query has no pair, and a tie has no reason.

    Each pair has its own random streams, so its label and reason depend on nothing else that is asked.
    """
    pairs = []
    for start in range(0, len(queries), limits.TEACHER_BATCH):
        block = [(unjudged(a, b, annotator), a, b) for a, b in queries[start : start + limits.TEACHER_BATCH]]
        asked = [Comparison(a, b, random_stream(seed, "label", pair.pair_id), render) for pair, a, b in block]
        for (pair, a, b), judgment in zip(block, judge(asked), strict=True):
            if judgment is None:
                continue
            judged = replace(pair, label=judgment.label, score_a=judgment.score_a, score_b=judgment.score_b)
            if judgment.reason and judgment.label != 0.5:
                pairs.append(replace(judged, reason=judgment.reason))
            else:
                pairs.append(judged if reasons is None else explain(judged, (a, b), reasons, seed))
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


def explain(pair: Pair, query: Segments, reasons: ReasonAnnotator, seed: int) -> Pair:
    """``pair`` with a reason for its own label, mistaken or not. A tie is returned as it is."""
    if pair.label == 0.5:
        return pair
    winner, loser = query if pair.label > 0.5 else query[::-1]
    reason = reasons(winner, loser, random_stream(seed, "reason", pair.pair_id))
    return pair if reason is None else replace(pair, reason=reason.sentence, reason_key=reason.key)
