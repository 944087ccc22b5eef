"""``pref-gen annotate --from``: a new label set from a spreadsheet, a crowd service, or an export that was edited."""

import math
import os
import shlex
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from annotators.files import cells
from annotators.files.blank_sheets import SHOWN_COLUMNS
from annotators.files.cells import BLANK, Remarks, number
from annotators.files.grades import import_grades
from annotators.files.records import Problems, refuse
from annotators.files.table import PAIR_ID, NoKeyError, Row, Table, keyword, with_pair_ids
from annotators.label_sets import Source, add_label_set, check_new_name, import_command, open_folder
from annotators.questions import LABELS, Question, answered, file_checksum, merged, stored_pairs
from annotators.teachers.reasons import typed_reason
from data_cards import Dataset
from data_cards.base import limits
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.settings import flag
from data_cards.format.manifest import LabelSetInfo
from data_cards.format.records import GRADER, Pair, choice_of
from data_cards.format.schema import PAIRS

_OTHER_COLUMNS = ("label", "exported_label", "annotator", "worker", *cells.CROWD_COLUMNS)
_ROUNDING = 1e-6
"""A spreadsheet saves fewer digits than it read."""


def import_labels(
    source: Source,
    name: str,
    file: str | os.PathLike[str],
    *,
    one_means: Literal["a", "b"] | None = None,
    encoding: str | None = None,
    choice_column: str | None = None,
    reason_column: str | None = None,
    max_gb: float = limits.SHEET_GB,
) -> Dataset:
    """Add the label set ``name`` from a table of ``pair_id``, ``choice`` and optionally ``reason``.

    A choice is a, b, tie or skip. It may be a number from 0 to 1 once ``one_means`` says which side 1 prefers.
    Rows with no choice and rejected crowd work are passed over, and several workers' answers to a pair are its votes.
    If any line is wrong, nothing is written.

    A table of ``episode_index`` or ``episode_id``, with a ``grade`` from 1 to 5 or a ``success`` flag, gives grades.
    """
    if one_means not in (None, "a", "b"):
        raise PrefkitError(f"--one-means should be 'a' or 'b', not {one_means!r}.")
    if not 0 < max_gb < math.inf:
        raise PrefkitError(f"--max-gb should be a number above 0, not {max_gb!r}.")
    dataset, path = open_folder(source), Path(file)
    check_new_name(dataset, name)
    problems, remarks = Problems(path), Remarks(list)
    columns = {"choice": choice_column or "choice", "reason": reason_column or "reason"}
    table = Table(path, columns | {column: column for column in _OTHER_COLUMNS}, encoding, max_gb)
    try:
        first = list(islice(standing := cells.standing(table, problems, remarks, ("choice",)), 1))
    except NoKeyError as error:
        if one_means or choice_column:
            raise PrefkitError(f"{error} For grades, leave out --one-means and --choice-column.") from None
        return import_grades(dataset, name, path, encoding, reason_column, max_gb)
    rows = list(with_pair_ids(chain(first, standing), known := stored_pairs(dataset), problems))
    cells.require_column(table, "choice", choice_column)
    cells.require_column(table, "reason", reason_column)
    # Elsewhere than in an export, a column named label could mean anything.
    is_export = {"label", "annotator"} <= table.found
    unread = [each for each in table.unread if each not in (("split", *PAIRS.names) if is_export else SHOWN_COLUMNS)]
    if not is_export and any(row.cells["label"] for _, row in rows):
        unread.append("label")
    if rows and unread and not any(row.cells["choice"] for _, row in rows):
        fix = f"Give --choice-column, with one of: {cells.listed(unread)}."
        raise PrefkitError(f"{path} has nothing under choice. {fix}")
    origin, exported = _exported_set(dataset, rows) if is_export else (None, {})
    votes: dict[str, list[Question]] = defaultdict(list)
    for pair_id, row in rows:
        try:
            label = _chosen_label(row.cells["choice"], one_means)
            label = _settled_label(row, label, exported.get(row)) if is_export else label
            if (aspect := known[pair_id].pair.aspect) and _as_read(row.cells["reason"]) not in ("", aspect):
                raise PrefkitError(f"This row compares on the aspect {aspect}, and takes no other reason. Clear it.")
            reason = aspect or _reason(row, exported.get(row), label, is_export, remarks)
        except PrefkitError as error:
            problems.add(row.line, str(error))
            continue
        if label is None:
            remarks["unfilled" if keyword(row.cells["choice"]) in BLANK else "skipped"].append(row.line)
        elif (was := exported.get(row)) and was.from_grades and was.label == label:  # Still no answer of its own.
            votes[pair_id].append(Question(known[pair_id].split, was).changed(reason=reason, annotator=GRADER + name))
        else:
            votes[pair_id].append(answered(known[pair_id], name, label, reason))
    problems.check()
    # Asked last, since with a code such as 2 elsewhere in the file neither answer would do.
    if one_means is None and (coded := next((r for _, r in rows if number(r.cells["choice"]) is not None), None)):
        question = f"The choice {coded.cells['choice'][:40]} is ambiguous. Does 1 mean that a is preferred, or b?"
        raise refuse(path, coded.line, f"{question} Add --one-means a or --one-means b.")
    if not votes:
        raise PrefkitError(f"Every pair in {path} is skipped, rejected or has no choice, so nothing was written.")
    voted = any(len(answers) > 1 for answers in votes.values())
    labelled = [merged(name, votes[i]) if voted else votes[i][0] for i in known if i in votes]
    # The file's name and the workers' ids may name people, and are not stored.
    reading = {"one_means": one_means, "choice_column": choice_column, "reason_column": reason_column}
    counts = {key: len(remarks.get(key, ())) for key in ("skipped", "unfilled", "rejected")}
    settings: dict[str, Any] = {"file_sha256": file_checksum(path), "skipped": 0}
    settings |= {key: value for key, value in (reading | counts).items() if value}
    if origin and any(row.pair.length_b for row in labelled):
        settings["lengths"] = sorted(dataset.manifest.compared_lengths(dataset.manifest.label_sets[origin]))
    graded = {episode for row in labelled if row.pair.from_grades for episode, _, _ in row.pair.spans}
    grades = [grade for grade in dataset.grades(origin) if grade.episode_id in graded] if origin else []
    info = LabelSetInfo(origin="import", annotator=name, settings=settings)
    dataset = add_label_set(dataset, name, info, labelled, grades)
    cells.report(remarks, unread)
    if likely := next(filter(cells.MAY_HOLD_REASONS.search, unread), None):
        flags = reading | {"encoding": encoding, "max_gb": max_gb > limits.SHEET_GB and max_gb, "reason_column": likely}
        again = shlex.join(word for key, value in flags.items() if value for word in (flag(key), str(value)))
        notice(f"If {likely!r} holds the reasons, run: {import_command(dataset, name, path)} {again}")
    return dataset


