"""Which of a dataset's pairs are asked about, and in what order."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from annotators.settings import QuestionSettings
from annotators.sheets.problems import Problems
from annotators.sheets.table import Row, Table, keyword
from data_cards.errors import PrefkitError, unknown_name
from data_cards.names import known_tasks
from data_cards.reader import Dataset
from data_cards.records import Pair
from data_cards.seeding import derive_seed


@dataclass(frozen=True, slots=True)
class Question:
    """A stored pair, and the split that it belongs to."""

    split: str
    pair: Pair


def stored_pairs(dataset: Dataset, labels: str | None = None) -> dict[str, Question]:
    """The pairs of one label set, or of all of them, by id and in stored order."""
    found: dict[str, Question] = {}
    for name in dataset.label_sets if labels is None else [labels]:
        for split in dataset.splits:
            for pair in dataset.pairs(split, name):
                found.setdefault(pair.pair_id, Question(split, pair))
    return found


def choose_questions(dataset: Dataset, settings: QuestionSettings, *, usual_split: str | None) -> list[Question]:
    """The pairs that ``settings`` allow, in the order of asking, with no budget applied.

    ``usual_split`` holds where neither a split nor an order is given. ``None`` is every split.
    """
    pairs = stored_pairs(dataset, settings.labels)
    split = settings.split or (None if settings.order else usual_split)
    if split is not None and split not in dataset.splits:
        raise unknown_name("split", split, dataset.splits)
    tasks = known_tasks(settings.tasks, dataset.manifest.tasks) if settings.tasks else dataset.manifest.tasks
    if settings.order is None:
        ids = _shuffled(pairs, settings.seed)
    else:
        ids = read_order(settings.order, stored_pairs(dataset))
    questions = [q for q in map(pairs.get, ids) if q and split in (None, q.split) and q.pair.task in tasks]
    if not questions:
        raise PrefkitError(
            f"The label set {settings.labels!r} has no pairs in {split or 'any split'} that fit. "
            "Check --labels, --split, --tasks and --order."
        )
    return questions


def _shuffled(pairs: dict[str, Question], seed: int) -> list[str]:
    """A random order in which the tasks take turns, so that even a small budget covers them all."""
    asked: Counter[tuple[str, str]] = Counter()
    turns = {}
    for pair_id in sorted(pairs, key=lambda pair_id: derive_seed(seed, "order", pair_id)):
        place = pairs[pair_id].split, pairs[pair_id].pair.task
        asked[place] += 1
        turns[pair_id] = asked[place]
    return sorted(turns, key=turns.__getitem__)


def read_order(path: Path, known: Collection[str]) -> list[str]:
    """The ``pair_id`` column of a table, from the top."""
    problems = Problems(path)
    ids = [pair_id for pair_id, _ in by_pair_id(Table(path, ["pair_id"]), known, problems)]
    problems.check()
    return ids


def by_pair_id(rows: Iterable[Row], known: Collection[str], problems: Problems) -> Iterator[tuple[str, Row]]:
    """Each row with its ``pair_id``. One that is blank, unknown or repeated goes to ``problems`` instead."""
    seen: dict[str, int] = {}
    for row in rows:
        pair_id = keyword(row.cells["pair_id"])
        if not pair_id:
            problems.add(row.line, "There is no pair_id. Fill it in, or delete the row.")
        elif pair_id not in known:
            problems.add(
                row.line, f"The dataset has no pair_id {pair_id[:60]!r}. Was the file made for another dataset?"
            )
        elif pair_id in seen:
            problems.add(
                row.line, f"The pair_id {pair_id} is already on line {seen[pair_id]}. Keep one row for each pair."
            )
        else:
            seen[pair_id] = row.line
            yield pair_id, row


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
    pair = replace(question.pair, score_a=None, score_b=None, reason_key=None)
    return Question(question.split, replace(pair, label=label, reason=reason, annotator=annotator))


def without_reason(question: Question) -> Question:
    return Question(question.split, replace(question.pair, reason=None, reason_key=None))


def by_split(rows: Iterable[Question]) -> list[tuple[str, list[Pair]]]:
    """Rows as the batches that ``Draft.add_labels`` takes."""
    batches: dict[str, list[Pair]] = {}
    for row in rows:
        batches.setdefault(row.split, []).append(row.pair)
    return list(batches.items())
