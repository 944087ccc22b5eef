"""Stored pairs with their splits: reading them, choosing which to ask about, and putting answers in."""

import hashlib
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, groupby
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow as pa

from annotators.segments import Segments, query_of
from annotators.settings import QuestionSettings
from annotators.tables import Table
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.seeds import derive_seed
from data_cards.base.settings import known_tasks
from data_cards.format.folders import DEFAULT_LABELS, QUERIES, label_config
from data_cards.format.records import GRADER, Pair, Query, choice_of
from data_cards.format.schema import table_to_pairs, table_to_queries
from data_cards.store.catalog import Entry, catalog
from data_cards.store.reader import Dataset, missing_labels
from data_cards.store.task_reader import Memo, TaskReader


@dataclass(frozen=True, slots=True)
class Question:
    """A stored pair, and the split that it belongs to."""

    split: str
    pair: Pair

    def changed(self, **fields: Any) -> "Question":
        return Question(self.split, replace(self.pair, **fields))

    def on(self, aspect: str | None) -> "Question":
        """The same segments, compared on ``aspect`` or overall."""
        return self if aspect == self.pair.aspect else self.changed(aspect=aspect, pair_id="")


Rows = dict[str, Question]
"""By pair id."""
LABELS = {"a": 1.0, "b": 0.0, "tie": 0.5}
"""The label that each choice stands for."""


def stored_pairs(dataset: Dataset, labels: str | None = None, *, only: Container[str] | None = None) -> Rows:
    """The pairs of one label set, or of all of them and the queries, by id and in stored order.

    A query comes as a tie by nobody. ``only`` are the ids that are wanted, if not all are.
    """
    found = Rows()
    for config, split, path in _shards(dataset, labels):
        table = dataset.read_table(path)
        if only is not None:
            table = table.filter(pa.array([pair_id in only for pair_id in _pair_ids(dataset, path, table)], pa.bool_()))
        for pair in map(_as_tie, table_to_queries(table)) if config == QUERIES else table_to_pairs(table):
            found.setdefault(pair.pair_id, Question(split, pair))
    return found


def by_split(rows: Iterable[Question]) -> list[tuple[str, list[Pair]]]:
    """Rows as the batches that ``Draft.add_labels`` takes."""
    batches: dict[str, list[Pair]] = {}
    for row in rows:
        batches.setdefault(row.split, []).append(row.pair)
    return list(batches.items())


def stored_places(dataset: Dataset, labels: str | None = None) -> dict[str, tuple[str, str]]:
    """The split and task of each of the :func:`stored_pairs`, which is far quicker to read."""
    found: dict[str, tuple[str, str]] = {}
    for _, split, path in _shards(dataset, labels):
        table = dataset.read_table(path, ["pair_id", "task"])
        for pair_id, task in zip(_pair_ids(dataset, path, table), table["task"].to_pylist(), strict=True):
            found.setdefault(pair_id, (split, task))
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
    ids: list[str] = table["pair_id"].to_pylist()
    return ids if all(ids) else [query.pair_id for query in table_to_queries(dataset.read_table(path))]


def _as_tie(query: Query) -> Pair:
    return Pair(**{name: getattr(query, name) for name in Query.__dataclass_fields__}, label=0.5, annotator="")


def refuse_aspects(dataset: Dataset, labels: str | None) -> None:
    """For a judge that can only say which segment is better overall."""
    if labels and not dataset.means_queries(labels) and (aspects := dataset.aspects(labels)):
        fix = f"Its pairs can be asked about only in pref-gen label, with --aspects {shlex.quote(','.join(aspects))}."
        raise PrefkitError(f"{labels!r} holds answers by aspect. {fix}")


def chosen(dataset: Dataset, split: str | None, tasks: Collection[str] | None) -> Callable[[str, str], bool]:
    """Whether a split and a task are among those of ``--split`` and ``--tasks``."""
    if split is not None and split not in dataset.splits:
        raise unknown_name("split", split, dataset.splits)
    wanted = set(known_tasks(tasks, dataset.manifest.tasks) if tasks else dataset.manifest.tasks)
    return lambda own_split, task: split in (None, own_split) and task in wanted


