"""Stored pairs with their splits, as they pass from one label set to the next."""

import hashlib
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow as pa

from annotators.settings import QuestionSettings
from data_cards.format.folders import DEFAULT_LABELS, QUERIES, label_config
from data_cards.format.records import Pair, Query, choice_of
from data_cards.format.schema import table_to_pairs, table_to_queries
from data_cards.store.reader import Dataset, missing_labels


@dataclass(frozen=True, slots=True)
class Question:
    """A stored pair, and the split that it belongs to."""

    split: str
    pair: Pair


def stored_pairs(
    dataset: Dataset, labels: str | None = None, *, only: Container[str] | None = None
) -> dict[str, Question]:
    """The pairs of one label set, or of all of them and the queries, by id and in stored order.

    A query comes as a tie by nobody. ``only`` are the ids that are wanted, if not all are.
    """
    found: dict[str, Question] = {}
    for config, split, path in _shards(dataset, labels):
        table = dataset.read_table(path)
        if only is not None:
            table = table.filter(pa.array([pair_id in only for pair_id in _pair_ids(dataset, path, table)], pa.bool_()))
        for pair in map(_as_tie, table_to_queries(table)) if config == QUERIES else table_to_pairs(table):
            found.setdefault(pair.pair_id, Question(split, pair))
    return found


def stored_places(dataset: Dataset, labels: str | None = None) -> dict[str, tuple[str, str]]:
    """The split and task of each of the :func:`stored_pairs`, which is far quicker to read."""
    found: dict[str, tuple[str, str]] = {}
    for _, split, path in _shards(dataset, labels):
        table = dataset.read_table(path, ["pair_id", "task"])
        places = {task: (split, task) for task in table["task"].unique().to_pylist()}
        for pair_id, task in zip(_pair_ids(dataset, path, table), table["task"].to_numpy().tolist(), strict=True):
            found.setdefault(pair_id, places[task])
    return found


def _shards(dataset: Dataset, labels: str | None) -> list[tuple[str, str, str]]:
    """Each one's folder, split and path."""
    if not (dataset.label_sets or dataset.means_queries(labels or QUERIES)):
        raise missing_labels(dataset, labels or DEFAULT_LABELS)
    if labels is None:
        configs = [*map(label_config, dataset.label_sets), QUERIES]
    else:
        configs = [QUERIES if dataset.means_queries(labels) else label_config(dataset.label_set(labels))]
    return [(c, split, path) for c in configs for split in dataset.splits for path in dataset.manifest.shards(c, split)]


def _pair_ids(dataset: Dataset, path: str, table: pa.Table) -> list[str]:
    """Those of a shard, of which ``table`` was read. A record derives an id that was left empty."""
    ids: list[str] = table["pair_id"].to_numpy().tolist()
    return ids if all(ids) else [query.pair_id for query in table_to_queries(dataset.read_table(path))]


def _as_tie(query: Query) -> Pair:
    return Pair(**{name: getattr(query, name) for name in Query.__dataclass_fields__}, label=0.5, annotator="")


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


def merged(name: str, votes: Sequence[Question]) -> Question:
    """One pair's rows as one: their mean label, and the first reason for the side that wins."""
    rows = [row.pair for row in votes]
    label = mean_label([pair.label for pair in rows])
    why = next((pair for pair in rows if pair.reason and label != 0.5 and pair.choice == choice_of(label)), None)
    row = answered(votes[0], name, label, why.reason if why else None)
    return Question(
        row.split, replace(row.pair, reason_key=why.reason_key if why else None, votes=tuple(p.label for p in rows))
    )


def mean_label(labels: Sequence[float]) -> float:
    return round(fmean(labels), 12)  # Rounding error must not give a tie a winner.


def without_reason(question: Question) -> Question:
    return Question(question.split, replace(question.pair, reason=None, reason_key=None))


def by_split(rows: Iterable[Question]) -> list[tuple[str, list[Pair]]]:
    """Rows as the batches that ``Draft.add_labels`` takes."""
    batches: dict[str, list[Pair]] = {}
    for row in rows:
        batches.setdefault(row.split, []).append(row.pair)
    return list(batches.items())
