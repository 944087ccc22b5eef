"""Reading a table as people save it: CSV, TSV or JSON, under any title, with its columns named in any style."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from annotators.files.problems import refuse
from annotators.files.records import LINE, csv_records, json_records
from annotators.files.text import read_text
from data_cards.base.errors import PrefkitError
from data_cards.base.spreadsheet import unescape_cell

_SEPARATORS = ",\t;| "
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060"))
_JSON = re.compile(r'\s*+(\[\s*+\[\s*+["\[{]|(\[\s*+)?\{\s*+("|$))')
_PAIR_ID = re.compile(r"\bp[0-9a-f]{19}\b", re.IGNORECASE)
_TITLE_LINES, _HEADER_LENGTH = 100, 100_000
_UNREAD_KEPT = 1000
_ALSO_NAMED = {
    "pair_id": re.compile(r"(input|answer)pairid"),
    "choice": re.compile(r"(answer|your)choice"),
    "reason": re.compile(r"(answer|your)?reason(s|ing|text)?(optional)?"),
}
"""What forms and crowd services make of a column's name. ``Input.reason`` was shown, not given, so it is not here."""


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    """Where the row starts in the file, from 1."""
    cells: dict[str, str]
    """Every column that was asked for, blank where the row has none."""


class Table:
    """The rows under the header that names the ``required`` columns, read as they are asked for.

    ``names`` gives the file's own name for a column. ``max_gb`` is the value of a flag that moves the size limit.
    """

    def __init__(
        self,
        path: Path,
        required: Sequence[str],
        optional: Sequence[str] = (),
        *,
        names: Mapping[str, str] | None = None,
        encoding: str | None = None,
        max_gb: float | None = None,
    ) -> None:
        self._path, self._required, self._encoding, self._max_gb = path, required, encoding, max_gb
        self._wanted = {name: name for name in (*required, *optional)} | dict(names or {})
        self.found: set[str] = set()
        """The wanted columns that the file has, in the rows so far."""
        self.unread: dict[str, None] = {}
        """The other columns that hold anything, in the rows so far."""

    def __iter__(self) -> Iterator[Row]:
        text = read_text(self._path, self._encoding, self._max_gb)
        top = list(islice(LINE.finditer(text), _TITLE_LINES))
        # A title may stand above JSON too. It is told from a table's header by naming no column.
        key = _column(self._required[0])
        first = next((m for m in top if _JSON.match(text, m.start()) or key in _column(_start_of(m))), None)
        if first and _JSON.match(text, first.start()):
            self._check_title(top[: top.index(first)])
            rows = self._json_rows(text, first.start())
        else:
            rows = self._delimited_rows(text, top)
        if (row := next(rows, None)) is None:
            raise PrefkitError(f"{self._path} has no rows under its header.")
        yield row
        yield from rows

    def _check_title(self, lines: Sequence[re.Match[str]]) -> None:
        """Sorting a whole sheet moves its header down, and the rows above it must not pass for a title."""
        for number, line in enumerate(lines, start=1):
            if _PAIR_ID.search(_start_of(line)):
                problem = f"This pair stands above the header, on line {len(lines) + 1}. Move that up."
                raise refuse(self._path, number, problem)

    def _positions(self, line: int, header: Sequence[str]) -> dict[str, int]:
        """Where each wanted column is. Under another name it is taken only if there is no doubt."""
        positions, columns = {}, list(map(_column, header))
        for name, own in self._wanted.items():
            plain = _column(own)
            found = [i for i, column in enumerate(columns) if column == plain]
            found = found or [i for i, column in enumerate(columns) if column == plain + "s"]
            if len(found) > 1:
                raise refuse(self._path, line, f"There are {len(found)} columns named {own}. Keep one.")
            if not found and (pattern := _ALSO_NAMED.get(own)):
                found = [i for i, column in enumerate(columns) if pattern.fullmatch(column)]
            if len(found) == 1:
                positions[name] = found[0]
        return positions

    def _row(self, line: int, header: Sequence[str], positions: Mapping[str, int], cells: Sequence[str]) -> Row:
        self.found.update(positions)
        read = set(positions.values())
        for i, (name, cell) in enumerate(zip(header, cells, strict=False)):
            if i not in read and cell.strip() and len(self.unread) < _UNREAD_KEPT:
                self.unread[name.strip() or f"number {i + 1}"] = None
        found = {name: cells[i] for name, i in positions.items() if i < len(cells)}
        return Row(line, dict.fromkeys(self._wanted, "") | found)

    def _json_rows(self, text: str, start: int) -> Iterator[Row]:
        header: list[str] = []
        positions: dict[str, int] = {}
        for number, record in json_records(self._path, text, start):
            if header != (header := [key for key, _ in record]):
                positions = self._positions(number, header)
            for name, position in positions.items():
                if name in (*self._required, "reason") and isinstance(record[position][1], list | tuple):
                    raise refuse(self._path, number, f"The {name} is a list or an object. Write it as a string.")
            # pandas writes a missing value as NaN.
            cells = ["" if value is None or value != value else str(value) for _, value in record]
            if any(str(value or "").strip() for _, value in record):
                yield self._row(number, header, positions, cells)

    def _delimited_rows(self, text: str, top: Sequence[re.Match[str]]) -> Iterator[Row]:
        first, separator, header = self._find_header(top)
        self._check_title(top[: first - 1])
        positions, columns = self._positions(first, header), list(map(_column, header))
        width = max(i for i, name in enumerate(header) if name.strip()) + 1
        for number, cells in csv_records(self._path, text, top[first - 1].end(), separator):
            repeats_header = len(cells) == len(columns) and all(map(str.__eq__, map(_column, cells), columns))
            if repeats_header or not keyword("".join(cells)):
                continue
            if "".join(cells[width:]).strip():
                problem = f"There are more cells than the header's {width}. Put quotes around text with {separator!r}."
                raise refuse(self._path, number, problem)
            yield self._row(number, header, positions, [unescape_cell(cell.strip()) for cell in cells[:width]])

    def _find_header(self, top: Sequence[re.Match[str]]) -> tuple[int, str, list[str]]:
        """The header's line, its separator and its cells."""
        nearest: tuple[int, list[str]] | None = None
        for number, line in enumerate(map(_start_of, top), start=1):
            if not any(_column(name) in _column(line) for name in self._wanted.values()):
                continue
            for separator in _SEPARATORS:
                # NumPy's savetxt starts its header with "# ".
                header = next(csv.reader([line.removeprefix("# ")], delimiter=separator, skipinitialspace=True), [])
                found = self._positions(number, header)
                # Split at spaces, a title such as "choice by pair_id" would pass for the header.
                if separator == " " and len(found) < sum(bool(cell.strip()) for cell in header):
                    continue
                if all(name in found for name in self._required):
                    return number, separator, header
                if found and nearest is None:
                    nearest = number, [name for name in self._required if name not in found]
        if nearest:
            raise refuse(self._path, nearest[0], f"The header has no column {nearest[1][0]}. Add it, or rename one.")
        raise PrefkitError(
            f"{self._path} has no header. Start it with the line {','.join(self._required)}, "
            "or write one JSON object on each line."
        )


def keyword(cell: str) -> str:
    """A cell that holds an id or a fixed word, without what a spreadsheet may have added."""
    return cell.translate(_INVISIBLE).strip().strip("'\"").strip().casefold()


def _start_of(line: re.Match[str]) -> str:
    return line.string[line.start() : min(line.end(), line.start() + _HEADER_LENGTH)]


def _column(name: str) -> str:
    """``Pair ID``, ``pair-id`` and ``pairId`` are all ``pairid``."""
    return re.sub(r"[\W_]+", "", name.casefold())
