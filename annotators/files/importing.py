"""``pref-gen annotate --from``: a new label set from a spreadsheet or a crowd service."""

import math
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from annotators.files.blank import SHOWN_COLUMNS
from annotators.files.cells import FORMULA_ERROR, NO_CHOICE, NO_REASON, chosen_label, number
from annotators.files.exports import as_read, exported_label, exported_pairs, settled_label, was_edited
from annotators.files.ids import by_pair_id
from annotators.files.problems import Problems, refuse, some_lines
from annotators.files.table import Row, Table, keyword
from annotators.label_sets import Source, add_label_set, check_new_name, import_command, open_folder
from annotators.questions import answered, file_checksum, stored_pairs
from annotators.teachers.reasons import typed_reason
from data_cards.base import limits
from data_cards.base.console import notice, printable
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.format.manifest import LabelSetInfo
from data_cards.format.records import Pair, choice_of
from data_cards.format.schema import PAIRS
from data_cards.store.reader import Dataset

_SWALLOWED_ROW = re.compile(r"\n.*\bp[0-9a-f]{19}\b", re.IGNORECASE)
_MAY_HOLD_REASONS = re.compile(r"reason|comment|note|why|expla|rationale|justif|remark|feedback", re.IGNORECASE)
_COLUMNS_SHOWN = 30

_MARK = "A mark such as NA or null was read as no reason, on {}."
_FORMULA = (
    "warning: on {}, a spreadsheet's error such as #NAME? stands in place of the reason, and was read as none. "
    "Typed after an apostrophe, a reason may start with - or =."
)
_UNUSED_REASON = "warning: on {}, a reason has no choice of a, b or tie beside it, and was not stored."
_STALE = (
    "warning: on {}, the reason is one that the dataset gives for the other side. "
    "If you changed the choice, change or clear the reason too, and import under another --name."
)
_FROM_LABEL = "On {}, the label was edited and the choice was not, so the label counts."
_UNUSED_LABEL = "warning: on {}, the label does not agree with the choice, and was not read."
_Remarks = defaultdict[str, list[int]]
"""The lines that each of those messages is about."""


def import_labels(
    source: Source,
    name: str,
    file: str | os.PathLike[str],
    *,
    one_means: Literal["a", "b"] | None = None,
    encoding: str | None = None,
    reason_column: str | None = None,
    max_gb: float = limits.SHEET_GB,
) -> Dataset:
    """Add the label set ``name`` from a table of ``pair_id``, ``choice`` and optionally ``reason``.

    A choice is a, b, tie or skip. It may be a number from 0 to 1 once ``one_means`` says which side 1 prefers.
    A row with no choice is passed over. If any line is wrong, nothing is written.
    """
    if one_means not in (None, "a", "b"):
        raise PrefkitError(f"--one-means should be 'a' or 'b', not {one_means!r}.")
    if not 0 < max_gb < math.inf:
        raise PrefkitError(f"--max-gb should be a number above 0, not {max_gb!r}.")
    dataset, path = open_folder(source), Path(file)
    check_new_name(dataset, name)
    known, problems = stored_pairs(dataset), Problems(path)
    names = {"reason": reason_column or "reason"}
    table = Table(
        path,
        ["pair_id", "choice"],
        ["label", "annotator", "exported_label"],
        names=names,
        encoding=encoding,
        max_gb=max_gb,
    )
    rows = dict(by_pair_id(table, known, problems))
    if reason_column and "reason" not in table.found:
        raise unknown_name("--reason-column", reason_column, list(table.unread)[:_COLUMNS_SHOWN])
    # Elsewhere than in an export, a column named label could mean anything.
    is_export = {"label", "annotator"} <= table.found
    exported = exported_pairs(dataset, rows) if is_export else {}
    answers, remarks = {}, _Remarks(list)
    for pair_id, row in rows.items():
        try:
            label = _label(row, exported_label(row, exported.get(pair_id)), one_means, is_export, remarks)
            reason = _reason(row, exported.get(pair_id), label, is_export, remarks)
        except PrefkitError as error:
            problems.add(row.line, str(error))
        else:
            answers[pair_id] = label, reason
    problems.check()
    # Asked last, since with a code such as 2 elsewhere in the file neither answer would do.
    for row in rows.values() if one_means is None else ():
        if number(choice := row.cells["choice"]) is not None:
            question = f"The choice {choice[:40]} is ambiguous. Does 1 mean that a is preferred, or b?"
            raise refuse(path, row.line, f"{question} Add --one-means a or --one-means b.")
    labelled = [
        answered(question, name, label, reason)
        for pair_id, question in known.items()
        for label, reason in [answers.get(pair_id, (None, None))]
        if label is not None
    ]
    if not labelled:
        raise PrefkitError(f"Every pair in {path} is skipped or has no choice, so nothing was written.")
    unfilled = [row.line for row in rows.values() if keyword(row.cells["choice"]) in NO_CHOICE]
    skipped = len(rows) - len(labelled) - len(unfilled)
    given = {"one_means": one_means, "reason_column": reason_column, "unfilled": len(unfilled)}
    settings = {"file": path.name, "file_sha256": file_checksum(path), "skipped": skipped}
    settings |= {key: value for key, value in given.items() if value}
    dataset = add_label_set(dataset, name, LabelSetInfo(origin="import", annotator=name, settings=settings), labelled)
    for message, lines in remarks.items():
        notice(message.format(some_lines(lines)))
    if skipped:
        notice(f"{skipped} of {len(rows)} pairs are skipped, and get no row.")
    if unfilled:
        notice(f"{len(unfilled)} of {len(rows)} rows have no choice, and were left out: {some_lines(unfilled)}.")
    flags = {"--one-means": one_means, "--encoding": encoding, "--max-gb": max_gb > limits.SHEET_GB and max_gb}
    again = import_command(dataset, name, path) + "".join(f" {k} {shlex.quote(str(v))}" for k, v in flags.items() if v)
    _name_unread(table, rows.values(), is_export, again)
    return dataset


