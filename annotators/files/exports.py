"""Reading back a sheet that ``pref-gen export`` wrote, where ``choice`` and ``label`` say one thing twice."""

import math
from collections.abc import Mapping

from annotators.files.cells import number
from annotators.files.table import Row
from annotators.questions import stored_pairs
from data_cards.base.errors import PrefkitError
from data_cards.format.records import Pair, choice_of
from data_cards.store.reader import Dataset

_ROUNDING = 1e-6
"""A spreadsheet saves fewer digits than it read."""


def exported_pairs(dataset: Dataset, rows: Mapping[str, Row]) -> dict[str, Pair]:
    """Each row as it was before any edit: its pair in the label set that the sheet is most like.

    A row is left out where no set has it, or where sets that are equally like the sheet disagree on it.
    """
    best = 0
    likest: list[dict[str, Pair]] = []
    for name in dataset.label_sets:
        pairs = {
            pair_id: row.pair
            for pair_id, row in stored_pairs(dataset, name).items()
            if pair_id in rows and rows[pair_id].cells["annotator"] == as_read(row.pair.annotator)
        }
        likeness = sum(_likeness(rows[pair_id], pair) for pair_id, pair in pairs.items())
        if likeness > best:
            best, likest = likeness, []
        if likeness == best:
            likest.append(pairs)
    return {
        pair_id: pair
        for pairs in likest
        for pair_id, pair in pairs.items()
        if all(other.get(pair_id, pair).label == pair.label for other in likest)
    }


def as_read(text: str | None) -> str:
    """Stored text as it comes back from a sheet."""
    return (text or "").replace("\r\n", "\n").replace("\r", "\n").strip()


def exported_label(row: Row, exported: Pair | None) -> float | None:
    """The row's label before any edit. Only the sheet can say: its label set may have been made anew since."""
    cell = row.cells["exported_label"]
    if exported is not None and _same(cell, exported.label):
        return exported.label  # With all its digits.
    label = number(cell)
    return label if label is not None and 0 <= label <= 1 else None


def was_edited(cell: str, before: float | None) -> bool:
    """Whether a ``label`` cell is known to be the user's own."""
    return before is not None and bool(cell) and not _same(cell, before)


def settled_label(chosen: float, cell: str, before: float | None) -> float:
    """The label that a row's choice and its ``label`` cell mean together. The one that was edited counts."""
    if before is not None and _same(cell, before):
        return before if choice_of(chosen) == choice_of(before) else chosen
    label = number(cell)
    if label is None or not 0 <= label <= 1:
        if was_edited(cell, before):
            raise PrefkitError(f"Cannot read the label {cell[:40]!r}. Write the probability that a is preferred.")
        return chosen
    if choice_of(label) == choice_of(chosen) or (before is not None and choice_of(chosen) == choice_of(before)):
        return label
    if before is not None:
        raise PrefkitError(f"The choice and the label {cell} were both changed, and disagree. Clear the label.")
    return chosen


def _same(cell: str, label: float) -> bool:
    return (given := number(cell)) is not None and math.isclose(given, label, abs_tol=_ROUNDING)


def _likeness(row: Row, pair: Pair) -> int:
    cells = row.cells
    same_reason = as_read(cells["reason"]) == as_read(pair.reason)
    return 1 + _same(cells["label"], pair.label) + (cells["choice"] == pair.choice) + same_reason
