"""What the cells of a sheet mean."""

import re
import unicodedata
from collections.abc import Mapping

from data_cards.base.errors import PrefkitError

CHOICES: dict[str, float | None] = {"a": 1.0, "b": 0.0, "tie": 0.5, "skip": None}
"""The label that each choice stands for. A skipped pair has no row."""
BLANK = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "{}")
"""What R, pandas, databases, spreadsheets and crowd services write in an empty cell."""
NO_REASON = re.compile(r"none|-|#(name\?|div/0!|(ref|value|num|null|error|spill|calc)!)|err:\d{3}")
"""Further marks in place of a reason, and a spreadsheet's errors."""
STATUS_COLUMNS = ("assignment_status", "status")
"""Mechanical Turk's and Toloka's, and Prolific's."""
REJECTION_COLUMNS = ("reject", "rejected", "was_cancelled")
"""Mechanical Turk's review has a message in the first, and Label Studio has true in the last."""
_STANDS = re.compile(r"approved|accepted|submitted|awaiting.?review|completed?|finished|done|ok")
_VOID = re.compile(r"rejected|declined|returned|timed.?out|screened.?out|expired|skipped|cancell?ed|active")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060"))
_NUMBER = re.compile(r"[+-]?(\d++[.,]?\d*+|[.,]\d++)(e[+-]?\d++)?", re.ASCII)


def keyword(cell: str) -> str:
    """A cell that holds an id or a fixed word, without what a spreadsheet may have added."""
    if not cell.isascii():  # An input method for Chinese or Japanese types full-width letters.
        cell = unicodedata.normalize("NFKC", cell).translate(_INVISIBLE)
    return cell.strip().strip("'\"\x1a").strip().casefold()


def number(cell: str) -> float | None:
    text = keyword(cell)
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def chosen_label(cell: str, one_means: str | None) -> float | None:
    """The probability that a is preferred, or ``None`` for a skip or a blank."""
    if (choice := keyword(cell)) in CHOICES or choice in BLANK:
        return CHOICES.get(choice)
    if (given := number(cell)) is None or not 0 <= given <= 1:
        raise PrefkitError(f"Cannot read the choice {cell[:40]!r}. Write a, b, tie or skip.")
    return 1 - given if one_means == "b" else abs(given)


def is_void(cells: Mapping[str, str]) -> bool:
    """Whether a row is crowd work that was rejected or never handed in."""
    statuses = [status for name in STATUS_COLUMNS if (status := keyword(cells[name])) not in BLANK]
    marks = (keyword(cells[name]) for name in REJECTION_COLUMNS)
    if any(map(_VOID.fullmatch, statuses)) or any(mark not in (*BLANK, "false", "f", "no", "n", "0") for mark in marks):
        return True
    unknown = [status for status in statuses if not _STANDS.fullmatch(status)]
    if unknown and keyword(cells["choice"]) not in BLANK:
        fix = "Write approved or rejected, or delete the column."
        raise PrefkitError(f"Cannot tell whether a row with the status {unknown[0][:40]!r} counts. {fix}")
    return False
