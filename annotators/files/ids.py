"""The ``pair_id`` column of a sheet or an order file."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from annotators.files.problems import Problems
from annotators.files.table import Row, Table, keyword


def read_order(path: Path, known: Collection[str]) -> list[str]:
    """The ``pair_id`` column of a table, from the top."""
    problems = Problems(path)
    ids = [pair_id for pair_id, _ in by_pair_id(Table(path, ["pair_id"]), known, problems)]
    problems.check()
    return ids


def by_pair_id(rows: Iterable[Row], known: Collection[str], problems: Problems) -> Iterator[tuple[str, Row]]:
    """Each row with its ``pair_id``. One that is blank, unknown or repeated goes to ``problems`` instead."""
    seen: dict[str, int] = {}
    for row in rows:
        pair_id = keyword(row.cells["pair_id"])
        if not pair_id:
            problems.add(row.line, "There is no pair_id. Fill it in, or delete the row.")
        elif pair_id not in known:
            problems.add(
                row.line, f"The dataset has no pair_id {pair_id[:60]!r}. Was the file made for another dataset?"
            )
        elif pair_id in seen:
            problems.add(
                row.line, f"The pair_id {pair_id} is already on line {seen[pair_id]}. Keep one row for each pair."
            )
        else:
            seen[pair_id] = row.line
            yield pair_id, row
