"""An audit's report: its measurements, the findings drawn from them, and the tables that show them."""

import math
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Literal, NamedTuple

Reading = Literal["untested", "none", "shortcut", "intended", "confound", "leak"]
RUN_STEPS = 8
"""Two episodes overlap if they have this many consecutive steps in common."""
_FALSE_ALARM = 0.005
"""The chance, over a whole dataset with fair sides, of reporting a side bias."""
_SIDE_MARGIN = 0.05
_PROBE_WORDS = {
    "actions": "The actions alone predict",
    "length": "Length alone predicts",
    "first_observation": "A segment's first observation alone predicts",
    "policy": "The name of the policy alone predicts",
}
_PROBLEM_WORDS = {"leak": "a leak", "overlap": "overlap between splits", "side_bias": "a side bias"}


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
    """Those that name a reward term or attribute in which the winner is not ahead."""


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
    """The column that best predicts the label on its own."""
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
    """What an audit found. ``dataclasses.asdict`` turns it into JSON values."""

    passed: bool
    """False where any finding is a problem."""
    verdict: str
    findings: list[Finding]
    balance: list[Balance]
    cues: list[Cue]
    overlap: list[Overlap]
    agreement: list[Agreement]
    models: list[ModelTrust]


def conclude(
    balance: list[Balance],
    cues: list[Cue],
    overlap: list[Overlap],
    agreement: list[Agreement],
    models: list[ModelTrust],
    fresh_layouts: bool,
) -> AuditReport:
    """Draw the findings, with the most serious first, and a verdict."""
    findings = [*_cue_findings(cues), *_overlap_findings(overlap, fresh_layouts), *_side_findings(balance)]
    findings += [*_label_findings(balance, agreement), *_model_findings(models)]
    findings.sort(key=lambda finding: ("problem", "warning", "note").index(finding.level))
    problems = dict.fromkeys(_PROBLEM_WORDS[finding.kind] for finding in findings if finding.level == "problem")
    if problems:
        verdict = f"The audit found {' and '.join(problems)}. Results on this dataset may be misleading."
    elif all(cue.reading == "untested" for cue in cues):
        verdict = "The audit found no overlap or side bias. There are too few pairs to look for leaks."
    else:
        verdict = "The audit found no leak, overlap or side bias."
        if any(cue.reading == "confound" for cue in cues):
            verdict += " The data has a misleading cue on purpose."
    if not problems and any(finding.kind == "model_side" for finding in findings):
        verdict += " A model that labelled it favours the first or the second clip."
    return AuditReport(not problems, verdict, findings, balance, cues, overlap, agreement, models)


def _cue_findings(cues: Sequence[Cue]) -> Iterator[Finding]:
    groups: dict[tuple[str, str, str], list[Cue]] = defaultdict(list)
    for cue in cues:
        groups[cue.reading, cue.kind, cue.name].append(cue)
    for (reading, kind, name), group in groups.items():
        if reading in ("none", "untested"):
            continue
        subject = _PROBE_WORDS[name] if kind == "probe" else f"When two segments differ in {name}, that predicts"
        claim = f"{subject} {_span(cue.score for cue in group)} of the labels {_where(group)}"
        swapped = [cue.accuracy["test_swapped"] for cue in group if "test_swapped" in cue.accuracy]
        if reading == "leak":
            best = max(group, key=lambda cue: cue.score)
            message = (
                f"Leak. {claim}, mainly through {best.strongest}. A model can score well without learning the task."
            )
            yield Finding("problem", "leak", f"{message} If you meant this, add --intended {shlex.quote(name)}.")
        elif reading == "confound" and swapped:
            outcome = f"and {_span(swapped)} in test_swapped. A model that relies on it will do badly there."
            yield Finding("note", "confound", f"Intended confound. {claim}, {outcome}")
        elif reading == "confound":
            outcome = "There are no test_swapped pairs, so accuracy cannot show whether a model relies on it."
            yield Finding("warning", "confound", f"Intended confound. {claim}. {outcome}")
        elif reading == "intended":
            yield Finding("note", "intended", f"{claim}, as intended.")
        else:
            yield Finding(
                "note", "shortcut", f"Shortcut. {claim}. This is common, and a good reward model should beat it."
            )
    if untested := [cue for cue in cues if cue.reading == "untested"]:
        yield Finding("note", "untested", f"There are too few pairs or episodes to look for leaks {_where(untested)}.")


def _side_findings(balance: Sequence[Balance]) -> Iterator[Finding]:
    """Exact binomial tests of each label set, each of its tasks and each split. The widest bias is reported."""
    wins: dict[tuple[str, ...], tuple[int, int]] = {}
    for row in balance:
        if row.split != "test_swapped":  # It repeats validation's pairs.
            for depth in (1, 2, 3):
                scope = (row.labels, row.task, row.split)[:depth]
                a, b = wins.get(scope, (0, 0))
                wins[scope] = (a + row.a_wins, b + row.b_wins)
    limit = _FALSE_ALARM / max(len(set(wins.values())), 1)
    biased = dict.fromkeys(
        s for s, (a, b) in wins.items() if abs(a - b) >= 2 * _SIDE_MARGIN * (a + b) and _fair_chance(a, b) < limit
    )
    for scope in biased:
        if not any(scope[:size] in biased for size in range(1, len(scope))):
            a, b = wins[scope]
            claim = f"Side {'a' if a > b else 'b'} wins {max(a, b)} of {a + b} untied pairs in the label set"
            causes = "Either the sides were not assigned at random, or the labeller favours one side."
            yield Finding("problem", "side_bias", f"Side bias. {claim} {', '.join(scope)}. {causes}")


