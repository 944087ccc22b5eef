"""An audit's measurements as tables, which the terminal and the card both show."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from data_cards.audit.report import AuditReport, Cue, ModelAgreement


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def audit_tables(report: AuditReport) -> list[Table]:
    """The tables that have rows."""
    return [table for table in _tables(report) if table.rows]


def model_tables(report: AuditReport) -> list[Table]:
    """Those about vision-language models, if they have rows."""
    agreement = Table(
        "A model's agreement with other judges",
        ("labels", "model", "with", "shared pairs", "tied in neither", "same winner in those (95% interval)"),
        [(t.labels, t.model, a.other, a.shared, a.decided, agreed(a)) for t in report.models for a in t.agreement],
    )
    sides = Table(
        "A model's bias toward a side",
        ("labels", "model", "pairs", "same answer in both orders", "choices of the clip shown first (50% is fair)"),
        [
            (
                *(t.labels, t.model, t.pairs, _share(t.same_in_both_orders, t.pairs)),
                _share(t.chose_first, t.chose_first + t.chose_second),
            )
            for t in report.models
        ],
    )
    return [table for table in (agreement, sides) if table.rows]


def agreed(found: ModelAgreement) -> str:
    return f"{found.same / found.decided:.0%} ({found.low:.0%} to {found.high:.0%})" if found.decided else "-"


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.0%} ({part} of {whole})" if whole else "-"


def _tables(report: AuditReport) -> Iterator[Table]:
    yield Table(
        "Sides, ties, duplicates and reasons",
        ("labels", "task", "split", "pairs", "a wins", "b wins", "ties", "duplicates", "reasons not for the winner"),
        [
            (
                *(row.labels, row.task, row.split, row.pairs, row.a_wins, row.b_wins, row.ties, row.duplicates),
                f"{row.reasons_not_favoring / row.reasons_checked:.1%}" if row.reasons_checked else "-",
            )
            for row in report.balance
        ],
    )
    for kind, title in (("probe", "shortcut probe alone"), ("attribute", "scene attribute, where it differs")):
        cues = {(cue.labels, cue.task, cue.name): cue for cue in report.cues if cue.kind == kind}
        names = list(dict.fromkeys(name for _, _, name in cues))
        groups = dict.fromkeys((labels, task) for labels, task, _ in cues)
        rows = [(*group, *(_cell(cues.get((*group, name))) for name in names)) for group in groups]
        yield Table(f"Accuracy of each {title} (chance is 50%)", ("labels", "task", *names), rows)
    yield Table(
        "Overlap with train",
        ("task", "split", "episodes", "sharing steps", "sharing a start"),
        [(row.task, row.split, row.episodes, row.shared_steps, row.shared_starts) for row in report.overlap],
    )
    yield Table(
        "Agreement between label sets",
        ("task", "labels", "with", "shared pairs", "kappa (a, b, tie)", "tied in neither", "same winner in those"),
        [
            (r.task, r.labels, r.other, r.shared, _kappa(r.kappa), r.decided, percent(r.agreement))
            for r in report.agreement
        ],
    )


def _kappa(kappa: float | None) -> str:
    return "-" if kappa is None else f"{kappa:.2f}"


def _cell(cue: Cue | None) -> str:
    if cue is None or cue.reading == "untested":
        return "-"
    score = percent(cue.score)
    if cue.reading == "confound" and "test_swapped" in cue.accuracy:
        return f"{score} confound ({percent(cue.accuracy['test_swapped'])} swapped)"
    return score if cue.reading == "none" else f"{score} {cue.reading}"
