"""Stored pairs with their splits, as they pass from one label set to the next."""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from annotators.settings import QuestionSettings
from data_cards.format.folders import DEFAULT_LABELS, QUERIES
from data_cards.format.records import Pair
from data_cards.store.reader import Dataset, missing_labels


@dataclass(frozen=True, slots=True)
class Question:
    """A stored pair, and the split that it belongs to."""

    split: str
    pair: Pair


def stored_pairs(dataset: Dataset, labels: str | None = None) -> dict[str, Question]:
    """The pairs of one label set, or of all of them and the queries, by id and in stored order.

    A query comes as a tie by nobody.
    """
    if not (dataset.label_sets or dataset.means_queries(labels or QUERIES)):
        raise missing_labels(dataset, labels or DEFAULT_LABELS)
    found: dict[str, Question] = {}
    asks_queries = labels is None or dataset.means_queries(labels)
    for name in dataset.label_sets if labels is None else [] if asks_queries else [labels]:
        for split in dataset.splits:
            for pair in dataset.pairs(split, name):
                found.setdefault(pair.pair_id, Question(split, pair))
    for split in dataset.splits if asks_queries else ():
        for query in dataset.queries(split):
            found.setdefault(query.pair_id, Question(split, Pair(**asdict(query), label=0.5, annotator="")))
    return found


def recorded(settings: QuestionSettings) -> dict[str, Any]:
    """``settings`` for the manifest. An order is known by its name and checksum, not by a private path."""
    record = settings.model_dump(mode="json", exclude_none=True, exclude={"port"})
    if settings.order is not None:
        record |= {"order": settings.order.name, "order_sha256": file_checksum(settings.order)}
    return record


def file_checksum(path: Path) -> str:
    with path.expanduser().open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def answered(question: Question, annotator: str, label: float, reason: str | None) -> Question:
    """The same segments with someone's answer, and nothing of the judgment that was stored with them."""
    pair = replace(question.pair, score_a=None, score_b=None, reason_key=None, votes=None)
    return Question(question.split, replace(pair, label=label, reason=reason, annotator=annotator))


def without_reason(question: Question) -> Question:
    return Question(question.split, replace(question.pair, reason=None, reason_key=None))


def by_split(rows: Iterable[Question]) -> list[tuple[str, list[Pair]]]:
    """Rows as the batches that ``Draft.add_labels`` takes."""
    batches: dict[str, list[Pair]] = {}
    for row in rows:
        batches.setdefault(row.split, []).append(row.pair)
    return list(batches.items())
