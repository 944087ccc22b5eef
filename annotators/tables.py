"""Reading a table as people save it: CSV, TSV or JSON Lines, in any usual encoding, under any title."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from data_cards.console import notice
from data_cards.errors import PrefkitError
from data_cards.spreadsheet import unescape_cell

_SEPARATORS = ",\t;| "
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060"))
_JSON = re.compile(r'\s*(\[\s*)?\{\s*("|$)')
_PAIR_ID = re.compile(r"\bp[0-9a-f]{19}\b", re.IGNORECASE)
_PROBLEMS_SHOWN = 10


@dataclass(frozen=True)
class Row:
    line: int
    """Where the row starts in the file, from 1."""
    cells: dict[str, str]
    """Every column that was asked for, blank where the row has none."""


def read_rows(
    path: Path, required: Sequence[str], optional: Sequence[str] = (), encoding: str | None = None
) -> list[Row]:
    """The rows under the header that names the ``required`` columns. Empty rows and other columns are left out."""
    text = _decode(path, encoding).lstrip("\ufeff").rstrip("\x1a")
    lines = io.StringIO(text, newline=None).readlines()
    # A title may stand above JSON Lines too. It is told from a table's header by naming no column.
    first = next((i for i, line in enumerate(lines) if _JSON.match(line) or _column(required[0]) in _column(line)), 0)
    if is_json := bool(lines and _JSON.match(lines[first])):
        _check_title(path, lines[:first])
        lines[:first] = [""] * first
    read = _json_rows if is_json else _delimited_rows
    rows = list(read(path, lines, required, [*required, *optional]))
    if not rows:
        raise PrefkitError(f"{path} has no rows under its header.")
    return rows


def keyword(cell: str) -> str:
    """A cell that holds an id or a fixed word, without what a spreadsheet may have added."""
    return cell.translate(_INVISIBLE).strip().strip("'\"").strip().casefold()


def refuse(path: Path, problems: Sequence[tuple[int, str]]) -> PrefkitError:
    """One error for the problems of a file, each with its line."""
    shown = [f"{path}, line {line}: {problem}" for line, problem in problems[:_PROBLEMS_SHOWN]]
    if len(problems) > len(shown):
        shown.append(f"And {len(problems) - len(shown)} more.")
    return PrefkitError("\n".join([*shown, "Nothing was written."]))


def _check_title(path: Path, lines: Sequence[str]) -> None:
    """Sorting a whole sheet moves its header down, and the rows above it must not pass for a title."""
    for number, line in enumerate(lines, start=1):
        if _PAIR_ID.search(line):
            raise refuse(
                path, [(number, f"This pair stands above the header, on line {len(lines) + 1}. Move that up.")]
            )


def _decode(path: Path, encoding: str | None) -> str:
    try:
        content = path.expanduser().read_bytes()
    except OSError as error:
        raise PrefkitError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b")):
        raise PrefkitError(f"{path} is a workbook or another binary file. Save it as CSV (UTF-8).")
    encoding = encoding or next((name for mark, name in _MARKS.items() if content.startswith(mark)), None)
    if encoding is None and content.count(0) > len(content) / 4:
        encoding = "utf-16-le" if content[1::2].count(0) > content[::2].count(0) else "utf-16-be"
    try:
        return content.decode(encoding or "utf-8")
    except LookupError:
        raise PrefkitError(f"Unknown encoding {encoding!r}. Use a name such as utf-8, cp1251 or shift-jis.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
    fix = "Save it as UTF-8, or name its encoding with --encoding."
    # Windows-1252 decodes nearly anything, so it is assumed only where the result reads as Western text:
    # not where UTF-8 is mixed in, nor where whole words are accented letters, as Cyrillic or Japanese would be.
    foreign = re.search(rb"[\x80-\xff]{3}|[\xc2\xc3][\x80-\xbf]|[\x81\x8d\x8f\x90\x9d]", content)
    if encoding is not None or foreign:
        raise refuse(path, [(line, f"This is not {encoding or 'UTF-8'} text. {fix}")])
    text = content.decode("cp1252")
    sample = text.split("\n")[line - 1].strip()[-80:]
    notice(f"{path} is not UTF-8, and was read as Windows-1252: line {line} ends {sample!r}. Is that wrong? {fix}")
    return text


def _column(name: str) -> str:
    """``Pair ID``, ``pair-id`` and ``pairId`` are all ``pairid``."""
    return re.sub(r"[\W_]", "", name.casefold())


def _positions(path: Path, line: int, header: Sequence[str], wanted: Sequence[str]) -> dict[str, int]:
    """Where each wanted column is. An optional one may be in the plural, so that it is not lost unseen."""
    positions = {}
    for name in wanted:
        found = [i for i, cell in enumerate(header) if _column(cell) == _column(name)]
        found = found or [i for i, cell in enumerate(header) if _column(cell) == _column(name) + "s"]
        if len(found) > 1:
            raise refuse(path, [(line, f"There are {len(found)} columns named {name}. Keep one.")])
        if found:
            positions[name] = found[0]
    return positions


def _json_rows(path: Path, lines: list[str], required: Sequence[str], wanted: Sequence[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line, object_pairs_hook=tuple)
        except ValueError:
            record = None
        if not isinstance(record, tuple):
            raise refuse(path, [(number, "This is not a JSON object. Write one on each line, with no commas between.")])
        cells = dict.fromkeys(wanted, "")
        for name, position in _positions(path, number, [key for key, _ in record], wanted).items():
            value = record[position][1]
            if isinstance(value, list | tuple):
                raise refuse(path, [(number, f"The {name} is a list or an object. Write it as a string.")])
            # pandas writes a missing value as NaN.
            cells[name] = "" if value is None or value != value else str(value)
        if any(str(value or "").strip() for _, value in record):
            yield Row(number, cells)


def _delimited_rows(path: Path, lines: list[str], required: Sequence[str], wanted: Sequence[str]) -> Iterator[Row]:
    first, separator, header = _find_header(path, lines, required, wanted)
    _check_title(path, lines[: first - 1])
    positions = _positions(path, first, header, wanted)
    width = max(i for i, name in enumerate(header) if name.strip()) + 1
    for number, cells in _records(path, lines[first:], separator, first):
        if not any(map(keyword, cells)) or list(map(_column, cells)) == list(map(_column, header)):
            continue
        if any(cell.strip() for cell in cells[width:]):
            problem = f"There are more cells than the header's {width}. Put quotes around text with {separator!r}."
            raise refuse(path, [(number, problem)])
        found = {name: unescape_cell(cells[i].strip()) for name, i in positions.items() if i < len(cells)}
        yield Row(number, dict.fromkeys(wanted, "") | found)


def _find_header(
    path: Path, lines: list[str], required: Sequence[str], wanted: Sequence[str]
) -> tuple[int, str, list[str]]:
    """The header's line, its separator and its cells."""
    nearest: tuple[int, list[str]] | None = None
    for number, line in enumerate(lines[:100], start=1):
        for separator in _SEPARATORS:
            header = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
            found = _positions(path, number, header, wanted)
            # Split at spaces, a title such as "choice by pair_id" would pass for the header.
            if separator == " " and len(found) < sum(bool(cell.strip()) for cell in header):
                continue
            if all(name in found for name in required):
                return number, separator, header
            if found and nearest is None:
                nearest = number, [name for name in required if name not in found]
    if nearest:
        raise refuse(path, [(nearest[0], f"The header has no column {nearest[1][0]}. Add it, or rename one.")])
    raise PrefkitError(
        f"{path} has no header. Start it with the line {','.join(required)}, or write one JSON object on each line."
    )


def _records(path: Path, lines: list[str], separator: str, offset: int) -> Iterator[tuple[int, list[str]]]:
    """Each record with the line that it starts on. A stray quote is an error, since it would swallow rows."""
    mark = re.escape(separator)
    padded = re.compile(rf'((?:^|{mark}) *"(?:[^"]|"")*") *(?={mark}|$)', re.MULTILINE)
    text = "".join(lines) if separator == " " else padded.sub(r"\1", "".join(lines))
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        number = offset + reader.line_num + 1
        try:
            yield number, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = f'The row cannot be read ({error}). Put the cell in quotes, and double each " inside it.'
            raise refuse(path, [(number, problem)]) from None
