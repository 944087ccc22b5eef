"""``pref-gen annotate --from``: a new label set from a spreadsheet or a crowd service."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from annotators.label_sets import Source, add_label_set, check_new_name, open_folder
from annotators.questions import Question, file_checksum, id_problems, stored_pairs
from annotators.reasons import typed_reason
from annotators.tables import Row, keyword, read_rows, refuse
from data_cards.console import notice
from data_cards.errors import PrefkitError
from data_cards.manifest import LabelSetInfo
from data_cards.reader import Dataset

CHOICES: dict[str, float | None] = {"a": 1.0, "b": 0.0, "tie": 0.5, "skip": None}
"""The label that each choice stands for. A skipped pair has no row."""
_NUMBER = re.compile(r"[01]([.,]0*)?|0?[.,]50*")
_MISSING = ("na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "-", "{}")
"""What R, pandas, databases, spreadsheets and crowd services write in an empty cell."""
_SWALLOWED_ROW = re.compile(r"\n.*\bp[0-9a-f]{19}\b", re.IGNORECASE)


def import_labels(
    source: Source,
    name: str,
    file: str | os.PathLike[str],
    *,
    one_means: Literal["a", "b"] | None = None,
    encoding: str | None = None,
) -> Dataset:
    """Add the label set ``name`` from a table of ``pair_id``, ``choice`` and optionally ``reason``.

    A choice is a, b, tie or skip. It may be 1, 0 or 0.5 once ``one_means`` says which side 1 prefers.
    If any line is wrong, nothing is written.
    """
    if one_means not in (None, "a", "b"):
        raise PrefkitError(f"--one-means should be 'a' or 'b', not {one_means!r}.")
    dataset, path = open_folder(source), Path(file)
    check_new_name(dataset, name)
    known = stored_pairs(dataset)
    rows = read_rows(path, ["pair_id", "choice"], ["reason"], encoding)
    problems = list(id_problems(rows, known))
    missing = [row for row in rows if keyword(row.cells["reason"]) in _MISSING]
    for row in missing:
        row.cells["reason"] = ""
    answers = {}
    for row in rows:
        try:
            if _SWALLOWED_ROW.search(row.cells["reason"]):
                raise PrefkitError("The reason runs on into another pair's row. Close its quotes.")
            answer = _label(row.cells["choice"], one_means), typed_reason(row.cells["reason"])
            answers[keyword(row.cells["pair_id"])] = answer
        except PrefkitError as error:
            problems.append((row.line, str(error)))
    if problems:
        raise refuse(path, sorted(problems))
    labelled = [
        answered(question, name, label, reason)
        for pair_id, question in known.items()
        for label, reason in [answers.get(pair_id, (None, None))]
        if label is not None
    ]
    if not labelled:
        raise PrefkitError(f"Every pair in {path} is skipped, so nothing was written.")
    if missing:
        notice(f"A mark such as NA or null was read as no reason, on {_lines(missing)}.")
    if stale := _reasons_for_the_other_side(dataset, rows, answers):
        notice(
            f"warning: on {_lines(stale)}, the reason is one that the dataset gives for the other side. "
            "If you changed the choice, change or clear the reason too, and import under another --name."
        )
    if skipped := len(rows) - len(labelled):
        notice(f"{skipped} of {len(rows)} pairs are skipped, and get no row.")
    settings = {"file": path.name, "file_sha256": file_checksum(path), "skipped": skipped}
    settings |= {"one_means": one_means} if one_means else {}
    return add_label_set(dataset, name, LabelSetInfo(origin="import", annotator=name, settings=settings), labelled)


def answered(question: Question, annotator: str, label: float, reason: str | None) -> Question:
    """The same segments with someone's answer, and nothing of the judgment that was stored with them."""
    pair = replace(question.pair, score_a=None, score_b=None, reason_key=None)
    return Question(question.split, replace(pair, label=label, reason=reason, annotator=annotator))


def _reasons_for_the_other_side(
    dataset: Dataset, rows: Sequence[Row], answers: Mapping[str, tuple[float | None, str | None]]
) -> list[Row]:
    """The rows of an export whose choice was reversed, and whose reason was left as it was."""
    said = {
        (pair_id, row.pair.label > 0.5, row.pair.reason)
        for name in dataset.label_sets
        for pair_id, row in stored_pairs(dataset, name).items()
        if row.pair.reason and row.pair.label != 0.5
    }
    stale = []
    for row in rows:
        label, reason = answers[pair_id := keyword(row.cells["pair_id"])]
        if label in (0, 1) and (pair_id, label == 0, reason) in said and (pair_id, label == 1, reason) not in said:
            stale.append(row)
    return stale


def _lines(rows: Sequence[Row]) -> str:
    return f"line {rows[0].line}" + (f" and {len(rows) - 1} more" if rows[1:] else "")


def _label(cell: str, one_means: str | None) -> float | None:
    choice = keyword(cell)
    if choice in CHOICES:
        return CHOICES[choice]
    if not choice:
        raise PrefkitError("There is no choice. Write a, b, tie or skip, or delete the row.")
    if not _NUMBER.fullmatch(choice):
        raise PrefkitError(f"Cannot read the choice {cell[:40]!r}. Write a, b, tie or skip.")
    if one_means is None:
        raise PrefkitError(
            f"The choice {choice} is ambiguous. Does 1 mean that a is preferred, or b? "
            "Add --one-means a or --one-means b."
        )
    number = float(choice.replace(",", "."))
    return number if one_means == "a" else 1 - number
