"""``pref-gen annotate --from``: a new label set from a sheet of choices or grades, or an export that was edited."""

import math
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from annotators.grades import FLAGS, GRADES, grade_of
from annotators.label_sets import Source, add_grades, add_label_set, check_new_name, import_command, open_folder
from annotators.questions import LABELS, Question, answered, file_checksum, merged, stored_pairs
from annotators.tables import EPISODE, PAIR_ID, NoKeyError, Row, Table, keyword
from annotators.teachers.reasons import typed_reason
from data_cards import Dataset, Pair
from data_cards.base import limits
from data_cards.base.console import notice, printable
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.settings import flag
from data_cards.format.manifest import LabelSetInfo
from data_cards.format.records import GRADER, choice_of
from data_cards.format.schema import PAIRS
from data_cards.store.catalog import Entry, catalog, shares_numbers

SHOWN_COLUMNS = ("instruction", "clip", "segment_a", "segment_b")
"""A blank sheet has these for whoever fills it in. They are not read back."""
_STATUS_COLUMNS = ("assignment_status", "status")
"""Mechanical Turk's and Toloka's, and Prolific's."""
_REJECTION_COLUMNS = ("reject", "rejected", "was_cancelled")
"""Mechanical Turk's review has a message in the first, and Label Studio has true in the last."""
_CHOICE_COLUMNS = ("label", "exported_label", "annotator", "worker", *_STATUS_COLUMNS, *_REJECTION_COLUMNS)
_EPISODE_KEYS = ("episode_id", "episode_index")
_GRADE_COLUMNS = ("grade", "success", "task", "source", "annotator", "worker", "assignment_status")
"""A column such as ``status`` or ``rejected`` may be about the episode here, so it drops no row."""
_BLANK = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "{}")
"""What R, pandas, databases, spreadsheets and crowd services write in an empty cell."""
_UNMARKED, _UNGRADED = (*_BLANK, "false", "f", "no", "n", "0"), (*_BLANK, "skip", "-")
_FLAG_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "success", "succeeded", "pass", "passed"), 1.0),
    **dict.fromkeys(("false", "f", "no", "n", "failure", "failed", "fail"), 0.0),
}
_MAY_HOLD_REASONS = re.compile(r"reason|comment|note|why|expla|rationale|justif|remark|(?<!requester)feedback", re.I)
_NO_REASON = re.compile(r"none|-|#(name\?|div/0!|(ref|value|num|null|error|spill|calc)!)|err:\d{3}")
_ACCEPTED = re.compile(r"approved|accepted|submitted|awaiting.?review|completed?|finished|done|ok")
_REJECTED = re.compile(r"rejected|declined|returned|timed.?out|screened.?out|expired|skipped|cancell?ed|active")
_NUMBER = re.compile(r"[+-]?(\d++[.,]?\d*+|[.,]\d++)(e[+-]?\d++)?", re.ASCII)
_COLUMNS_SHOWN = 30
_REMARKS = {
    "rejected": "Work that was rejected or never handed in was left out, on {}.",
    "skipped": "Skipped pairs were left out, on {}.",
    "unfilled": "Rows with no choice were left out, on {}.",
    "ungraded": "Rows with no grade were left out, on {}.",
    "mark": "A mark such as NA, or a spreadsheet's error such as #NAME?, was read as no reason, on {}.",
    "unused": "warning: on {}, a reason has no choice of a, b or tie beside it, and was not stored.",
    "stale": "The winner was changed, so the reason for the old one was left out, on {}.",
}