def _fair_chance(a: int, b: int) -> float:
    """The chance that a fair coin gives a split at least as uneven as ``a`` to ``b``."""
    n, log = a + b, math.lgamma
    return 2 * sum(math.exp(log(n + 1) - log(k + 1) - log(n - k + 1) - n * math.log(2)) for k in range(min(a, b) + 1))


def _overlap_findings(overlap: Sequence[Overlap], fresh_layouts: bool) -> Iterator[Finding]:
    for row in overlap:
        of = f"of {row.episodes} {row.split} episodes of {row.task}"
        if row.shared_steps:
            message = f"Overlap. {row.shared_steps} {of} repeat {RUN_STEPS} or more steps of train, or a whole episode."
            yield Finding("problem", "overlap", f"{message} A model can score well there by memorising train.")
        elif row.shared_starts:
            message = f"Overlap. {row.shared_starts} {of} start from the same observation as one in train."
            yield Finding("problem" if fresh_layouts else "warning", "overlap", message)
        if row.split == "test_heldout":
            yield Finding("problem", "overlap", f"Overlap. {row.task} is in test_heldout, and also in train.")


def _label_findings(balance: Sequence[Balance], agreement: Sequence[Agreement]) -> Iterator[Finding]:
    for labels in dict.fromkeys(row.labels for row in balance):
        rows = [row for row in balance if row.labels == labels]
        pairs, ties = sum(row.pairs for row in rows), sum(row.ties for row in rows)
        if duplicates := sum(row.duplicates for row in rows):
            opposed = sum(row.contradictions for row in rows)
            message = f"In {labels}, {duplicates} of {pairs} pairs are duplicates, and {opposed} name the other winner."
            yield Finding("warning", "duplicates", message)
        if ties > 0.6 * pairs:
            yield Finding("warning", "ties", f"In {labels}, {ties} of {pairs} pairs are ties.")
        if against := sum(row.reasons_not_favoring for row in rows):
            checked = sum(row.reasons_checked for row in rows)
            message = f"{against} of {checked} reasons name something in which the winner is not ahead."
            yield Finding("warning" if against > checked / 4 else "note", "reasons", f"In {labels}, {message}")
    for both in agreement:
        same = round((both.agreement or 0) * both.independent)
        if same < both.independent / 2 and _fair_chance(same, both.independent - same) < _FALSE_ALARM:
            message = f"{both.labels} and {both.other} agree on only {both.agreement:.0%} of the winners in {both.task}"
            yield Finding("warning", "agreement", f"{message}. Check that neither has a and b reversed.")


def _model_findings(models: Sequence[ModelTrust]) -> Iterator[Finding]:
    for trust in models:
        subject = f"In {trust.labels}, the model {trust.model}"
        first, second = trust.first_in_both_orders, trust.second_in_both_orders
        if abs(first - second) >= _SIDE_MARGIN * trust.pairs and _fair_chance(first, second) < _FALSE_ALARM:
            side = "first" if first > second else "second"
            habit = f"chose whichever clip came {side} in {max(first, second)} of {trust.pairs} pairs"
            yield Finding("warning", "model_side", f"{subject} {habit}. Those pairs are stored as ties.")
        if not trust.agreement:
            message = f"{subject} shares no pair with a simulated teacher or with people, so its labels are unchecked."
            yield Finding("warning", "model_unchecked", message)
        for found in trust.agreement:
            if found.low <= 0.5:
                count = f"{found.same} of the {found.decided} pairs that neither calls a tie"
                message = f"{subject} agrees with {found.other} on {count}. That may be no better than chance."
                if not found.decided:
                    message = f"{subject} or {found.other} calls each of their {found.shared} shared pairs a tie."
                yield Finding("warning", "model_chance", message)


def _span(shares: Iterable[float]) -> str:
    ordered = sorted(shares)
    low, high = f"{ordered[0]:.0%}", f"{ordered[-1]:.0%}"
    return high if low == high else f"{low[:-1]}-{high}"


def _where(cues: Sequence[Cue]) -> str:
    tasks, labels = (list(dict.fromkeys(names)) for names in ([c.task for c in cues], [c.labels for c in cues]))
    shown = ", ".join(tasks) if len(tasks) <= 6 else f"{len(tasks)} tasks"
    return f"in {shown} ({'label sets' if len(labels) > 1 else 'label set'} {', '.join(labels)})"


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
    tables = [Table("Wins, ties and duplicates", (*header, "reasons that do not fit the winner"), rows)]
    for kind, title in (("probe", "one input"), ("attribute", "one attribute of the scene")):
        cues = {(cue.labels, cue.task, cue.name): cue for cue in report.cues if cue.kind == kind}
        names = list(dict.fromkeys(name for _, _, name in cues))
        groups = dict.fromkeys((labels, task) for labels, task, _ in cues)
        rows = [(*group, *(_cell(cues.get((*group, name))) for name in names)) for group in groups]
        tables.append(
            Table(f"How often {title} alone predicts the winner (chance is 50%)", ("labels", "task", *names), rows)
        )
    header = ["task", "split", "episodes", "with steps in train", "with a first observation in train"]
    tables.append(Table("Overlap with train", header, [astuple(row) for row in report.overlap]))
    header = ["task", "labels", "other labels", "shared pairs", "Cohen's kappa", "untied pairs", "same winner"]
    rows = []
    for row in report.agreement:
        kappa = "-" if row.kappa is None else f"{row.kappa:.2f}"
        rows.append((row.task, row.labels, row.other, row.shared, kappa, row.decided, percent(row.agreement)))
    tables.append(Table("Agreement between label sets", header, rows))
    return [table for table in tables if table.rows]


def model_tables(report: AuditReport) -> list[Table]:
    """As :func:`audit_tables`, for vision-language models."""
    header = ["labels", "model", "other labels", "shared pairs", "untied pairs", "same winner (95% interval)"]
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
