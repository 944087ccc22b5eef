"""Reading a user's table: CSV, TSV, JSON or ``.xlsx``, under any title, with its columns named in any style."""

import csv
import json
import re
import unicodedata
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from data_cards.base import limits
from data_cards.base.errors import PrefkitError, brief
from data_cards.base.text import unescape_cell

PAIR_ID = re.compile(r"\bp[0-9a-f]{19}\b", re.IGNORECASE)
EPISODE = re.compile(r"[0-9a-f]{20}|(?:(?:episode|ep|demo|traj)[ _-]?)?(\d{1,12})(?:[.,]0+)?", re.ASCII)
"""An episode's id, or its number in the first group."""
_KEY_WORDS = re.compile("pairid|ep|demo|sourceindex")
_JSON, _BETWEEN_OBJECTS = re.compile(r"\s*+(\[\s*+\[|(\[\s*+)?\{)"), re.compile(r"[\s,]*+")
_LINE = re.compile(r".+\n?|\n")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060"))
_TITLE_LINES, _HEADER_LENGTH, _UNREAD_KEPT, _USUAL_ROW = 100, 100_000, 1000, 4096
_PROBLEMS_SHOWN, _PROBLEMS_COUNTED = 10, 1000
_WORKER = "(annotator|rater|grader|labell?er)(id)?|completedby"
_ALSO_HEADED = {
    "pair_id": ("inputpairid", "(answer|output)?pairids?"),
    "choice": ("(answer|output|your)?choices?(label)?",),
    "reason": ("(answer|output|your)?reason(s|ing|text)?(optional)?",),
    "worker": ("(assignment)?workerid", "participantid|prolificpid", _WORKER),
    "episode_id": ("inputepisodeid",),
    "episode_index": ("(input)?(source|episode)index", "(episode|ep|demo)(s|idx|number|num|no|nr)?"),
    "grade": ("(answer|output|your)?(grade|rating)s?(label|15|1to5)?", "(quality|stars|score)(15|1to5)?"),
    "success": ("(answer|output|is|next)?(success(ful)?|succeeded)(flag|label)?",),
}
"""What forms and crowd services call a column, likeliest first. ``Input.reason`` was shown, and is no answer."""
_Record = tuple[int, list[str]]
"""The line that a row starts on, from 1, and its cells."""
_Rows = Iterator[tuple[int, list[str], list[str]]]
"""Each row's line, headings and cells."""


class NoKeyError(PrefkitError):
    """A table has no column that says what its rows are about."""


@dataclass(frozen=True, slots=True, eq=False)
class Row:
    line: int
    cells: dict[str, str]
    """Every column that was asked for, blank where the row has none."""