class _Sheet(Table):
    """A table of people's answers, which may come from a crowd service."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.remarks: dict[str, list[int]] = defaultdict(list)
        """The lines that each of ``_REMARKS`` is about."""

    def accepted(self, *answers: str) -> Iterator[Row]:
        """The rows that are not rejected or unfinished crowd work. ``answers`` are the columns that workers fill in."""
        for row in self:
            cells = row.cells
            cells["worker"] = cells["worker"] or cells["annotator"]
            statuses = [status for name in _STATUS_COLUMNS if (status := keyword(cells.get(name, ""))) not in _BLANK]
            marked = any(keyword(cells.get(name, "")) not in _UNMARKED for name in _REJECTION_COLUMNS)
            if marked or any(map(_REJECTED.fullmatch, statuses)):
                self.remarks["rejected"].append(row.line)
                continue
            with self.checking(row):
                unknown = [status for status in statuses if not _ACCEPTED.fullmatch(status)]
                if unknown and any(keyword(cells[name]) not in _BLANK for name in answers):
                    raise PrefkitError(f"The status {unknown[0][:40]!r} is unknown. Write approved or rejected.")
                yield row

    def require(self, column: str, heading: str | None) -> None:
        """Refuse a ``heading`` that a flag gave, and that the sheet lacks."""
        if heading and column not in self.found:
            raise unknown_name(f"--{column}-column", heading, self.unread)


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
    Rows with no choice and rejected crowd work are left out, and several workers' answers to a pair are its votes.
    A table of ``episode_index`` or ``episode_id``, with a ``grade`` from 1 to 5 or a ``success`` flag, gives grades.
    If any line is wrong, nothing is written.
    """
    if one_means not in (None, "a", "b"):
        raise PrefkitError(f"--one-means should be 'a' or 'b', not {one_means!r}.")
    if not 0 < max_gb < math.inf:
        raise PrefkitError(f"--max-gb should be a number above 0, not {max_gb!r}.")
    dataset, path, reason = open_folder(source), Path(file), {"reason": reason_column or "reason"}
    check_new_name(dataset, name)
    reading = {"one_means": one_means, "choice_column": choice_column, "reason_column": reason_column}
    try:
        columns = {"choice": choice_column or "choice"} | reason | {column: column for column in _CHOICE_COLUMNS}
        sheet = _Sheet(path, columns, encoding, max_gb)
        dataset = _import_choices(dataset, name, sheet, reading)
    except NoKeyError as error:
        if one_means or choice_column:
            raise PrefkitError(f"{error} For grades, leave out --one-means and --choice-column.") from None
        sheet = _Sheet(path, {column: column for column in _GRADE_COLUMNS} | reason, encoding, max_gb, _EPISODE_KEYS)
        dataset = _import_grades(dataset, name, sheet, reason_column)
    for kind, (first, *others) in sheet.remarks.items():
        notice(_REMARKS[kind].format(f"line {first} and {len(others)} more" if others else f"line {first}"))
    if sheet.unread:
        notice(f"warning: these columns were not read: {_listed(sheet.unread)}.")
    if likely := next(filter(_MAY_HOLD_REASONS.search, sheet.unread), None):
        flags = reading | {"encoding": encoding, "max_gb": max_gb > limits.SHEET_GB and max_gb, "reason_column": likely}
        again = shlex.join(word for key, value in flags.items() if value for word in (flag(key), str(value)))
        notice(f"If {likely!r} holds the reasons, run: {import_command(dataset, name, path)} {again}")
    return dataset


