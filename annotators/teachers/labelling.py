"""Turning queries into labelled pairs."""

from collections.abc import Iterable
from dataclasses import replace

from annotators.segments import Query, Segment
from annotators.teachers.judgment import Teacher
from annotators.teachers.reasons import ReasonAnnotator
from data_cards.base.seeding import random_stream
from data_cards.format.records import Pair


def label_queries(
    queries: Iterable[Query],
    teacher: Teacher,
    *,
    annotator: str,
    reasons: ReasonAnnotator | None = None,
    seed: int = 0,
) -> list[Pair]:
    """Ask ``teacher`` about each query. A skipped query has no pair, and a tie has no reason.

    Each pair has its own random streams, so its label and reason depend on nothing else that is asked.
    """
    pairs = []
    for a, b in queries:
        pair = unjudged(a, b, annotator)
        judgment = teacher(a, b, random_stream(seed, "label", pair.pair_id))
        if judgment is None:
            continue
        pair = replace(pair, label=judgment.label, score_a=judgment.score_a, score_b=judgment.score_b)
        if judgment.reason and judgment.label != 0.5:
            pairs.append(replace(pair, reason=judgment.reason))
        else:
            pairs.append(pair if reasons is None else explain(pair, (a, b), reasons, seed))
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


def explain(pair: Pair, query: Query, reasons: ReasonAnnotator, seed: int) -> Pair:
    """``pair`` with a reason for its own label, mistaken or not. A tie is returned as it is."""
    if pair.label == 0.5:
        return pair
    winner, loser = query if pair.label > 0.5 else query[::-1]
    reason = reasons(winner, loser, random_stream(seed, "reason", pair.pair_id))
    return pair if reason is None else replace(pair, reason=reason.sentence, reason_key=reason.key)
