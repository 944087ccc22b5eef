"""Writing results as CSV files, in which users' text stays text."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from data_cards.base.errors import PrefkitError
from data_cards.base.files import check_writable, write_atomically
from data_cards.base.text import escape_cell


def check_replaceable(path: Path, header: Sequence[str], what: str, *others: Sequence[str]) -> None:
    """An earlier file with this header, or one of ``others``, is replaced. Anything else may be someone's answers."""
    ours = [[",".join(each).encode()] for each in (header, *others)]
    if path.is_dir() or (path.exists() and path.read_bytes().splitlines()[:1] not in [[], *ours]):
        raise PrefkitError(f"{path} exists, and is not {what}. Choose another --out.")
    check_writable(path.parent)


def write_sheet(path: Path, header: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    writer.writerows([_cell(value) for value in row] for row in rows)
    write_atomically(path, text.getvalue().encode())


def _cell(value: str | float | None) -> str | float | None:
    if isinstance(value, str):
        return escape_cell(value)
    return f"{value:.6g}" if isinstance(value, float) else value