def choose_ids(dataset: Dataset, settings: QuestionSettings, *, usual_split: str | None) -> list[str]:
    """The pairs that ``settings`` allow, in the order of asking, with no budget applied.

    ``usual_split`` holds where neither a split nor an order is given. ``None`` is every split.
    """
    places, split = stored_places(dataset, settings.labels), settings.split or (None if settings.order else usual_split)
    fits = chosen(dataset, split, settings.tasks)
    places = {pair_id: place for pair_id, place in places.items() if fits(*place)}
    if settings.order is None:
        ids = _shuffled(places, settings.seed)
    else:
        table = Table(settings.order, {})
        ids = [pair_id for pair_id, _ in table.with_pair_ids(stored_places(dataset)) if pair_id in places]
        table.check()
    if not ids:
        fix = "Check --labels, --split, --tasks and --order."
        raise PrefkitError(f"The label set {settings.labels!r} has no such pairs in {split or 'any split'}. {fix}")
    return ids


def choose_episodes(dataset: Dataset, settings: QuestionSettings) -> list[Entry]:
    """The episodes that ``settings`` allow, in the order of asking, with no budget applied."""
    episodes, fits = catalog(dataset), chosen(dataset, settings.split, settings.tasks)
    if not (tasks := {name: each.task for name, each in episodes.items() if fits(each.split, each.task)}):
        raise PrefkitError(f"{dataset.root} has no such episodes. Check --split and --tasks.")
    return [episodes[name] for name in _shuffled(tasks, settings.seed)]


def _shuffled(groups: Mapping[str, object], seed: int) -> list[str]:
    """The keys in a random order in which their groups take turns, so that even a small budget covers every task."""
    turns: dict[object, Iterator[int]] = defaultdict(count)
    turn = {key: next(turns[groups[key]]) for key in sorted(groups, key=partial(derive_seed, seed, "order"))}
    return sorted(turn, key=turn.__getitem__)


def with_segments(
    dataset: Dataset, questions: Iterable[Question], arrays: Sequence[str] | None = None
) -> Iterator[tuple[str, str, list[Question], list[Segments]]]:
    """Questions with their segments, one split and task at a time, so that few episodes are in memory."""
    reader, place = TaskReader(dataset, Memo.load(dataset)), attrgetter("split", "pair.task")
    for (split, task), members in groupby(sorted(questions, key=place), place):
        group = list(members)
        ids = {name for q in group for name in (q.pair.episode_a, q.pair.episode_b)}
        episodes = {e.episode_id: e for e in reader.episodes(split, task, arrays, ids)}
        yield split, task, group, [query_of(q.pair, episodes, dataset.manifest.tasks[task]) for q in group]


def recorded(settings: QuestionSettings) -> dict[str, Any]:
    """``settings`` for the manifest. An order is known by its name and checksum, not by a private path."""
    switched_off = {"grade", "same_pairs"}.difference(settings.changed(["grade", "same_pairs"]))
    record = settings.model_dump(mode="json", exclude_none=True, exclude={"port", *switched_off})
    if settings.order is not None:
        record |= {"order": settings.order.name, "order_sha256": file_checksum(settings.order)}
    return record


def file_checksum(path: Path) -> str:
    with path.expanduser().open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def reason_digest(text: str) -> str:
    """Its key in ``reason_groups``. The manifest does not hold the text, which would outlast an undone label."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def answered(question: Question, annotator: str, label: float, reason: str | None) -> Question:
    """The same segments with someone's answer, and nothing of the judgment that was stored with them."""
    cleared, aspect = dict.fromkeys(("score_a", "score_b", "votes")), question.pair.aspect
    return question.changed(label=label, reason=aspect or reason, reason_key=aspect, annotator=annotator, **cleared)


def merged(name: str, rows: Sequence[Question]) -> Question:
    """One pair's rows as one: their mean label, and the first reason for the side that wins."""
    label = mean_label(votes := tuple(row.pair.label for row in rows))
    for_winner = (row.pair for row in rows if label != 0.5 and row.pair.choice == choice_of(label))
    reason, key = next(((pair.reason, pair.reason_key) for pair in for_winner if pair.reason), (None, None))
    row = answered(rows[0], name, label, reason).changed(reason_key=rows[0].pair.aspect or key, votes=votes)
    if not all(each.pair.from_grades for each in rows):
        return row
    score_a, score_b = (fmean(getattr(each.pair, score) for each in rows) for score in ("score_a", "score_b"))
    return row.changed(annotator=GRADER + name, score_a=score_a, score_b=score_b)


def mean_label(labels: Sequence[float]) -> float:
    return round(fmean(labels), 12)  # Rounding error must not give a tie a winner.
