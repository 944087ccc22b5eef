"""Reading back a sheet that ``pref-gen export`` wrote, where ``choice`` and ``label`` say one thing twice."""

import math
from collections.abc import Sequence

from annotators.files.cells import BLANK, CHOICES, keyword, number
from annotators.files.table import Row
from annotators.questions import stored_pairs
from data_cards.base.errors import PrefkitError
from data_cards.format.records import Pair, choice_of
from data_cards.store.reader import Dataset

_ROUNDING = 1e-6
"""A spreadsheet saves fewer digits than it read."""


def exported_set(dataset: Dataset, rows: Sequence[tuple[str, Row]]) -> tuple[str | None, dict[Row, Pair]]:
    """The label set that the sheet is most like, and the pair that each row was there, if it still is."""
    found: dict[str | None, dict[Row, Pair]] = {None: {}}
    for name in dataset.label_sets:
        stored = stored_pairs(dataset, name)
        pairs = ((row, stored[pair_id].pair) for pair_id, row in rows if pair_id in stored)
        found[name] = {
            row: pair
            for row, pair in pairs
            if row.cells["annotator"] == as_read(pair.annotator)
            and _same(row.cells["exported_label"] or row.cells["label"], pair.label)
        }
    return max(found.items(), key=lambda item: sum(1 + has_its_reason(*both) for both in item[1].items()))


def as_read(text: str | None) -> str:
    """Stored text as it comes back from a sheet."""
    return (text or "").replace("\r\n", "\n").replace("\r", "\n").strip()


def has_its_reason(row: Row, exported: Pair) -> bool:
    return as_read(row.cells["reason"]) == as_read(exported.reason)


def settled_label(row: Row, chosen: float | None, exported: Pair | None) -> float | None:
    """The label that a row's choice and its ``label`` cell mean together. The one that was edited counts."""
    cell, before = row.cells["label"], number(row.cells["exported_label"])
    if keyword(cell) in BLANK or (before is None and (chosen is None or number(cell) is None)):
        return chosen
    if exported is not None and before is not None:
        before = exported.label  # With all its digits.
    same_choice = before is not None and chosen == CHOICES[choice_of(before)]
    if before is not None and _same(cell, before):
        return before if same_choice else chosen
    if (label := number(cell)) is None or not 0 <= label <= 1:
        raise PrefkitError(f"Cannot read the label {cell[:40]!r}. Write the probability that a is preferred.")
    if not same_choice and (chosen is None or choice_of(label) != choice_of(chosen)):
        raise PrefkitError(f"The choice and the label {cell} disagree. Make them agree, or clear the label.")
    return label


def _same(cell: str, label: float) -> bool:
    return (given := number(cell)) is not None and math.isclose(given, label, abs_tol=_ROUNDING)
