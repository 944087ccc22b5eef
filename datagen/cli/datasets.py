"""``pref-gen inspect``, ``pref-gen validate`` and ``pref-gen repair``."""

from pathlib import Path
from typing import Annotated

import typer

import data_cards
from data_cards.base.commands import JsonFlag
from data_cards.base.console import notice, print_json, print_table
from data_cards.base.errors import PrefkitError
from datagen.cli.options import Folder

_PROBLEMS_SHOWN = 20


def inspect(folder: Folder, json: JsonFlag = False) -> None:
    """Show what a dataset holds."""
    print_summary(data_cards.open_dataset(folder), json=json, episodes=True)


def validate(folder: Folder, json: JsonFlag = False) -> None:
    """Check every file, episode and pair of a dataset."""
    problems = data_cards.validate(folder)
    if json:
        print_json({"valid": not problems, "problems": problems})
    elif not problems:
        print(f"{folder} is valid.")
    if problems:
        notice("\n".join(problems[:_PROBLEMS_SHOWN]))
        more = " Add --json to see them all." if len(problems) > _PROBLEMS_SHOWN and not json else ""
        raise PrefkitError(f"{folder} has {len(problems)} problem{'s' * (len(problems) > 1)}.{more}")


def repair(
    folder: Folder, out: Annotated[Path, typer.Option(help="A new folder for the copy.")], json: JsonFlag = False
) -> None:
    """Copy a dataset without the local paths, repeated episodes and doubtful reasons that validate reports."""
    print_summary(data_cards.repair_dataset(folder, out), json=json)


def print_summary(dataset: "data_cards.Dataset", *, json: bool, episodes: bool = False) -> None:
    """Print a dataset's pairs, and with ``episodes`` how each behaviour policy did."""
    summary = data_cards.summarize(dataset)
    if json:
        print_json({"path": str(dataset.root), **summary})
        return
    tables = {"Pairs": ["labels", "split", "task", "pairs", "a_wins", "b_wins", "ties", "reasons"]}
    if not summary["pairs"]:
        tables, episodes = {}, True
    if summary["queries"]:
        tables["Queries"] = ["split", "task", "queries"]
    if episodes:
        tables["Episodes"] = ["split", "task", "policy", "episodes", "success", "mean_return"]
    for title, header in tables.items():
        print_table(title, header, ([row[key] for key in header] for row in summary[title.lower()]))
    print(f"{dataset.root}: {summary['bytes'] / 1e6:.1f} MB, made by {summary['command'] or summary['generator']}")
