"""What one cell of a sheet means."""

import re

from annotators.files.table import keyword
from data_cards.base.errors import PrefkitError

CHOICES: dict[str, float | None] = {"a": 1.0, "b": 0.0, "tie": 0.5, "skip": None}
"""The label that each choice stands for. A skipped pair has no row."""
NO_CHOICE = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "{}")
"""What R, pandas, databases, spreadsheets and crowd services write in an empty cell."""
NO_REASON = (*NO_CHOICE[1:], "none", "-")
"""As a choice, the last two might mean a tie."""
FORMULA_ERROR = re.compile(r"#(name\?|div/0!|(ref|value|num|null|error|spill|calc)!)|err:\d{3}")
_NUMBER = re.compile(r"[+-]?(\d++[.,]?\d*+|[.,]\d++)(e[+-]?\d++)?", re.ASCII)


def number(cell: str) -> float | None:
    text = keyword(cell)
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def chosen_label(cell: str, one_means: str | None) -> float | None:
    """The probability that a is preferred, or ``None`` for a skip."""
    if (choice := keyword(cell)) in CHOICES:
        return CHOICES[choice]
    if (given := number(cell)) is None or not 0 <= given <= 1:
        raise PrefkitError(f"Cannot read the choice {cell[:40]!r}. Write a, b, tie or skip.")
    return 1 - given if one_means == "b" else abs(given)
