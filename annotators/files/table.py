"""A sheet or an order file: CSV, TSV, JSON or ``.xlsx``, under any title, with its columns named in any style."""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from annotators.files import records
from annotators.files.records import Problems, Record, as_cell, refuse
from data_cards import PrefkitError
from data_cards.base import limits
from data_cards.base.text import unescape_cell

PAIR_ID = re.compile(r"\bp[0-9a-f]{19}\b", re.IGNORECASE)
EPISODE = re.compile(r"[0-9a-f]{20}|(?:(?:episode|ep|demo|traj)[ _-]?)?(\d{1,12})(?:[.,]0+)?", re.ASCII)
"""An episode's id, or its number in the first group."""
_KEY_WORDS = re.compile("pairid|ep|demo|sourceindex")
_JSON = re.compile(r"\s*+(\[\s*+\[|(\[\s*+)?\{)")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060"))
_TITLE_LINES, _HEADER_LENGTH, _UNREAD_KEPT = 100, 100_000, 1000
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


class NoKeyError(PrefkitError):
    """A table has no column that says what its rows are about."""


@dataclass(frozen=True, slots=True, eq=False)
class Row:
    line: int
    """Where the row starts in the file, from 1."""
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
        self._path, self._encoding, self._max_gb = path.expanduser(), encoding, max_gb
        self._keys, self._wanted = keys, {**{key: key for key in keys}, **columns}
        self.found: set[str] = set()
        """The wanted columns that the file has, in the rows so far."""
        self.unread: dict[str, None] = {}
        """The other columns that hold anything, in the rows so far."""

    def __iter__(self) -> Iterator[Row]:
        header = None
        for line, headings, cells in self._records():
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
            raise PrefkitError(f"{self._path} has no rows under its header.")

    def _records(self) -> Iterator[tuple[int, list[str], list[str]]]:
        """Each row's line, headings and cells."""
        path, allowed, has_flags = self._path, self._max_gb or limits.SHEET_GB, self._max_gb is not None
        try:
            if (size := records.unpacked_size(path)) > allowed * 1e9:
                fix = f"Add {limits.raised_limit(size)}" if has_flags else "Give --order only the rows to ask about"
                raise PrefkitError(f"{path} has {size / 1e9:.3g} GB, and the limit is {allowed:g} GB. {fix}.")
            if path.suffix.lower() in (".xlsx", ".xlsm"):
                return self._workbook_records()
            fix = ", or name its encoding, as in --encoding cp1252 or --encoding utf-16." if has_flags else "."
            text = records.read_text(path, self._encoding, f"Save it as .xlsx or CSV UTF-8{fix}")
        except OSError as error:
            raise PrefkitError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        return self._json_records(text) if _JSON.match(text) else self._csv_records(text)

    def _json_records(self, text: str) -> Iterator[tuple[int, list[str], list[str]]]:
        for line, record in records.json_records(self._path, text):
            headings = [key for key, _ in record]
            if nested := {i for i, (_, value) in enumerate(record) if value and isinstance(value, list | tuple)}:
                for name, i in self._positions(line, headings).items():
                    if i in nested and name in ("choice", "reason", "grade", "success"):
                        raise refuse(self._path, line, f"The {name} is a list or an object. Write it as a string.")
            yield line, headings, [as_cell(value) if value not in ([], ()) else "" for _, value in record]

    def _csv_records(self, text: str) -> Iterator[tuple[int, list[str], list[str]]]:
        lines = list(islice(records.LINE.finditer(text), _TITLE_LINES))
        starts = [text[line.start() : min(line.end(), line.start() + _HEADER_LENGTH)] for line in lines]
        readings = {
            mark: [
                (n, next(csv.reader([line], delimiter=mark, skipinitialspace=True))) for n, line in enumerate(starts, 1)
            ]
            for mark in ",\t;|"
        }
        mark = max(readings, key=lambda mark: max(map(self._fit, readings[mark]), default=0))
        first, header = self._header(readings[mark])
        width = max(i for i, name in enumerate(header) if name.strip()) + 1
        for line, cells in _below(header, records.csv_records(self._path, text, lines[first - 1].end(), mark)):
            if "".join(cells[width:]):
                problem = f"There are more cells than the header's {width}. Put quotes around text with {mark!r}."
                raise refuse(self._path, line, problem)
            yield line, header, cells

    def _workbook_records(self) -> Iterator[tuple[int, list[str], list[str]]]:
        tabs = records.worksheets(self._path)
        fitting = [name for name, rows in tabs.items() if any(map(self._fit, rows[:_TITLE_LINES]))]
        if len(fitting) > 1:
            raise PrefkitError(f"The tabs {', '.join(fitting)} of {self._path} each have such a table. Keep one.")
        rows = tabs[fitting[0]] if fitting else next(iter(tabs.values()), [])
        first, header = self._header(rows[:_TITLE_LINES])
        header = header + [""] * (max(len(cells) for _, cells in rows) - len(header))
        return ((line, header, cells) for line, cells in _below(header, rows) if line > first)

    def _fit(self, record: Record) -> int:
        """How many wanted columns a record has as a header."""
        found = self._positions(*record) if _KEY_WORDS.search(_plain("".join(record[1]))) else {}
        return 0 if found.keys().isdisjoint(self._keys) else len(found)

    def _header(self, top: Sequence[Record]) -> Record:
        if not top or not self._fit(header := max(top, key=self._fit)):
            raise self._lacks_ids(top[0][1] if top else [])
        keys = [i for name, i in self._positions(*header).items() if name in self._keys and name != "pair_id"]
        for line, cells in top:  # Sorting a whole sheet moves its header down, and what is above is then no title.
            names_episode = any(EPISODE.fullmatch(keyword(cells[i])) for i in keys if i < len(cells))
            if line < header[0] and (names_episode or PAIR_ID.search(" ".join(cells))):
                raise refuse(self._path, line, f"This row stands above the header, on line {header[0]}. Move that up.")
        return header

    def _lacks_ids(self, first: Sequence[str]) -> PrefkitError:
        start = f"It starts with {', '.join(first)[:100]!r}." if first else "It is empty."
        fix = "Give that heading to the pairs' ids"
        if "pair_id" not in self._keys:
            fix += ", or for grades give episode_index to the episodes' numbers"
        return NoKeyError(f"{self._path} has no column pair_id. {start} {fix}.")

    def _positions(self, line: int, header: Sequence[str]) -> dict[str, int]:
        """Where each wanted column is. Under another heading it is taken only if there is no doubt."""
        positions, free = {}, dict(enumerate(map(_plain, header)))
        for name, heading in self._wanted.items():
            if len(found := [i for i in free if free[i] == _plain(heading)]) > 1:
                raise refuse(self._path, line, f"There are {len(found)} columns named {heading}. Keep one.")
            for pattern in _ALSO_HEADED.get(heading, ()):
                found = found or [i for i in free if re.fullmatch(pattern, free[i])]
            if len(found) == 1:
                positions[name] = found[0]
                del free[found[0]]
        return positions


