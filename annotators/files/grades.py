"""A sheet of grades or of success flags, whose rows name episodes by their ids or by the user's own numbers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from annotators.files import cells
from annotators.files.records import Problems
from annotators.files.table import EPISODE, Row, Table, earlier_line, keyword
from annotators.grades import FLAGS, GRADES, grade_of
from annotators.label_sets import add_grades
from annotators.questions import file_checksum
from annotators.teachers.reasons import typed_reason
from data_cards import Dataset, PrefkitError
from data_cards.base.console import notice
from data_cards.format.manifest import LabelSetInfo
from data_cards.store.catalog import Entry, catalog, shares_numbers

_KEYS = ("episode_id", "episode_index")
_COLUMNS = (*_KEYS, "grade", "success", "task", "source", "annotator", "worker", "assignment_status")
"""A column such as ``status`` or ``rejected`` may be about the episode here, so it drops no row."""
_FLAG_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "success", "succeeded", "pass", "passed"), 1.0),
    **dict.fromkeys(("false", "f", "no", "n", "failure", "failed", "fail"), 0.0),
}


def import_grades(
    dataset: Dataset, name: str, path: Path, encoding: str | None, reason_column: str | None, max_gb: float
) -> Dataset:
    """Add the label set ``name``. If any line is wrong, nothing is written."""
    problems, remarks, episodes = Problems(path), cells.Remarks(list), catalog(dataset)
    columns = {column: column for column in _COLUMNS} | {"reason": reason_column or "reason"}
    table = Table(path, columns, encoding, max_gb, keys=_KEYS)
    rows = list(cells.standing(table, problems, remarks, ("grade", "success")))
    cells.require_column(table, "reason", reason_column)
    filled = [column for column in ("grade", "success") if any(_is_filled(row.cells[column]) for row in rows)]
    if not filled:
        problems.check()
        found = f" Its other columns are: {cells.listed(list(table.unread))}." if table.unread else ""
        raise PrefkitError(f"{path} has nothing under grade or success. Give one of those headings to a column.{found}")
    column, *unread = filled
    are_words = all(keyword(row.cells[column]) in _FLAG_WORDS for row in rows if _is_filled(row.cells[column]))
    scale = FLAGS if column == "success" or are_words else GRADES
    finder, grades, lines = _Finder(dataset, episodes), [], defaultdict[str, dict[str, int]](dict)
    for row in rows:
        if not _is_filled(row.cells[column]):
            remarks["ungraded"].append(row.line)
            continue
        try:
            episode, worker = finder.episode(row), keyword(row.cells["worker"])
            if line := earlier_line(lines[episode.episode_id], worker, row.line):
                raise PrefkitError(f"This episode is already on line {line}. Keep one row for each episode and grader.")
            reason = None if cells.is_mark(row.cells["reason"]) else typed_reason(row.cells["reason"], longest=None)
            grades.append(grade_of(episode, _grade(row.cells[column], scale), reason, name))
        except PrefkitError as error:
            problems.add(row.line, str(error))
    problems.check()
    info = LabelSetInfo(origin="import", annotator=name, settings={"file_sha256": file_checksum(path), "scale": scale})
    dataset = add_grades(dataset, name, info, episodes, grades)
    cells.report(remarks, unread := [*unread, *table.unread])
    if likely := next(filter(cells.MAY_HOLD_REASONS.search, unread), None):
        notice(f"If {likely!r} holds the reasons, head it reason, and import the sheet under another --name.")
    return dataset


def _is_filled(cell: str) -> bool:
    return keyword(cell) not in (*cells.BLANK, "skip", "-")


def _grade(cell: str, scale: tuple[int, int]) -> float:
    if scale == FLAGS:
        if (flag := _FLAG_WORDS.get(keyword(cell), cells.number(cell))) is None or flag not in FLAGS:
            raise PrefkitError(f"Cannot read the success flag {cell[:40]!r}. Write true or false.")
        return abs(flag)
    if (grade := cells.number(cell)) is None or not GRADES[0] <= grade <= GRADES[1]:
        hint = " If these are success flags, head the column success." if grade == 0 else ""
        raise PrefkitError(f"The grade {cell[:40]!r} is not a number from 1 (worst) to 5 (best).{hint}")
    return grade


class _Finder:
    """Finds a row's episode. Where sources share numbers, the row's ``source`` or ``task`` must tell them apart."""

    def __init__(self, dataset: Dataset, episodes: Mapping[str, Entry]) -> None:
        self._manifest, self._episodes = dataset.manifest, episodes
        self._numbered: dict[int, list[Entry]] = defaultdict(list)
        for episode in episodes.values():
            if episode.number is not None:
                self._numbered[episode.number].append(episode)
        self._shared = shares_numbers(episodes)

    def episode(self, row: Row) -> Entry:
        if not (given := [cell for key in _KEYS if (cell := keyword(row.cells[key]))]):
            raise PrefkitError("The row names no episode. Fill in its episode_index, or delete the row.")
        known = self._episodes.get(given[0])
        numbers = {int(each[1]) for each in map(EPISODE.fullmatch, given) if each and each[1]}
        if len(numbers | ({known.number} - {None} if known else set())) > 1:
            raise PrefkitError("episode_id and episode_index name different episodes. Delete the wrong column.")
        if known:
            return known
        if not (match := EPISODE.fullmatch(given[0])) or not match[1]:
            raise PrefkitError(f"The dataset has no episode {given[0][:60]!r}. Is the file for another dataset?")
        if not self._numbered:
            raise PrefkitError("These episodes were not imported, so they have no numbers. Name them by episode_id.")
        if not (found := self._numbered.get(int(match[1]))):
            span = f"{min(self._numbered)} to {max(self._numbered)}"
            raise PrefkitError(f"The dataset has no episode {match[1]}. Its episodes have numbers from {span}.")
        return self._one_of(found, row) if self._shared else found[0]

    def _one_of(self, found: Sequence[Entry], row: Row) -> Entry:
        source, task = keyword(row.cells["source"]), keyword(row.cells["task"])
        fitting = [
            episode
            for episode in found
            if (not source or cells.number(source) == episode.source)
            and task in ("", keyword(episode.task), keyword(self._manifest.tasks[episode.task].instruction))
        ]
        if len(fitting) != 1:
            known = " and ".join(f"source {each.source} ({each.task}, {each.steps} steps)" for each in found[:5])
            raise PrefkitError(
                f"Episode {found[0].number} is in {known}. Say which is meant in a column source, "
                "where 1 is the first import and 2 the next. A column task must agree with it."
            )
        return fitting[0]
