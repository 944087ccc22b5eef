"""The audit's plain counts: sides, duplicates, reasons, overlap and agreement."""

import functools
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from data_cards.audit.cues import PROBES, measure_cues
from data_cards.audit.evidence import (
    Choices,
    Contents,
    Design,
    EpisodeFacts,
    Evidence,
    Judged,
    choices,
    design_of,
    gather,
    side,
)
from data_cards.audit.findings import (
    cue_findings,
    label_findings,
    model_findings,
    overlap_findings,
    side_findings,
    verdict,
)
from data_cards.audit.report import Agreement, AuditReport, Balance, Cue, ModelAgreement, ModelTrust, Overlap
from data_cards.base.errors import unknown_name
from data_cards.format.folders import label_config
from data_cards.format.manifest import MODEL_ANNOTATOR, LabelSetInfo
from data_cards.store.memo import key_of
from data_cards.store.reader import Dataset, as_dataset
from data_cards.store.task_reader import TaskReader


def count_balance(labels: str, task: str, split: str, judged: Sequence[Judged]) -> Balance:
    first_votes: dict[Contents, int] = {}
    contradictions = 0
    advantages = []
    for item in judged:
        comparison, vote = _vote(item)
        contradictions += first_votes.setdefault(comparison, vote) * vote < 0
        if (key := item.reason_key or "") in item.a.amounts and item.label != 0.5:
            advantages.append((item.a.amounts[key] - item.b.amounts[key]) * (item.label - 0.5))
    return Balance(
        labels,
        task,
        split,
        pairs=len(judged),
        a_wins=sum(item.label > 0.5 for item in judged),
        b_wins=sum(item.label < 0.5 for item in judged),
        ties=sum(item.label == 0.5 for item in judged),
        duplicates=len(judged) - len(first_votes),
        contradictions=contradictions,
        reasons_checked=len(advantages),
        reasons_not_favoring=sum(advantage <= 0 for advantage in advantages),
    )


def count_overlap(task: str, split: str, episodes: Sequence[EpisodeFacts], train: Sequence[EpisodeFacts]) -> Overlap:
    ids, starts = {episode.episode_id for episode in train}, {episode.start for episode in train}
    seen = np.isin(np.concatenate([e.runs for e in episodes]), np.concatenate([e.runs for e in train]))
    parts = np.split(seen, np.cumsum([len(episode.runs) for episode in episodes])[:-1])
    shared = sum(bool(part.any()) or e.episode_id in ids for e, part in zip(episodes, parts, strict=True))
    return Overlap(task, split, len(episodes), shared, sum(episode.start in starts for episode in episodes))


def count_agreement(task: str, labels: str, other: str, ours: Choices, theirs: Choices) -> Agreement | None:
    if not (shared := list(shared_votes(ours, theirs))):
        return None
    x, y = np.array(shared).T
    decided = x * y != 0
    chance = sum(float((x == vote).mean() * (y == vote).mean()) for vote in (-1, 0, 1))
    agreement = float((x == y)[decided].mean()) if decided.any() else None
    kappa = (float((x == y).mean()) - chance) / (1 - chance) if chance < 1 else None
    return Agreement(labels, task, other, len(shared), int(decided.sum()), agreement, kappa)


def shared_votes(ours: Choices, theirs: Choices) -> Iterator[tuple[int, int]]:
    """Two label columns joined on ``pair_id``, and then the other rows on their segments, turned to our sides."""
    by_id, known = dict(zip(theirs.pair_ids, theirs.sides, strict=True)), set(ours.pair_ids)
    yield from ((vote, by_id[name]) for name, vote in zip(ours.pair_ids, ours.sides, strict=True) if name in by_id)
    if known <= by_id.keys() or by_id.keys() <= known:
        return
    theirs = theirs.only([row for row, name in enumerate(theirs.pair_ids) if name not in known])
    ours = ours.only([row for row, name in enumerate(ours.pair_ids) if name not in by_id])
    others = dict(zip(theirs.contents(), theirs.sides, strict=True))
    for (a, b), vote in zip(ours.contents(), ours.sides, strict=True):
        if (a, b) in others:
            yield vote, others.pop((a, b))
        elif (b, a) in others:
            yield vote, -others.pop((b, a))


def _vote(item: Judged) -> tuple[Contents, int]:
    """A comparison's outcome, in a form that does not depend on which segment was shown as a."""
    a, b = item.a.content, item.b.content
    return ((a, b), side(item.label)) if a <= b else ((b, a), -side(item.label))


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


_Rows = tuple[str, str]
"""A label set, and the model whose rows in it are meant. A set that extends another holds other judges' rows too."""
_Tally = dict[str, list[tuple[tuple[float, float], int]]]
"""By model, how often each two votes go together."""


