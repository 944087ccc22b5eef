"""A file's CSV records, JSON objects or worksheet rows, each with the line that it starts on, and their problems."""

import csv
import json
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from data_cards.base import limits
from data_cards.base.errors import PrefkitError, brief

Record = tuple[int, list[str]]
LINE = re.compile(r".+\n?|\n")
_LONG_ROW = f"The row is over the limit of {limits.SHEET_ROW:,} characters. Check its quotes and line ends."
_BETWEEN_OBJECTS = re.compile(r"[\s,]*+")
_USUAL_ROW = 4096
_SHOWN, _COUNTED = 10, 1000


class Problems:
    """Gathers a file's problems into one error. A file that is all wrong is not read to its end."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._found: list[tuple[int, str]] = []

    def add(self, line: int, problem: str) -> None:
        self._found.append((line, problem))
        if len(self._found) >= _SHOWN + _COUNTED:
            self.check()

    def check(self) -> None:
        if not self._found:
            return
        shown = [f"{self._path}, line {line}: {problem}" for line, problem in sorted(self._found)[:_SHOWN]]
        if more := len(self._found) - len(shown):
            shown.append(f"And {more} more." if more < _COUNTED else f"And at least {more} more.")
        raise PrefkitError("\n".join([*shown, "Nothing was written."]))


def refuse(path: Path, line: int, problem: str) -> PrefkitError:
    """The error for a problem that stops the reading."""
    return PrefkitError(f"{path}, line {line}: {problem}\nNothing was written.")


def some_lines(lines: Sequence[int]) -> str:
    return f"line {lines[0]}" + (f" and {len(lines) - 1} more" if lines[1:] else "")


def read_text(path: Path, encoding: str | None, fix: str) -> str:
    """The text, with ``\\n`` ending each line. ``fix`` is what to do if it is in another encoding."""
    try:
        text = path.read_text(encoding or "utf-8").removeprefix("\ufeff")
    except LookupError:
        raise PrefkitError(
            f"There is no --encoding {encoding}. Name one such as utf-16, cp1252, cp1251 or gbk."
        ) from None
    except UnicodeError:
        text = None
    if text is None or "\0" in text:
        raise PrefkitError(f"{path} is not {encoding or 'UTF-8'} text. {fix}")
    if (lines := text.count("\n")) > limits.SHEET_LINES:
        raise PrefkitError(f"{path} has {lines:,} lines, and the limit is {limits.SHEET_LINES:,}. Split it.")
    return text


def csv_records(path: Path, text: str, start: int, separator: str) -> Iterator[Record]:
    """The records from position ``start``. A stray quote is an error, since it would swallow rows."""
    mark, offset, size = re.escape(separator), text.count("\n", 0, start), 0
    padded = re.compile(rf'((?:^|{mark}) *+"(?:[^"]++|"")*+(?:"|\Z)) *+(?={mark}|$)')

    def lines() -> Iterator[str]:
        nonlocal size
        for match in LINE.finditer(text, start):
            opened = '"' if size else ""  # A record goes on to another line only within quotes.
            if (size := size + match.end() - match.start()) > limits.SHEET_ROW:
                raise refuse(path, number, _LONG_ROW)
            line = opened + match[0]
            yield (padded.sub(r"\1", line) if '" ' in line else line).removeprefix(opened)

    csv.field_size_limit(max(csv.field_size_limit(), limits.SHEET_ROW))
    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True)
    number = offset + 1
    try:
        for cells in reader:
            yield number, cells
            number, size = offset + reader.line_num + 1, 0
    except csv.Error as error:
        problem = f'The row cannot be read ({error}). Put the cell in quotes, and double each " inside it.'
        raise refuse(path, number, problem) from None


def json_records(path: Path, text: str) -> Iterator[tuple[int, tuple[tuple[str, Any], ...]]]:
    """The keys and values of objects that follow each other, or are in one array."""
    decoder, opening = json.JSONDecoder(object_pairs_hook=tuple), re.match(r"\s*\[", text)
    number, start, end = 1, 0, opening.end() if opening else 0
    while (gap := _BETWEEN_OBJECTS.match(text, end)) and gap.end() < len(text):
        number, start = number + text.count("\n", start, gap.end()), gap.end()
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
            raise refuse(path, number, f"{problem} Write one on each line, or an array of them.")
        yield number, record
        end = start + size
    if opening:
        raise refuse(path, number, "The array does not end. Was the file cut short?")


def unpacked_size(path: Path) -> int:
    """The bytes that reading the file would go through."""
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def worksheets(path: Path) -> dict[str, list[Record]]:
    """The rows of each tab of an ``.xlsx`` workbook. A formula is read as the value that was saved with it."""
    import openpyxl
    from openpyxl.utils.escape import unescape

    tabs: dict[str, list[Record]] = {}
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # They are about styles.
            for tab in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                tab.reset_dimensions()  # Some programs record too few rows.
                rows = ([unescape(as_cell(value)) for value in row] for row in tab.values)
                tabs[tab.title] = [(number, cells) for number, cells in enumerate(rows, start=1) if any(cells)]
    except Exception as error:
        raise PrefkitError(f"{path} is not an .xlsx workbook ({brief(error)}). Save it again, or as CSV.") from None
    return tabs


def as_cell(value: object) -> str:
    """pandas writes a missing value as NaN, and a whole number beside one as 7.0."""
    if isinstance(value, float):
        return "" if value != value else str(value).removesuffix(".0")
    return "" if value is None else str(value)