class Table:
    """The rows under the header that has one of the columns ``keys``, read as they are asked for.

    ``columns`` maps each further column to its heading. ``max_gb`` is ``None`` for an order file, which has no flags.
    """

    def __init__(
        self,
        path: Path,
        columns: Mapping[str, str],
        encoding: str | None = None,
        max_gb: float | None = None,
        keys: Sequence[str] = ("pair_id",),
    ) -> None:
        self.path, self._encoding, self._max_gb = path.expanduser(), encoding, max_gb
        self._keys, self._wanted = keys, {**{key: key for key in keys}, **columns}
        self.found: set[str] = set()
        """The wanted columns that the file has, in the rows so far."""
        self.unread: dict[str, None] = {}
        """The other columns that hold anything, in the rows so far."""
        self._problems: list[tuple[int, str]] = []
        self._answered: dict[str, dict[str, int]] = defaultdict(dict)

    def __iter__(self) -> Iterator[Row]:
        header = None
        for line, headings, cells in self._rows():
            if not keyword("".join(cells)):
                continue
            if headings != header:
                header, positions = headings, self._positions(line, headings)
                self.found.update(positions)
                others = [i for i in range(len(headings)) if i not in positions.values()]
            if self.found.isdisjoint(self._keys):
                raise self._lacks_ids(headings)
            for i in others:
                if i < len(cells) and cells[i].strip() and len(self.unread) < _UNREAD_KEPT:
                    self.unread[headings[i].strip() or f"number {i + 1}"] = None
            given = {name: cells[i] for name, i in positions.items() if i < len(cells)}
            yield Row(line, dict.fromkeys(self._wanted, "") | given)
        if header is None:
            raise PrefkitError(f"{self.path} has no rows under its header.")

    def with_pair_ids(self, known: Collection[str], rows: Iterable[Row] | None = None) -> Iterator[tuple[str, Row]]:
        """Each row with its ``pair_id``. An unknown or repeated one is a problem for :meth:`check`."""
        for row in self if rows is None else rows:
            with self.checking(row):
                if not (pair_id := keyword(row.cells["pair_id"])):
                    raise PrefkitError("The row has no pair_id. Fill it in, or delete the row.")
                if pair_id not in known:
                    raise PrefkitError(f"The dataset has no pair_id {pair_id[:60]!r}. Is the file for another dataset?")
                self.answer_once("pair", pair_id, row)
                yield pair_id, row

    def answer_once(self, kind: str, key: str, row: Row) -> None:
        """Refuse a second row about one pair or episode, unless both rows name a worker and the workers differ."""
        lines, worker = self._answered[key], keyword(row.cells.get("worker", ""))
        if lines and (not worker or worker in lines or "" in lines):
            line = lines.get(worker, min(lines.values()))
            raise PrefkitError(f"This {kind} is already on line {line}. Keep one row for each {kind} and annotator.")
        lines[worker] = row.line

    @contextmanager
    def checking(self, row: Row) -> Iterator[None]:
        """Keep an error in the block for :meth:`check`. A file that is all wrong is not read to its end."""
        try:
            yield
        except PrefkitError as error:
            self._problems.append((row.line, str(error)))
            if len(self._problems) >= _PROBLEMS_SHOWN + _PROBLEMS_COUNTED:
                self.check()

    def check(self) -> None:
        """Raise one error for all the problems so far."""
        shown = [f"{self.path}, line {line}: {problem}" for line, problem in sorted(self._problems)[:_PROBLEMS_SHOWN]]
        if more := len(self._problems) - len(shown):
            shown.append(f"And {more} more." if more < _PROBLEMS_COUNTED else f"And at least {more} more.")
        if shown:
            raise PrefkitError("\n".join([*shown, "Nothing was written."]))

    def error(self, line: int, problem: str) -> PrefkitError:
        """The error for a problem that stops the reading."""
        return PrefkitError(f"{self.path}, line {line}: {problem}\nNothing was written.")

    def _rows(self) -> _Rows:
        path, allowed, has_flags = self.path, self._max_gb or limits.SHEET_GB, self._max_gb is not None
        try:
            size = path.stat().st_size
            if path.is_file() and zipfile.is_zipfile(path):
                with zipfile.ZipFile(path) as archive:
                    size = sum(member.file_size for member in archive.infolist())
            if size > allowed * 1e9:
                fix = f"Add {limits.raised_limit(size)}" if has_flags else "Give --order only the rows to ask about"
                raise PrefkitError(f"{path} has {size / 1e9:.3g} GB, and the limit is {allowed:g} GB. {fix}.")
            if path.suffix.lower() in (".xlsx", ".xlsm"):
                return self._workbook_rows()
            text = path.read_text(self._encoding or "utf-8").removeprefix("\ufeff")
        except OSError as error:
            raise PrefkitError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        except LookupError:
            raise PrefkitError(f"Unknown --encoding {self._encoding}. Try utf-16, cp1252, cp1251 or gbk.") from None
        except UnicodeError:
            text = None
        if text is None or "\0" in text:
            fix = ", or name its encoding, as in --encoding cp1252 or --encoding utf-16" if has_flags else ""
            raise PrefkitError(f"{path} is not {self._encoding or 'UTF-8'} text. Save it as .xlsx or CSV UTF-8{fix}.")
        if (lines := text.count("\n")) > limits.SHEET_LINES:
            raise PrefkitError(f"{path} has {lines:,} lines, and the limit is {limits.SHEET_LINES:,}. Split it.")
        return self._json_rows(text) if _JSON.match(text) else self._csv_rows(text)

    def _json_rows(self, text: str) -> _Rows:
        """From objects that follow each other, or are in one array."""
        decoder, opening = json.JSONDecoder(object_pairs_hook=tuple), re.match(r"\s*\[", text)
        line, start, end = 1, 0, opening.end() if opening else 0
        while (gap := _BETWEEN_OBJECTS.match(text, end)) and gap.end() < len(text):
            line, start = line + text.count("\n", start, gap.end()), gap.end()
            if opening and text[start] == "]":
                opening, end = None, start + 1
                continue
            for most in (_USUAL_ROW, limits.SHEET_ROW):  # The parser is never given more than a row's limit.
                try:
                    record, size = decoder.raw_decode(text[start : start + most])
                    break
                except (ValueError, RecursionError):
                    record = None
            if not isinstance(record, tuple):
                problem = f"This is not a JSON object, or is past the limit of {limits.SHEET_ROW:,} characters."
                raise self.error(line, f"{problem} Write one object on each line, or an array of them.")
            headings, end = [key for key, _ in record], start + size
            if nested := {i for i, (_, value) in enumerate(record) if value and isinstance(value, list | tuple)}:
                for name, i in self._positions(line, headings).items():
                    if i in nested and name in ("choice", "reason", "grade", "success"):
                        raise self.error(line, f"The {name} is a list or an object. Write it as a string.")
            yield line, headings, [_as_cell(value) for _, value in record]
        if opening:
            raise self.error(line, "The array does not end. Was the file cut short?")

    def _csv_rows(self, text: str) -> _Rows:
        """The separator is the one with which a line near the top makes the best header."""
        lines = list(islice(_LINE.finditer(text), _TITLE_LINES))
        readings: dict[str, list[_Record]] = {mark: [] for mark in ",\t;|"}
        for number, line in enumerate(lines, 1):
            start = text[line.start() : min(line.end(), line.start() + _HEADER_LENGTH)]
            for mark, reading in readings.items():
                reading.append((number, next(csv.reader([start], delimiter=mark, skipinitialspace=True))))
        mark = max(readings, key=lambda mark: max(map(self._fit, readings[mark]), default=0))
        first, header = self._header(readings[mark])
        width = max(i for i, name in enumerate(header) if name.strip()) + 1
        for number, cells in _below(header, self._csv_records(text, lines[first - 1].end(), mark)):
            if "".join(cells[width:]):
                problem = f"The row has more cells than the header's {width}. Put quotes around text with {mark!r}."
                raise self.error(number, problem)
            yield number, header, cells

    def _csv_records(self, text: str, start: int, separator: str) -> Iterator[_Record]:
        """The records from position ``start``. A stray quote is an error, since it would swallow rows."""
        mark, offset, size = re.escape(separator), text.count("\n", 0, start), 0
        padded = re.compile(rf'((?:^|{mark}) *+"(?:[^"]++|"")*+(?:"|\Z)) *+(?={mark}|$)')

        def lines() -> Iterator[str]:
            nonlocal size
            for match in _LINE.finditer(text, start):
                opened = '"' if size else ""  # A record goes on to another line only within quotes.
                if (size := size + match.end() - match.start()) > limits.SHEET_ROW:
                    raise self.error(number, f"The row is over {limits.SHEET_ROW:,} characters. Check its quotes.")
                line = opened + match[0]
                yield (padded.sub(r"\1", line) if '" ' in line else line).removeprefix(opened)

        csv.field_size_limit(max(csv.field_size_limit(), limits.SHEET_ROW))
        reader, number = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True), offset + 1
        try:
            for cells in reader:
                yield number, cells
                number, size = offset + reader.line_num + 1, 0
        except csv.Error as error:
            problem = f'The row cannot be read ({error}). Put the cell in quotes, and double each " inside it.'
            raise self.error(number, problem) from None

    def _workbook_rows(self) -> _Rows:
        """From the one tab that has such a table. A formula is read as the value that was saved with it."""
        import openpyxl
        from openpyxl.utils.escape import unescape

        path, tabs = self.path, dict[str, list[_Record]]()
        try:
            with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # They are about styles.
                for tab in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                    tab.reset_dimensions()  # Some programs record too few rows.
                    values = ([unescape(_as_cell(value)) for value in row] for row in tab.values)
                    tabs[tab.title] = [(number, cells) for number, cells in enumerate(values, start=1) if any(cells)]
        except Exception as error:
            raise PrefkitError(f"{path} is not an .xlsx workbook ({brief(error)}). Save it again, or as CSV.") from None
        fitting = [name for name, rows in tabs.items() if any(map(self._fit, rows[:_TITLE_LINES]))]
        if len(fitting) > 1:
            raise PrefkitError(f"The tabs {', '.join(fitting)} of {path} each have a table of answers. Keep one.")
        rows = tabs[fitting[0]] if fitting else next(iter(tabs.values()), [])
        first, header = self._header(rows[:_TITLE_LINES])
        header = header + [""] * (max(len(cells) for _, cells in rows) - len(header))
        return ((line, header, cells) for line, cells in _below(header, rows) if line > first)

    def _fit(self, record: _Record) -> int:
        """How many wanted columns a record has as a header."""
        found = self._positions(*record) if _KEY_WORDS.search(_plain("".join(record[1]))) else {}
        return 0 if found.keys().isdisjoint(self._keys) else len(found)

    def _header(self, top: Sequence[_Record]) -> _Record:
        if not top or not self._fit(header := max(top, key=self._fit)):
            raise self._lacks_ids(top[0][1] if top else [])
        keys = [i for name, i in self._positions(*header).items() if name in self._keys and name != "pair_id"]
        for line, cells in top:  # Sorting a whole sheet moves its header down, and what is above is then no title.
            names_episode = any(EPISODE.fullmatch(keyword(cells[i])) for i in keys if i < len(cells))
            if line < header[0] and (names_episode or PAIR_ID.search(" ".join(cells))):
                raise self.error(line, f"This row is above the header, which is on line {header[0]}. Move that up.")
        return header

    def _lacks_ids(self, first: Sequence[str]) -> PrefkitError:
        start = f"It starts with {', '.join(first)[:100]!r}." if first else "It is empty."
        grades = "" if "pair_id" in self._keys else " A sheet of grades needs a column episode_index instead."
        return NoKeyError(f"{self.path} has no column pair_id. {start} Give the pairs' ids that heading.{grades}")

    def _positions(self, line: int, header: Sequence[str]) -> dict[str, int]:
        """Where each wanted column is. Under another heading it is taken only if there is no doubt."""
        positions, free = {}, dict(enumerate(map(_plain, header)))
        for name, heading in self._wanted.items():
            if len(found := [i for i in free if free[i] == _plain(heading)]) > 1:
                raise self.error(line, f"There are {len(found)} columns named {heading}. Keep one.")
            for pattern in _ALSO_HEADED.get(heading, ()):
                found = found or [i for i in free if re.fullmatch(pattern, free[i])]
            if len(found) == 1:
                positions[name] = found[0]
                del free[found[0]]
        return positions


def _below(header: Sequence[str], rows: Iterable[_Record]) -> Iterator[_Record]:
    """The records with their cells as they were typed, and without the header, which joined files repeat."""
    plain = list(map(_plain, header))
    for line, cells in rows:
        if len(cells) != len(plain) or not all(map(str.__eq__, map(_plain, cells), plain)):
            yield line, [unescape_cell(cell.strip()) for cell in cells]


def _as_cell(value: object) -> str:
    """pandas writes a missing value as NaN, and a whole number beside one as 7.0."""
    if isinstance(value, float):
        return "" if value != value else str(value).removesuffix(".0")
    return "" if value in (None, [], ()) else str(value)


def keyword(cell: str) -> str:
    """A cell that holds an id or a fixed word, without what a spreadsheet may have added."""
    if not cell.isascii():  # An input method for Chinese or Japanese types full-width letters.
        cell = unicodedata.normalize("NFKC", cell).translate(_INVISIBLE)
    return cell.strip().strip("'\"\x1a").strip().casefold()


def _plain(heading: str) -> str:
    """``Pair ID``, ``pair-id`` and ``pairId`` are all ``pairid``."""
    return re.sub(r"[\W_]+", "", heading.casefold())