def _import_choices(dataset: Dataset, name: str, sheet: _Sheet, reading: Mapping[str, str | None]) -> Dataset:
    accepted, one_means = sheet.accepted("choice"), reading["one_means"]
    first = list(islice(accepted, 1))  # A sheet of grades is found out here, and needs no stored pairs.
    rows = list(sheet.with_pair_ids(known := stored_pairs(dataset), chain(first, accepted)))
    for column in ("choice", "reason"):
        sheet.require(column, reading[f"{column}_column"])
    # Elsewhere than in an export, a column named label could mean anything.
    is_export = {"label", "annotator"} <= sheet.found
    for column in ("split", *PAIRS.names) if is_export else SHOWN_COLUMNS:
        sheet.unread.pop(column, None)
    if not is_export and any(row.cells["label"] for _, row in rows):
        sheet.unread["label"] = None
    if rows and sheet.unread and not any(row.cells["choice"] for _, row in rows):
        raise PrefkitError(f"{sheet.path} has no choices. Give --choice-column, with one of: {_listed(sheet.unread)}.")
    origin, exported = _exported_set(dataset, rows) if is_export else (None, {})
    votes: dict[str, list[Question]] = defaultdict(list)
    for pair_id, row in rows:
        with sheet.checking(row):
            question, was, label = known[pair_id], exported.get(row), _chosen_label(row.cells["choice"], one_means)
            label = _edited_label(row, label, was) if is_export else label
            if (aspect := question.pair.aspect) and _as_read(row.cells["reason"]) not in ("", aspect):
                raise PrefkitError(f"This row compares on the aspect {aspect}, and takes no other reason. Clear it.")
            reason = aspect or _reason(sheet, row, was, label, is_export)
            if label is None:
                sheet.remarks["unfilled" if keyword(row.cells["choice"]) in _BLANK else "skipped"].append(row.line)
            elif was and was.from_grades and was.label == label:  # It still follows from grades.
                votes[pair_id].append(Question(question.split, was).changed(reason=reason, annotator=GRADER + name))
            else:
                votes[pair_id].append(answered(question, name, label, reason))
    sheet.check()
    # Asked last, since with a code such as 2 elsewhere in the file neither answer would do.
    if one_means is None and (coded := next((r for _, r in rows if _number(r.cells["choice"]) is not None), None)):
        problem = f"The choice {coded.cells['choice'][:40]} is ambiguous. Does 1 mean that a is preferred, or b?"
        raise sheet.error(coded.line, f"{problem} Add --one-means a or --one-means b.")
    if not votes:
        raise PrefkitError(f"Every pair in {sheet.path} is skipped, rejected or has no choice, so nothing was written.")
    voted = any(len(answers) > 1 for answers in votes.values())
    labelled = [merged(name, votes[i]) if voted else votes[i][0] for i in known if i in votes]
    # The file's name and the workers' ids may name people, and are not stored.
    counts = {key: len(sheet.remarks.get(key, ())) for key in ("skipped", "unfilled", "rejected")}
    info = LabelSetInfo(origin="import", annotator=name, settings={"file_sha256": file_checksum(sheet.path)})
    info.settings |= {"skipped": 0} | {key: value for key, value in {**reading, **counts}.items() if value}
    if origin and any(row.pair.length_b for row in labelled):
        info.settings["lengths"] = sorted(dataset.manifest.compared_lengths(dataset.manifest.label_sets[origin]))
    graded = {episode for row in labelled if row.pair.from_grades for episode, _, _ in row.pair.spans}
    grades = [grade for grade in dataset.grades(origin) if grade.episode_id in graded] if origin else []
    return add_label_set(dataset, name, info, labelled, grades)


def _chosen_label(cell: str, one_means: str | None) -> float | None:
    """The probability that a is preferred, or ``None`` for a skip or a blank."""
    if (choice := keyword(cell)) in (*LABELS, "skip", *_BLANK):
        return LABELS.get(choice)
    if (given := _number(cell)) is None or not 0 <= given <= 1:
        raise PrefkitError(f"Cannot read the choice {cell[:40]!r}. Write a, b, tie or skip.")
    return 1 - given if one_means == "b" else abs(given)


def _reason(sheet: _Sheet, row: Row, exported: Pair | None, label: float | None, is_export: bool) -> str | None:
    if not (cell := _as_read(row.cells["reason"])):
        return None
    if exported is not None and cell == _as_read(exported.reason):
        if label is None or choice_of(label) == exported.choice:
            return exported.reason  # Whatever it holds, it was stored once.
        remark = "stale"
    elif PAIR_ID.search(cell.partition("\n")[2]):
        raise PrefkitError("The reason runs on into another pair's row. Close its quotes.")
    elif _is_mark(cell):
        remark = "mark"
    elif label is None:
        remark = "unused"
    elif is_export and not exported:  # A set that this dataset lacks may hold whatever a teacher wrote.
        return cell.encode(errors="replace").decode()
    else:
        return typed_reason(cell, longest=None)
    sheet.remarks[remark].append(row.line)
    return None


