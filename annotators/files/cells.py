"""What sheets of choices and of grades share: numbers and blanks as programs write them, and crowd work."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from annotators.files.records import Problems, some_lines
from annotators.files.table import Row, Table, keyword
from data_cards.base.console import notice, printable
from data_cards.base.errors import PrefkitError, unknown_name

BLANK = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "{}")
"""What R, pandas, databases, spreadsheets and crowd services write in an empty cell."""
MAY_HOLD_REASONS = re.compile(r"reason|comment|note|why|expla|rationale|justif|remark|(?<!requester)feedback", re.I)
_NO_REASON = re.compile(r"none|-|#(name\?|div/0!|(ref|value|num|null|error|spill|calc)!)|err:\d{3}")
_STATUS_COLUMNS = ("assignment_status", "status")
"""Mechanical Turk's and Toloka's, and Prolific's."""
_REJECTION_COLUMNS = ("reject", "rejected", "was_cancelled")
"""Mechanical Turk's review has a message in the first, and Label Studio has true in the last."""
CROWD_COLUMNS = (*_STATUS_COLUMNS, *_REJECTION_COLUMNS)
_UNMARKED = (*BLANK, "false", "f", "no", "n", "0")
_STANDS = re.compile(r"approved|accepted|submitted|awaiting.?review|completed?|finished|done|ok")
_VOID = re.compile(r"rejected|declined|returned|timed.?out|screened.?out|expired|skipped|cancell?ed|active")
_NUMBER = re.compile(r"[+-]?(\d++[.,]?\d*+|[.,]\d++)(e[+-]?\d++)?", re.ASCII)
_COLUMNS_SHOWN = 30
_REMARKS = {
    "rejected": "Work that was rejected or never handed in was left out, on {}.",
    "skipped": "Skipped pairs get no row, on {}.",
    "unfilled": "Rows with no choice were left out, on {}.",
    "ungraded": "Rows with no grade were left out, on {}.",
    "mark": "A mark such as NA, or a spreadsheet's error such as #NAME?, was read as no reason, on {}.",
    "unused": "warning: on {}, a reason has no choice of a, b or tie beside it, and was not stored.",
    "stale": "The winner was changed, so the reason for the old one was left out, on {}.",
}
Remarks = defaultdict[str, list[int]]
"""The lines that each of those is about."""


def number(cell: str) -> float | None:
    text = keyword(cell)
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def is_mark(cell: str) -> bool:
    """Whether a cell holds a mark in place of a reason, or a spreadsheet's error."""
    return keyword(cell) in BLANK or bool(_NO_REASON.fullmatch(keyword(cell)))


def standing(table: Table, problems: Problems, remarks: Remarks, answers: Sequence[str]) -> Iterator[Row]:
    """The rows that are not rejected crowd work. ``answers`` are the columns that a worker fills in."""
    for row in table:
        row.cells["worker"] = row.cells["worker"] or row.cells["annotator"]
        try:
            void = _is_void(row.cells, answers)
        except PrefkitError as error:
            problems.add(row.line, str(error))
            continue
        if void:
            remarks["rejected"].append(row.line)
        else:
            yield row


def _is_void(cells: Mapping[str, str], answers: Sequence[str]) -> bool:
    """Whether a row is crowd work that was rejected or never handed in."""
    statuses = [status for name in _STATUS_COLUMNS if (status := keyword(cells.get(name, ""))) not in BLANK]
    marks = (keyword(cells.get(name, "")) for name in _REJECTION_COLUMNS)
    if any(map(_VOID.fullmatch, statuses)) or any(mark not in _UNMARKED for mark in marks):
        return True
    unknown = [status for status in statuses if not _STANDS.fullmatch(status)]
    if unknown and any(keyword(cells[name]) not in BLANK for name in answers):
        fix = "Write approved or rejected, or delete the column."
        raise PrefkitError(f"Cannot tell whether a row with the status {unknown[0][:40]!r} counts. {fix}")
    return False


def require_column(table: Table, column: str, heading: str | None) -> None:
    """Refuse a ``heading`` that a flag gave, and that the table lacks."""
    if heading and column not in table.found:
        raise unknown_name(f"--{column}-column", heading, table.unread)


def report(remarks: Remarks, unread: Sequence[str]) -> None:
    for kind, lines in remarks.items():
        notice(_REMARKS[kind].format(some_lines(lines)))
    if unread:
        notice(f"warning: these columns were not read: {listed(unread)}.")


def listed(headings: Sequence[str]) -> str:
    """The last ones, where crowd services put the answers."""
    shown = ", ".join(printable(heading[:60]) for heading in headings[-_COLUMNS_SHOWN:])
    return f"{shown} and {len(headings) - _COLUMNS_SHOWN} more" if len(headings) > _COLUMNS_SHOWN else shown
