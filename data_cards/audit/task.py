"""One task's measurements. Each is taken again only when a shard that it rests on has changed."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from data_cards.audit.counts import count_agreement, count_balance, count_overlap
from data_cards.audit.cues import measure_cues
from data_cards.audit.design import Design
from data_cards.audit.evidence import Evidence, choices, gather
from data_cards.audit.report import Agreement, Balance, Cue, Overlap
from data_cards.format.folders import label_config
from data_cards.store.memo import key_of
from data_cards.store.task_reader import TaskReader

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class EpisodeAudit:
    attributes: list[str]
    overlap: list[Overlap]


@dataclass(frozen=True)
class LabelSetAudit:
    balance: list[Balance]
    cues: list[Cue]


class TaskAudit:
    def __init__(self, reader: TaskReader, task: str, design: Design) -> None:
        self._reader, self._task, self._design, self._memo = reader, task, design, reader.memo
        self._info, self._sets = reader.dataset.manifest.tasks[task], reader.dataset.label_sets
        given = sorted(design.intended), design.facts.model_dump_json(), task, self._info.model_dump_json()
        self._given = key_of(given, reader.checksums("episodes", task))
        self._evidence: dict[str, Evidence] | None = None
        self.choices = functools.cache(partial(choices, reader, task))
        # One pass over the episodes serves all that has to be measured.
        self._new_episodes = not reader.memo.has(self._key("episodes", []))
        self._new_sets = [labels for labels in self._sets if not reader.memo.has(self._key("labels", [labels]))]

    def figure(self, name: str, label_sets: Sequence[str], kind: type[_Value], count: Callable[[], _Value]) -> _Value:
        """``count()``, which may read the task's episodes and its rows in ``label_sets``."""
        return self._memo.get(self._key(name, label_sets), kind, count)

    def columns(self, labels: str, names: Sequence[str]) -> list[list[Any]]:
        """With the rows of :attr:`choices`."""
        return self._reader.columns(labels, self._reader.splits(self._task), self._task, names)

    def episodes(self) -> EpisodeAudit:
        return self.figure("episodes", [], EpisodeAudit, self._audit_episodes)

    def label_sets(self) -> list[LabelSetAudit]:
        return [self.figure("labels", [name], LabelSetAudit, partial(self._audit_labels, name)) for name in self._sets]

    def agreement(self) -> Iterator[Agreement]:
        for both in itertools.combinations(self._sets, 2):
            yield from self.figure("agreement", both, list[Agreement], partial(self._compare, *both))

    def _key(self, name: str, label_sets: Sequence[str]) -> str:
        shards = [(labels, self._reader.checksums(label_config(labels), self._task)) for labels in label_sets]
        return key_of(name, self._given, shards)

    def _found(self) -> dict[str, Evidence]:
        if self._evidence is None:
            read = partial(gather, self._reader, self._task, design=self._design, label_sets=self._new_sets)
            self._evidence = {s: read(s, all_episodes=self._new_episodes) for s in self._reader.splits(self._task)}
        return self._evidence

    def _audit_episodes(self) -> EpisodeAudit:
        found = {split: part.episodes for split, part in self._found().items()}
        names = {name for episodes in found.values() for episode in episodes for name in episode.scene}
        train = found.pop("train", None)
        overlap = [] if train is None else [count_overlap(self._task, s, own, train) for s, own in found.items()]
        return EpisodeAudit(sorted(names), overlap)

    def _audit_labels(self, labels: str) -> LabelSetAudit:
        by_split = {split: part.judged[labels] for split, part in self._found().items() if part.judged[labels]}
        balance = [count_balance(labels, self._task, split, judged) for split, judged in by_split.items()]
        return LabelSetAudit(balance, list(measure_cues(labels, self._task, self._info, by_split, self._design)))

    def _compare(self, one: str, other: str) -> list[Agreement]:
        found = count_agreement(self._task, one, other, self.choices(one), self.choices(other))
        return [found] if found else []