def _exported_set(dataset: Dataset, rows: Sequence[tuple[str, Row]]) -> tuple[str | None, dict[Row, Pair]]:
    """The label set that the sheet is most like, and the pair that each row was there, if it still is."""
    found: dict[str | None, dict[Row, Pair]] = {None: {}}
    likeness: dict[str | None, int] = defaultdict(int)
    for name in dataset.label_sets:
        stored, found[name] = stored_pairs(dataset, name), {}
        for row, pair in ((row, stored[pair_id].pair) for pair_id, row in rows if pair_id in stored):
            label = row.cells["exported_label"] or row.cells["label"]
            if row.cells["annotator"] == _as_read(pair.annotator) and _same(label, pair.label):
                found[name][row] = pair
                likeness[name] += 2 if _as_read(row.cells["reason"]) == _as_read(pair.reason) else 1
    return max(found.items(), key=lambda item: likeness[item[0]])


def _edited_label(row: Row, chosen: float | None, exported: Pair | None) -> float | None:
    """The label that an export's choice and ``label`` cells mean together. The one that was edited counts."""
    cell, before = row.cells["label"], _number(row.cells["exported_label"])
    if keyword(cell) in _BLANK or (before is None and (chosen is None or _number(cell) is None)):
        return chosen
    if exported is not None and before is not None:
        before = exported.label  # With all its digits.
    same_choice = before is not None and chosen == LABELS[choice_of(before)]
    if before is not None and _same(cell, before):
        return before if same_choice else chosen
    if (label := _number(cell)) is None or not 0 <= label <= 1:
        raise PrefkitError(f"Cannot read the label {cell[:40]!r}. Write the probability that a is preferred.")
    if not same_choice and (chosen is None or choice_of(label) != choice_of(chosen)):
        raise PrefkitError(f"The choice and the label {cell} disagree. Make them agree, or clear the label.")
    return label


def _import_grades(dataset: Dataset, name: str, sheet: _Sheet, reason_column: str | None) -> Dataset:
    rows = list(sheet.accepted("grade", "success"))
    sheet.require("reason", reason_column)
    filled = [key for key in ("grade", "success") if any(keyword(row.cells[key]) not in _UNGRADED for row in rows)]
    if not filled:
        sheet.check()
        found = f" Its other columns are: {_listed(sheet.unread)}." if sheet.unread else ""
        raise PrefkitError(f"{sheet.path} has no grades. Put them in a column named grade or success.{found}")
    column, sheet.unread = filled[0], dict.fromkeys(filled[1:]) | sheet.unread
    are_words = all(keyword(row.cells[column]) in (*_FLAG_WORDS, *_UNGRADED) for row in rows)
    scale, episodes, grades = FLAGS if column == "success" or are_words else GRADES, _Episodes(dataset), []
    for row in rows:
        if keyword(row.cells[column]) in _UNGRADED:
            sheet.remarks["ungraded"].append(row.line)
            continue
        with sheet.checking(row):
            sheet.answer_once("episode", (episode := episodes.named_by(row)).episode_id, row)
            reason = None if _is_mark(row.cells["reason"]) else typed_reason(row.cells["reason"], longest=None)
            grades.append(grade_of(episode, _grade(row.cells[column], scale), reason, name))
    sheet.check()
    settings = {"file_sha256": file_checksum(sheet.path), "scale": scale}
    return add_grades(dataset, name, LabelSetInfo(origin="import", annotator=name, settings=settings), grades)


