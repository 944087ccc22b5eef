"""What an audit measured and concluded, and its tables. ``dataclasses.asdict`` turns a report into JSON values."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import Literal, NamedTuple

Reading = Literal["untested", "none", "shortcut", "intended", "confound", "leak"]


@dataclass(frozen=True)
class Balance:
    """The pairs of one label set, task and split."""

    labels: str
    task: str
    split: str
    pairs: int
    a_wins: int
    b_wins: int
    ties: int
    duplicates: int
    """Pairs whose two segments an earlier pair already compares, on either side."""
    contradictions: int
    """Duplicates that name the other winner."""
    reasons_checked: int
    """Reasons whose claim the stored data can test."""
    reasons_not_favoring: int
    """Of those, the ones in whose term the winner is level or behind."""


@dataclass(frozen=True)
class Cue:
    """How well one thing alone predicts the labels of one task."""

    labels: str
    task: str
    kind: Literal["attribute", "probe"]
    name: str
    accuracy: dict[str, float]
    """By split, ties left out. The first split is cross-validated, and the others use a fit to all of it."""
    accuracy_where_differing: float | None
    """The first accuracy, without the pairs whose two sides look the same to the probe."""
    tested: int
    """The pairs behind the first accuracy."""
    strongest: str | None
    """The column that says most on its own."""
    reading: Reading

    @property
    def score(self) -> float:
        """The accuracy that ``reading`` rests on; NaN for an untested cue."""
        told = self.accuracy_where_differing
        return told if self.kind == "attribute" and told is not None else next(iter(self.accuracy.values()), math.nan)


@dataclass(frozen=True)
class Overlap:
    """How many of one task's episodes in ``split`` have something in common with ``train``."""

    task: str
    split: str
    episodes: int
    shared_steps: int
    shared_starts: int


@dataclass(frozen=True)
class Agreement:
    """Two label sets, on the pairs of one task that both judged."""

    labels: str
    task: str
    other: str
    shared: int
    decided: int
    """Shared pairs that neither calls a tie."""
    agreement: float | None
    """The share of ``decided`` with the same winner."""
    kappa: float | None
    """Cohen's kappa over a, b and tie, with the sides as ``labels`` has them."""
    independent: int
    """How many of ``decided`` count as separate trials. Of pairs from grades, it is one for every two episodes."""


@dataclass(frozen=True)
class ModelAgreement:
    """A model and the judge of the set ``other``, over all tasks."""

    other: str
    shared: int
    decided: int
    """Shared pairs that neither calls a tie."""
    same: int
    """Of those, the ones with the same winner."""
    low: float
    high: float
    """The exact 95% interval of ``same / decided``, taking pairs as independent."""


@dataclass(frozen=True)
class ModelTrust:
    """The pairs of one label set that a vision-language model judged, each in both orders."""

    labels: str
    model: str
    pairs: int
    same_in_both_orders: int
    first_in_both_orders: int
    """Pairs in which it chose whichever clip it was shown first."""
    second_in_both_orders: int
    chose_first: int
    """Answers, of which each pair has two."""
    chose_second: int
    agreement: list[ModelAgreement]


@dataclass(frozen=True)
class Finding:
    level: Literal["problem", "warning", "note"]
    kind: str
    message: str


@dataclass(frozen=True)
class AuditReport:
    passed: bool
    """False where any finding is a problem."""
    verdict: str
    findings: list[Finding]
    balance: list[Balance]
    cues: list[Cue]
    overlap: list[Overlap]
    agreement: list[Agreement]
    models: list[ModelTrust] = field(default_factory=list)


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def audit_tables(report: AuditReport) -> list[Table]:
    """The measurements as the terminal and the card show them. A table without rows is left out."""
    header = ["labels", "task", "split", "pairs", "a wins", "b wins", "ties", "duplicates"]
    rows = [(*astuple(row)[: len(header)], reasons_against([row])) for row in report.balance]
    tables = [Table("Sides, ties, duplicates and reasons", (*header, "reasons not for the winner"), rows)]
    for kind, title in (("probe", "shortcut probe alone"), ("attribute", "scene attribute, where it differs")):
        cues = {(cue.labels, cue.task, cue.name): cue for cue in report.cues if cue.kind == kind}
        names = list(dict.fromkeys(name for _, _, name in cues))
        groups = dict.fromkeys((labels, task) for labels, task, _ in cues)
        rows = [(*group, *(_cell(cues.get((*group, name))) for name in names)) for group in groups]
        tables.append(Table(f"Accuracy of each {title} (chance is 50%)", ("labels", "task", *names), rows))
    header = ["task", "split", "episodes", "sharing steps", "sharing a start"]
    tables.append(Table("Overlap with train", header, [astuple(row) for row in report.overlap]))
    header = ["task", "labels", "with", "shared pairs", "kappa (a, b, tie)", "tied in neither", "same winner in those"]
    rows = []
    for row in report.agreement:
        kappa = "-" if row.kappa is None else f"{row.kappa:.2f}"
        rows.append((row.task, row.labels, row.other, row.shared, kappa, row.decided, percent(row.agreement)))
    tables.append(Table("Agreement between label sets", header, rows))
    return [table for table in tables if table.rows]


def model_tables(report: AuditReport) -> list[Table]:
    """As :func:`audit_tables`, for vision-language models."""
    header = ["labels", "model", "with", "shared pairs", "tied in neither", "same winner in those (95% interval)"]
    rows = [(t.labels, t.model, a.other, a.shared, a.decided, agreed(a)) for t in report.models for a in t.agreement]
    agreement = Table("A model's agreement with other judges", header, rows)
    header = ["labels", "model", "pairs", "same answer in both orders", "choices of the clip shown first (50% is fair)"]
    sides = []
    for trust in report.models:
        first = _share(trust.chose_first, trust.chose_first + trust.chose_second)
        sides.append((trust.labels, trust.model, trust.pairs, _share(trust.same_in_both_orders, trust.pairs), first))
    return [table for table in (agreement, Table("A model's bias toward a side", header, sides)) if table.rows]


def reasons_against(rows: Sequence[Balance]) -> str:
    """The share of the reasons that could be checked which do not favour the winner."""
    checked = sum(row.reasons_checked for row in rows)
    return f"{sum(row.reasons_not_favoring for row in rows) / checked:.1%}" if checked else "-"


def agreed(found: ModelAgreement) -> str:
    return f"{found.same / found.decided:.0%} ({found.low:.0%} to {found.high:.0%})" if found.decided else "-"


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.0%} ({part} of {whole})" if whole else "-"


def _cell(cue: Cue | None) -> str:
    if cue is None or cue.reading == "untested":
        return "-"
    score = percent(cue.score)
    if cue.reading == "confound" and "test_swapped" in cue.accuracy:
        return f"{score} confound ({percent(cue.accuracy['test_swapped'])} swapped)"
    return score if cue.reading == "none" else f"{score} {cue.reading}"
