"""``pref-train rank``."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

import trainer
from data_cards.base.commands import JsonFlag
from data_cards.base.console import print_json, print_table
from data_cards.format.folders import DEFAULT_LABELS

_SHOWN = 5


def rank(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="The runs of one or more reward models.")],
    by: Annotated[
        Literal["uncertainty", "disagreement"] | None,
        typer.Option(help="What comes first. [default: uncertainty for one run, disagreement for several]"),
    ] = None,
    data: Annotated[str | None, typer.Option(help="The dataset. [default: the one that was trained on]")] = None,
    labels: Annotated[str, typer.Option(help="The label set whose pairs are ranked.")] = DEFAULT_LABELS,
    split: Annotated[str, typer.Option(help="The split whose pairs are ranked.")] = "train",
    tasks: Annotated[str | None, typer.Option(help="Rank these tasks alone, separated by commas.")] = None,
    out: Annotated[Path, typer.Option(help="The CSV file to write.")] = Path("order.csv"),
    json: JsonFlag = False,
) -> None:
    """Order pairs by how much a label would tell, for pref-gen label and annotate."""
    ranked = trainer.rank_pairs(runs, by=by, data=data, labels=labels, split=split, tasks=tasks, out=out)
    if json:
        print_json({"path": str(out), "pairs": [asdict(pair) for pair in ranked]})
        return
    rows = [(pair.pair_id, pair.task, pair.score) for pair in ranked[:_SHOWN]]
    title = f"The first {len(rows)} of {len(ranked)} ranked pairs, all from the {split} split"
    print_table(title, ["pair_id", "task", "score"], rows)
    print(f"Ask about them in this order with --order {out} in pref-gen label or pref-gen annotate.")