def _grade(cell: str, scale: tuple[int, int]) -> float:
    if scale == FLAGS:
        if (success := _FLAG_WORDS.get(keyword(cell), _number(cell))) is None or success not in FLAGS:
            raise PrefkitError(f"Cannot read the success flag {cell[:40]!r}. Write true or false.")
        return abs(success)
    if (grade := _number(cell)) is None or not GRADES[0] <= grade <= GRADES[1]:
        hint = " If these are success flags, name the column success." if grade == 0 else ""
        raise PrefkitError(f"The grade {cell[:40]!r} is not a number from 1 (worst) to 5 (best).{hint}")
    return grade


class _Episodes:
    """Finds a row's episode. Where sources share numbers, the row's ``source`` or ``task`` must tell them apart."""

    def __init__(self, dataset: Dataset) -> None:
        self._tasks, self._by_id = dataset.manifest.tasks, catalog(dataset)
        self._shared, self._by_number = shares_numbers(self._by_id), defaultdict[int, list[Entry]](list)
        for episode in self._by_id.values():
            if episode.number is not None:
                self._by_number[episode.number].append(episode)

    def named_by(self, row: Row) -> Entry:
        if not (given := [cell for key in _EPISODE_KEYS if (cell := keyword(row.cells[key]))]):
            raise PrefkitError("The row names no episode. Fill in its episode_index, or delete the row.")
        known = self._by_id.get(given[0])
        numbers = {int(each[1]) for each in map(EPISODE.fullmatch, given) if each and each[1]}
        if len(numbers | ({known.number} - {None} if known else set())) > 1:
            raise PrefkitError("episode_id and episode_index name different episodes. Delete the wrong column.")
        if known:
            return known
        if not (match := EPISODE.fullmatch(given[0])) or not match[1]:
            raise PrefkitError(f"The dataset has no episode {given[0][:60]!r}. Is the file for another dataset?")
        if not self._by_number:
            raise PrefkitError("These episodes were not imported, so they have no numbers. Name them by episode_id.")
        if not (found := self._by_number.get(int(match[1]))):
            span = f"{min(self._by_number)} to {max(self._by_number)}"
            raise PrefkitError(f"The dataset has no episode {match[1]}. Its episodes have numbers from {span}.")
        if not self._shared:
            return found[0]
        source, task = keyword(row.cells["source"]), keyword(row.cells["task"])
        fitting = [each for each in found if not source or _number(source) == each.source]
        fitting = [e for e in fitting if task in ("", keyword(e.task), keyword(self._tasks[e.task].instruction))]
        if len(fitting) != 1:
            places = " and ".join(f"source {each.source} ({each.task}, {each.steps} steps)" for each in found[:5])
            fix = "Say which in a column source, where 1 is the first import. A column task must agree with it."
            raise PrefkitError(f"Episode {found[0].number} is in {places}. {fix}")
        return fitting[0]


def _number(cell: str) -> float | None:
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text := keyword(cell)) else None


def _same(cell: str, label: float) -> bool:
    """A spreadsheet saves fewer digits than it read."""
    return (given := _number(cell)) is not None and math.isclose(given, label, abs_tol=1e-6)


def _is_mark(cell: str) -> bool:
    """Whether a cell holds a mark in place of a reason, or a spreadsheet's error."""
    return keyword(cell) in _BLANK or bool(_NO_REASON.fullmatch(keyword(cell)))


def _as_read(text: str | None) -> str:
    """Stored text as it comes back from a sheet."""
    return (text or "").replace("\r\n", "\n").replace("\r", "\n").strip()


def _listed(headings: Collection[str]) -> str:
    """The last ones, where crowd services put the answers."""
    shown = ", ".join(printable(heading[:60]) for heading in list(headings)[-_COLUMNS_SHOWN:])
    return f"{shown} and {len(headings) - _COLUMNS_SHOWN} more" if len(headings) > _COLUMNS_SHOWN else shown