class TrustCounter:
    """Takes one task at a time, and gives figures over all of them."""

    def __init__(self, label_sets: Mapping[str, LabelSetInfo]) -> None:
        # A copy would count its labels twice, and a merged set may hold the model's own votes.
        self._sets = {name: info for name, info in label_sets.items() if not info.keeps_labels}
        judges = {name: info for name, info in self._sets.items() if info.origin in ("teacher", "people", "import")}
        # Disputed pairs are no fair sample.
        self._judges = [name for name, info in judges.items() if not info.settings.get("disagree")]
        self._votes: dict[_Rows, Counter[tuple[float, float]]] = defaultdict(Counter)
        self._shared: dict[_Rows, dict[str, Counter[tuple[float, float]]]] = defaultdict(lambda: defaultdict(Counter))

    def add(self, task: TaskAudit) -> None:
        for labels in self._sets:
            models = task.figure("votes", [labels], _Tally, partial(_own_votes, task, labels))
            for model, votes in models.items():
                self._votes[labels, model].update(dict(votes))
            for other in self._judges if models else ():
                shared = task.figure("trust", [labels, other], _Tally, partial(_shared, task, labels, other))
                for model, votes in shared.items():
                    self._shared[labels, model][other].update(dict(votes))

    def results(self) -> Iterator[ModelTrust]:
        for rows, votes in self._votes.items():
            # Each pair's votes are for a: with a shown first, and with b shown first.
            yield ModelTrust(
                *rows,
                pairs=votes.total(),
                same_in_both_orders=sum(count for (one, two), count in votes.items() if one == two),
                first_in_both_orders=votes[1, 0],
                second_in_both_orders=votes[0, 1],
                chose_first=sum(count * ((one == 1) + (two == 0)) for (one, two), count in votes.items()),
                chose_second=sum(count * ((one == 0) + (two == 1)) for (one, two), count in votes.items()),
                agreement=[_agreement(other, sides) for other, sides in self._shared[rows].items() if sides],
            )


def _by_model(task: TaskAudit, labels: str) -> dict[str, dict[int, tuple[float, float]]]:
    """The two votes of each row that a model judged, by model."""
    models: dict[str, dict[int, tuple[float, float]]] = defaultdict(dict)
    for row, (annotator, votes) in enumerate(zip(*task.columns(labels, ["annotator", "votes"]), strict=True)):
        if len(votes or ()) == 2 and annotator.startswith(MODEL_ANNOTATOR):
            models[annotator.removeprefix(MODEL_ANNOTATOR)][row] = votes[0], votes[1]
    return models


def _own_votes(task: TaskAudit, labels: str) -> _Tally:
    return {model: list(Counter(rows.values()).items()) for model, rows in _by_model(task, labels).items()}


def _shared(task: TaskAudit, labels: str, other: str) -> _Tally:
    ours, theirs = task.choices(labels), task.choices(other)
    by_models = {row for rows in _by_model(task, other).values() for row in rows}
    theirs = theirs.only([row for row in range(len(theirs.sides)) if row not in by_models])
    return {
        model: list(Counter(shared_votes(ours.only(list(rows)), theirs)).items())
        for model, rows in _by_model(task, labels).items()
    }


def _agreement(other: str, sides: Counter[tuple[float, float]]) -> ModelAgreement:
    from scipy.stats import binomtest  # Slow to import, and most datasets have no model's labels.

    same = sides[1, 1] + sides[-1, -1]
    decided = same + sides[1, -1] + sides[-1, 1]
    low, high = map(float, binomtest(same, decided).proportion_ci()) if decided else (0.0, 1.0)
    return ModelAgreement(other, sides.total(), decided, same, low, high)


_LEVELS = ("problem", "warning", "note")


def audit_dataset(source: Dataset | str | os.PathLike[str], *, intended: Collection[str] = ()) -> AuditReport:
    """Look for leaks, overlap between splits and side bias, in each task and label set.

    ``intended`` names attributes and probes that are meant to predict the label, and so are no leak.
    """
    return audit_changes(TaskReader(as_dataset(source)), [intended] if isinstance(intended, str) else intended)


def audit_changes(reader: TaskReader, intended: Collection[str] = ()) -> AuditReport:
    """The same report, for which only what the reader's memo lacks is measured."""
    dataset = reader.dataset
    design = design_of(dataset.manifest, intended)
    balance: list[Balance] = []
    cues: list[Cue] = []
    overlap: list[Overlap] = []
    agreement: list[Agreement] = []
    trust = TrustCounter(dataset.manifest.label_sets)
    names = set(PROBES)
    for task in (TaskAudit(reader, name, design) for name in reader.tasks):
        episodes = task.episodes()
        names.update(episodes.attributes)
        overlap += episodes.overlap
        for labels in task.label_sets():
            balance += labels.balance
            cues += labels.cues
        trust.add(task)
        agreement += task.agreement()
    for name in set(intended) - names:
        raise unknown_name("attribute or probe", name, names)
    balance.sort(key=lambda row: dataset.label_sets.index(row.labels))
    cues.sort(key=lambda cue: dataset.label_sets.index(cue.labels))
    models = list(trust.results())
    findings = [
        *cue_findings(cues),
        *overlap_findings(overlap, design),
        *side_findings(balance),
        *label_findings(balance, agreement),
        *model_findings(models),
    ]
    findings.sort(key=lambda finding: _LEVELS.index(finding.level))
    passed = all(finding.level != "problem" for finding in findings)
    return AuditReport(passed, verdict(findings, cues), findings, balance, cues, overlap, agreement, models)