def _label(row: Row, before: float | None, one_means: str | None, is_export: bool, remarks: _Remarks) -> float | None:
    choice, cell = row.cells["choice"], row.cells["label"] if is_export else ""
    if keyword(cell) in NO_CHOICE:
        cell = ""
    if (chosen := None if keyword(choice) in NO_CHOICE else chosen_label(choice, one_means)) is None:
        if was_edited(cell, before):
            remarks[_UNUSED_LABEL].append(row.line)
        return None
    label = settled_label(chosen, cell, before)
    if choice_of(label) != choice_of(chosen):
        remarks[_FROM_LABEL].append(row.line)
    elif cell and before is None and label != number(cell):
        remarks[_UNUSED_LABEL].append(row.line)
    return label


def _reason(row: Row, exported: Pair | None, label: float | None, is_export: bool, remarks: _Remarks) -> str | None:
    if not (cell := as_read(row.cells["reason"])):
        return None
    if exported is not None and cell == as_read(exported.reason):
        if label is not None and {choice_of(label), exported.choice} == {"a", "b"}:
            remarks[_STALE].append(row.line)
        return exported.reason  # Whatever it holds, it was stored once.
    if _SWALLOWED_ROW.search(cell):
        raise PrefkitError("The reason runs on into another pair's row. Close its quotes.")
    word = keyword(cell)
    if word in NO_REASON or FORMULA_ERROR.fullmatch(word) or label is None:
        remarks[_MARK if word in NO_REASON else _UNUSED_REASON if label is None else _FORMULA].append(row.line)
        return None
    # An export of a set that this dataset lacks may hold whatever a teacher wrote.
    return cell.encode(errors="replace").decode() if is_export and not exported else typed_reason(cell, longest=None)


def _name_unread(table: Table, rows: Collection[Row], is_export: bool, again: str) -> None:
    """Say which columns hold something that was not stored, and how to read one that looks like reasons."""
    if is_export:
        notice("Of an export's columns, only choice, label and reason are read.")
        unread = [name for name in table.unread if name not in ("split", *PAIRS.names)]
    else:
        unread = [name for name in table.unread if name not in SHOWN_COLUMNS]
        unread += [name for name in ("label", "annotator") if any(row.cells[name] for row in rows)]
    if unread:
        more = f" and {len(unread) - _COLUMNS_SHOWN} more" * (len(unread) > _COLUMNS_SHOWN)
        shown = ", ".join(printable(name[:60]) for name in unread[:_COLUMNS_SHOWN])
        notice(f"warning: these columns were not read: {shown}{more}.")
    if likely := next(filter(_MAY_HOLD_REASONS.search, unread), None):
        notice(f"If {likely!r} holds the reasons, run: {again} --reason-column {shlex.quote(likely)}")
