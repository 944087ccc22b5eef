"""``pref-gen import`` and ``pref-gen export``."""

from pathlib import Path
from typing import Annotated

import typer

import data_cards
from data_cards.base.commands import JsonFlag, with_settings
from data_cards.base.console import print_json
from data_cards.base.names import task_names
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.imports import ImportSettings
from datagen.cli.datasets import print_summary
from datagen.cli.options import Folder, Out, Overwrite


@with_settings(ImportSettings)
def import_file(
    file: Annotated[Path, typer.Argument(metavar="FILE.npz", help="obs_1, obs_2, action_1, action_2 and label.")],
    settings: ImportSettings,
    out: Out = Path("data/imported"),
    overwrite: Overwrite = False,
    json: JsonFlag = False,
) -> None:
    """Import a pair file of IPL or Preference Transformer. A second call adds a split or a task.

    CPL's released files, which have one row for each segment (obs, action, reward, rl_sum), do not import yet.
    """
    print_summary(data_cards.import_npz(file, out, settings, overwrite=overwrite), json=json)


def export(
    folder: Folder,
    out: Annotated[Path, typer.Option(help="The file to write, ending in .csv or .npz.")] = Path("pairs.csv"),
    labels: Annotated[str, typer.Option(help="The label set.")] = DEFAULT_LABELS,
    split: Annotated[str | None, typer.Option(help="The split. [default: all for .csv, train for .npz]")] = None,
    tasks: Annotated[str | None, typer.Option(help="Tasks, separated by commas. An .npz holds one.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out.")] = False,
    json: JsonFlag = False,
) -> None:
    """Write pairs as a CSV table, or with their segments as an .npz pair file."""
    chosen = None if tasks is None else task_names(tasks)
    count = data_cards.export_pairs(folder, out, labels=labels, split=split, tasks=chosen, overwrite=overwrite)
    if json:
        print_json({"path": str(out), "pairs": count})
    else:
        print(f"Wrote {count} pairs to {out}.")
