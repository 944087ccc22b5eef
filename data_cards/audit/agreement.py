"""How far label sets agree, and how far a model's labels can be trusted. No episode is read."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from data_cards.audit.evidence import side
from data_cards.audit.report import Agreement, ModelAgreement, ModelTrust
from data_cards.format.folders import grade_config, label_config
from data_cards.format.manifest import MODEL_ANNOTATOR
from data_cards.format.records import Pair
from data_cards.store.task_reader import TaskReader, key_of

_Table = Counter[tuple[int, int]]
"""How often one judge's side goes with the other's: 1 for a, -1 for b and 0 for a tie."""


class _Rows:
    """One label set's rows of some tasks. A column is read when it is first needed."""

    def __init__(self, reader: TaskReader, labels: str, tasks: Sequence[str]) -> None:
        self._reader, self.labels, self._tasks = reader, labels, tasks
        self.key = key_of(labels, [(task, reader.checksums(label_config(labels), task)) for task in tasks])
        self.graded = bool(reader.dataset.manifest.shards(grade_config(labels)))

    def pairs(self) -> Iterator[Pair]:
        for task in self._tasks:
            for split in self._reader.splits(task):
                yield from self._reader.pairs(self.labels, split, task)

    @functools.cached_property
    def aspects(self) -> set[str]:
        return {aspect for _, aspect in self._columns("aspect") if aspect}

    @functools.cached_property
    def sides(self) -> dict[str, int]:
        """By ``pair_id``."""
        return {pair_id: side(label) for pair_id, label in self._columns("label")}

    @functools.cached_property
    def votes(self) -> dict[str, dict[str, tuple[float, ...]]]:
        """By model and ``pair_id``, its two votes for a: with a shown first, and with b shown first."""
        models: dict[str, dict[str, tuple[float, ...]]] = defaultdict(dict)
        for pair_id, annotator, votes in self._columns("annotator", "votes"):
            if len(votes or ()) == 2 and annotator.startswith(MODEL_ANNOTATOR):
                models[annotator.removeprefix(MODEL_ANNOTATOR)][pair_id] = tuple(votes)
        return models

    def _columns(self, *names: str) -> Iterator[tuple[Any, ...]]:
        for task in self._tasks:
            splits = self._reader.splits(task)
            ids, *columns = self._reader.columns(self.labels, splits, task, ["pair_id", *names])
            if not all(ids):  # A record derives an id that was left empty.
                ids = [pair.pair_id for split in splits for pair in self._reader.pairs(self.labels, split, task)]
            yield from zip(ids, *columns, strict=True)


def set_agreement(reader: TaskReader, task: str) -> Iterator[Agreement]:
    """Of each two label sets that share pairs of ``task``."""
    sets = [_Rows(reader, labels, [task]) for labels in reader.dataset.label_sets]
    for one, other in itertools.combinations(sets, 2):
        found = reader.memo.get(key_of("compared", one.key, other.key), Agreement, partial(_compare, task, one, other))
        if found.shared:
            yield found


def model_trust(reader: TaskReader) -> Iterator[ModelTrust]:
    """Each model's bias toward a side, and its agreement with other judges, over all tasks."""
    # A copy would count its labels twice, a merged set may hold the model's own votes, and neither disputed pairs
    # nor pairs derived from grades are a fair sample.
    infos = {name: info for name, info in reader.dataset.manifest.label_sets.items() if not info.keeps_labels}
    sets = {name: _Rows(reader, name, reader.tasks) for name in infos}
    judges = [
        sets[name]
        for name, info in infos.items()
        if info.origin in ("teacher", "people", "import") and not (info.settings.get("disagree") or sets[name].graded)
    ]
    for rows in sets.values():
        for trust in reader.memo.get(key_of("votes", rows.key), list[ModelTrust], partial(_side_biases, rows)):
            found = []
            for judge in judges:
                key = key_of("trust", trust.model, rows.key, judge.key)
                found.append(reader.memo.get(key, ModelAgreement, partial(_compare_model, trust.model, rows, judge)))
            yield replace(trust, agreement=[agreement for agreement in found if agreement.shared])


