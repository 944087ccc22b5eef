"""Writes the tables of docs/results.md from benchmarks/results. A test keeps the two in step.

python benchmarks/tables.py
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent / "docs" / "results.md"
_MARKED = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)

Runs = list[dict[str, Any]]
Figures = Iterator[tuple[str, str, float]]
"""Row, column and value. Values that share a cell are those of different seeds."""


def accuracy_by_task(runs: Runs) -> Figures:
    for run in runs:
        for split, suffix in (("validation", ""), ("test_heldout", " (held out)")):
            yield from ((run["row"], task + suffix, value) for task, value in run["accuracy"][split].items())


def accuracy_by_method(runs: Runs) -> Figures:
    for run in runs:
        for split, name in (("validation", "validation"), ("test_heldout", "held out")):
            yield run["row"], f"{run['column']}, {name}", fmean(run["accuracy"][split].values())


def success(runs: Runs) -> Figures:
    for run in runs:
        yield run["row"], run["column"] or "Success", 100 * fmean(run["success"].values())
    for run in runs:
        if "cloning_success" in run:
            yield "Plain cloning", run["column"] or "Success", 100 * fmean(run["cloning_success"].values())


def success_and_task_mean(runs: Runs) -> Figures:
    """Each seed's mean over the columns comes last."""
    cells: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row, column, value in success(runs):
        cells[row][column].append(value)
        yield row, column, value
    for row, columns in cells.items():
        yield from ((row, "Mean", fmean(seed)) for seed in zip(*columns.values(), strict=True))


def online(runs: Runs) -> Figures:
    for run in runs:
        yield run["row"], "Success", 100 * fmean(run["success"].values())
        for key in ("queries", "environment_steps", "parameters"):
            yield run["row"], key.replace("_", " ").capitalize(), run[key]


TABLES: dict[str, tuple[Callable[[Runs], Figures], int]] = {
    "transfer": (accuracy_by_task, 3),
    "teachers": (accuracy_by_method, 3),
    "queries": (accuracy_by_method, 3),
    "offline": (success_and_task_mean, 0),
    "policy-labels": (success, 0),
    "heldout-policy": (success, 0),
    "online": (online, 0),
}


def markdown(name: str) -> str:
    figures, decimals = TABLES[name]
    cells: dict[tuple[str, str], list[float]] = defaultdict(list)
    for row, column, value in figures(json.loads((HERE / "results" / f"{name}.json").read_text())["runs"]):
        cells[row, column].append(value)
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))

    def text(values: list[float]) -> str:
        spread = f" ± {stdev(values):.{decimals}f}" if len(set(values)) > 1 else ""
        return f"{fmean(values):,.{decimals}f}{spread}" if values else ""

    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    lines += [[row, *(text(cells[row, column]) for column in columns)] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def refreshed(page: str) -> str:
    return _MARKED.sub(lambda match: match[1] + markdown(match[2]) + match[3], page)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text()))