def _below(header: Sequence[str], rows: Iterable[Record]) -> Iterator[Record]:
    """The records with their cells as they were typed, and without the header, which joined files repeat."""
    plain = list(map(_plain, header))
    for line, cells in rows:
        if len(cells) != len(plain) or not all(map(str.__eq__, map(_plain, cells), plain)):
            yield line, [unescape_cell(cell.strip()) for cell in cells]


def keyword(cell: str) -> str:
    """A cell that holds an id or a fixed word, without what a spreadsheet may have added."""
    if not cell.isascii():  # An input method for Chinese or Japanese types full-width letters.
        cell = unicodedata.normalize("NFKC", cell).translate(_INVISIBLE)
    return cell.strip().strip("'\"\x1a").strip().casefold()


def _plain(heading: str) -> str:
    """``Pair ID``, ``pair-id`` and ``pairId`` are all ``pairid``."""
    return re.sub(r"[\W_]+", "", heading.casefold())


def with_pair_ids(rows: Iterable[Row], known: Collection[str], problems: Problems) -> Iterator[tuple[str, Row]]:
    """Each row with its ``pair_id``. One that is unknown, or that its worker answered already, goes to ``problems``."""
    seen: dict[str, dict[str, int]] = defaultdict(dict)
    for row in rows:
        pair_id, worker = keyword(row.cells["pair_id"]), keyword(row.cells.get("worker", ""))
        if not pair_id:
            problems.add(row.line, "There is no pair_id. Fill it in, or delete the row.")
        elif pair_id not in known:
            problems.add(row.line, f"The dataset has no pair_id {pair_id[:60]!r}. Is the file for another dataset?")
        elif line := earlier_line(seen[pair_id], worker, row.line):
            fix = "Keep one row for each pair, or for each pair and WorkerId."
            problems.add(row.line, f"The pair_id {pair_id} is already on line {line}. {fix}")
        else:
            yield pair_id, row


def earlier_line(lines: dict[str, int], worker: str, line: int) -> int | None:
    """Where ``worker`` may have answered a question before. If nowhere, ``line`` joins that question's ``lines``."""
    if lines and (not worker or worker in lines or "" in lines):
        return lines.get(worker, min(lines.values()))
    lines[worker] = line
    return None


def read_order(path: Path, known: Collection[str]) -> list[str]:
    """The ``pair_id`` column of a table, from the top."""
    problems = Problems(path)
    ids = [pair_id for pair_id, _ in with_pair_ids(Table(path, {}), known, problems)]
    problems.check()
    return ids