def _compare(task: str, one: _Rows, other: _Rows) -> Agreement:
    table = _join(one, one.sides, other, other.sides)
    shared, (same, decided) = table.total(), _same_winner(table)
    # Both are of all shared × shared ways to match a row of one set with a row of the other.
    alike = shared * (same + table[0, 0])
    by_chance = sum(m * n for (ours, _), m in table.items() for (_, theirs), n in table.items() if ours == theirs)
    kappa = (alike - by_chance) / (shared**2 - by_chance) if by_chance < shared**2 else None
    agreement, independent = same / decided if decided else None, decided
    if one.graded or other.graded:
        ours, theirs = ({frozenset(p.spans) for p in rows.pairs() if p.label != 0.5} for rows in (one, other))
        independent = min(decided, len({episode for both in ours & theirs for episode, _, _ in both}) // 2)
    elif decided:  # The answers on one pair's aspects count as one trial.
        independent = decided // max(len(one.aspects & other.aspects), 1)
    return Agreement(one.labels, task, other.labels, shared, decided, agreement, kappa, independent)


def _compare_model(model: str, rows: _Rows, judge: _Rows) -> ModelAgreement:
    """A set that extends another holds other judges' rows too."""
    from scipy.stats import binomtest  # Slow to import, and most datasets have no model's labels.

    ours = {pair_id: rows.sides[pair_id] for pair_id in rows.votes[model]}
    by_models = {pair_id for votes in judge.votes.values() for pair_id in votes}
    table = _join(rows, ours, judge, {name: vote for name, vote in judge.sides.items() if name not in by_models})
    same, decided = _same_winner(table)
    low, high = map(float, binomtest(same, decided).proportion_ci()) if decided else (0.0, 1.0)
    return ModelAgreement(judge.labels, table.total(), decided, same, low, high)


def _side_biases(rows: _Rows) -> list[ModelTrust]:
    return [
        ModelTrust(
            rows.labels,
            model,
            pairs=len(votes),
            same_in_both_orders=sum(one == two for one, two in votes.values()),
            first_in_both_orders=sum(both == (1, 0) for both in votes.values()),
            second_in_both_orders=sum(both == (0, 1) for both in votes.values()),
            chose_first=sum((one == 1) + (two == 0) for one, two in votes.values()),
            chose_second=sum((one == 0) + (two == 1) for one, two in votes.values()),
            agreement=[],
        )
        for model, votes in rows.votes.items()
    ]


def _join(one: _Rows, ours: dict[str, int], other: _Rows, theirs: dict[str, int]) -> _Table:
    """Sides joined on ``pair_id``, and then the other rows on their segments, with a mirrored pair turned to match."""
    table = Counter((vote, theirs[name]) for name, vote in ours.items() if name in theirs)
    only_ours, only_theirs = ours.keys() - theirs.keys(), theirs.keys() - ours.keys()
    if only_ours and only_theirs:
        others = {(*p.spans, p.aspect): theirs[p.pair_id] for p in other.pairs() if p.pair_id in only_theirs}
        for pair in (pair for pair in one.pairs() if pair.pair_id in only_ours):
            if (same := (*pair.spans, pair.aspect)) in others:
                table[ours[pair.pair_id], others.pop(same)] += 1
            elif (mirrored := (*pair.spans[::-1], pair.aspect)) in others:
                table[ours[pair.pair_id], -others.pop(mirrored)] += 1
    return table


def _same_winner(table: _Table) -> tuple[int, int]:
    """The pairs with the same winner, and those that neither judge ties."""
    same = table[1, 1] + table[-1, -1]
    return same, same + table[1, -1] + table[-1, 1]