def _chosen_label(cell: str, one_means: str | None) -> float | None:
    """The probability that a is preferred, or ``None`` for a skip or a blank."""
    if (choice := keyword(cell)) in (*LABELS, "skip", *BLANK):
        return LABELS.get(choice)
    if (given := number(cell)) is None or not 0 <= given <= 1:
        raise PrefkitError(f"Cannot read the choice {cell[:40]!r}. Write a, b, tie or skip.")
    return 1 - given if one_means == "b" else abs(given)


def _reason(row: Row, exported: Pair | None, label: float | None, is_export: bool, remarks: Remarks) -> str | None:
    if not (cell := _as_read(row.cells["reason"])):
        return None
    if exported is not None and _has_its_reason(row, exported):
        if label is None or choice_of(label) == exported.choice:
            return exported.reason  # Whatever it holds, it was stored once.
        remark = "stale"
    elif PAIR_ID.search(cell.partition("\n")[2]):
        raise PrefkitError("The reason runs on into another pair's row. Close its quotes.")
    elif cells.is_mark(cell):
        remark = "mark"
    elif label is None:
        remark = "unused"
    elif is_export and not exported:  # A set that this dataset lacks may hold whatever a teacher wrote.
        return cell.encode(errors="replace").decode()
    else:
        return typed_reason(cell, longest=None)
    remarks[remark].append(row.line)
    return None


def _exported_set(dataset: Dataset, rows: Sequence[tuple[str, Row]]) -> tuple[str | None, dict[Row, Pair]]:
    """The label set that the sheet is most like, and the pair that each row was there, if it still is."""
    found: dict[str | None, dict[Row, Pair]] = {None: {}}
    for name in dataset.label_sets:
        stored = stored_pairs(dataset, name)
        pairs = ((row, stored[pair_id].pair) for pair_id, row in rows if pair_id in stored)
        found[name] = {
            row: pair
            for row, pair in pairs
            if row.cells["annotator"] == _as_read(pair.annotator)
            and _same(row.cells["exported_label"] or row.cells["label"], pair.label)
        }
    return max(found.items(), key=lambda item: sum(1 + _has_its_reason(*both) for both in item[1].items()))


def _as_read(text: str | None) -> str:
    """Stored text as it comes back from a sheet."""
    return (text or "").replace("\r\n", "\n").replace("\r", "\n").strip()


def _has_its_reason(row: Row, exported: Pair) -> bool:
    return _as_read(row.cells["reason"]) == _as_read(exported.reason)


def _settled_label(row: Row, chosen: float | None, exported: Pair | None) -> float | None:
    """The label that a row's choice and its ``label`` cell mean together. The one that was edited counts."""
    cell, before = row.cells["label"], number(row.cells["exported_label"])
    if keyword(cell) in BLANK or (before is None and (chosen is None or number(cell) is None)):
        return chosen
    if exported is not None and before is not None:
        before = exported.label  # With all its digits.
    same_choice = before is not None and chosen == LABELS[choice_of(before)]
    if before is not None and _same(cell, before):
        return before if same_choice else chosen
    if (label := number(cell)) is None or not 0 <= label <= 1:
        raise PrefkitError(f"Cannot read the label {cell[:40]!r}. Write the probability that a is preferred.")
    if not same_choice and (chosen is None or choice_of(label) != choice_of(chosen)):
        raise PrefkitError(f"The choice and the label {cell} disagree. Make them agree, or clear the label.")
    return label


def _same(cell: str, label: float) -> bool:
    return (given := number(cell)) is not None and math.isclose(given, label, abs_tol=_ROUNDING)
