"""Splitting text into CSV records or JSON objects, one at a time, each with the line that it starts on."""

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from annotators.files.problems import LONG_ROW, refuse
from data_cards.base import limits

LINE = re.compile(r".+\n?|\n")
_TO_BRACKET = re.compile(r'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")*+([\[\]{}])')
_ARRAY = re.compile(r"\s*\[")
_AFTER_COMMAS = re.compile(r"[^\s,]")
_NO_OBJECT = "This is not a JSON object. Write one on each line, or an array of them."


def csv_records(path: Path, text: str, start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The records from position ``start``. A stray quote is an error, since it would swallow rows."""
    mark, offset, size = re.escape(separator), text.count("\n", 0, start), 0
    padded = re.compile(rf'((?:^|{mark}) *+"(?:[^"]++|"")*+(?:"|\Z)) *+(?={mark}|$)')

    def lines() -> Iterator[str]:
        nonlocal size
        for match in LINE.finditer(text, start):
            opened = '"' * bool(size)  # A record goes on to another line only within quotes.
            if (size := size + match.end() - match.start()) > limits.SHEET_ROW:
                raise refuse(path, number, LONG_ROW)
            line = match[0]
            yield (
                padded.sub(r"\1", opened + line)[len(opened) :] if '" ' in opened + line and separator != " " else line
            )

    csv.field_size_limit(max(csv.field_size_limit(), limits.SHEET_ROW))
    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        number, size = offset + reader.line_num + 1, 0
        try:
            if cells := next(reader):
                yield number, cells
        except StopIteration:
            return
        except csv.Error as error:
            problem = f'The row cannot be read ({error}). Put the cell in quotes, and double each " inside it.'
            raise refuse(path, number, problem) from None


def json_records(path: Path, text: str, start: int) -> Iterator[tuple[int, tuple[tuple[str, Any], ...]]]:
    """The keys and values of the objects from position ``start``, which follow each other or are in one array."""
    in_array = bool(opening := _ARRAY.match(text, start))
    number, counted, start = 1, 0, opening.end() if opening else start
    while found := _AFTER_COMMAS.search(text, start):
        start = found.start()
        number, counted = number + text.count("\n", counted, start), start
        if in_array and found[0] == "]":
            start, in_array = start + 1, False
            continue
        end = _object_end(path, number, text, start)
        try:
            record = json.loads(text[start:end], object_pairs_hook=tuple)
        except ValueError:
            record = None
        if not isinstance(record, tuple):
            raise refuse(path, number, _NO_OBJECT)
        yield number, record
        start = end
    if in_array:
        raise refuse(path, number, "The array does not end. Was the file cut short?")


def _object_end(path: Path, number: int, text: str, start: int) -> int:
    """Where the brackets that open at ``start`` close, found before the parser spends memory on them."""
    depth, end, limit = 0, start, start + limits.SHEET_ROW
    while match := _TO_BRACKET.match(text, end, limit):
        depth, end = depth + (1 if match[1] in "[{" else -1), match.end()
        if depth > limits.NESTING:
            raise refuse(path, number, f"This JSON is nested deeper than the limit of {limits.NESTING} levels.")
        if depth <= 0:
            return end
    raise refuse(path, number, LONG_ROW if limit < len(text) else _NO_OBJECT)
