"""What an audit measured and concluded. ``dataclasses.asdict`` turns a report into JSON values."""

import math
from dataclasses import dataclass, field
from typing import Literal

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
