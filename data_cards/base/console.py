"""Talking to the person at the terminal. Progress and notices go to stderr, and results to stdout."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_LOG_EVERY_SECONDS = 15


def notice(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_written(path: object, *, json: bool) -> None:
    if json:
        print_json({"path": str(path)})
    else:
        print(f"Wrote {path}.")


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table whose cells are shown as plain text, never as markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD)
    for name in header:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row))
    print(title)
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return number(value, 3)
    return "-" if value is None else printable(value)


def number(value: float, decimals: int) -> str:
    """With ``decimals`` places, unless its units would make that a row of zeros or of noise."""
    return f"{value:.{decimals}f}" if value == 0 or 10.0**-decimals <= abs(value) < 1e9 else f"{value:.3g}"


def printable(value: object) -> str:
    """``value`` on one line, with a space for each control character."""
    return "".join(c if c.isprintable() else " " for c in str(value))


@contextmanager
def progress(description: str, total: int, done: int = 0, *, quiet: bool = False) -> Iterator[Callable[[int], None]]:
    """Show a bar on a terminal, or an occasional line in a log. Yields a function that adds finished units."""
    if quiet:
        yield lambda units: None
        return
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import MofNCompleteColumn, Progress

        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as bar:
            task = bar.add_task(escape(description), total=total, completed=done)
            yield lambda units: bar.advance(task, units)
        return
    shown = time.monotonic()

    def advance(units: int) -> None:
        nonlocal done, shown
        done += units
        if done >= total or time.monotonic() - shown > _LOG_EVERY_SECONDS:
            shown = time.monotonic()
            notice(f"{description}: {done}/{total}")

    yield advance
