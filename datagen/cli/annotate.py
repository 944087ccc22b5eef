"""``pref-gen annotate``."""

import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import annotators
import data_cards
from annotators.settings import AnnotateSettings
from data_cards.base import limits
from data_cards.base.commands import JsonFlag, with_settings
from data_cards.base.console import print_json, print_table
from data_cards.base.errors import PrefkitError
from data_cards.base.settings import flag
from datagen.cli.options import Folder


@with_settings(AnnotateSettings)
def annotate(
    folder: Folder,
    name: Annotated[str, typer.Option(help="The new label set, stored as pairs_NAME.")],
    settings: AnnotateSettings,
    file: Annotated[
        Path | None, typer.Option("--from", help="Read pair_id, choice and reason from CSV, TSV or JSON.")
    ] = None,
    one_means: Annotated[
        Literal["a", "b"] | None, typer.Option(help="With --from: the side that a choice of 1 prefers.")
    ] = None,
    encoding: Annotated[str | None, typer.Option(help="With --from: the file's encoding. [default: detected]")] = None,
    reason_column: Annotated[
        str | None, typer.Option(help="With --from: the column that holds the reasons. [default: reason]")
    ] = None,
    max_gb: Annotated[
        float | None, typer.Option(help=f"With --from: refuse a larger file. [default: {limits.SHEET_GB}]")
    ] = None,
    keep_answers: Annotated[
        bool, typer.Option("--keep-answers", help="Go on from your teacher's saved answers, though it was edited.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a teacher's set of that name.")] = False,
    json: JsonFlag = False,
) -> None:
    """Add a label set from a simulated teacher or from a file."""
    reading = {"one_means": one_means, "encoding": encoding, "reason_column": reason_column, "max_gb": max_gb}
    for_file: dict[str, Any] = {key: value for key, value in reading.items() if value is not None}
    if file is None:
        if for_file:
            raise PrefkitError(f"{flag(min(for_file))} is for a file of labels, given with --from. Leave it out.")
        from annotators.label_sets import open_folder
        from datagen.simulators import aspects_of, experts_of, redrawing

        found = open_folder(folder)
        dataset = annotators.annotate(
            found,
            name,
            settings,
            overwrite=overwrite,
            keep_answers=keep_answers,
            render=redrawing(found),
            experts=experts_of(found),
            more_aspects=aspects_of(found),
        )
    elif given := [*settings.model_fields_set, *["overwrite"] * overwrite, *["keep_answers"] * keep_answers]:
        raise PrefkitError(f"{flag(min(given))} does not go with --from. Leave one of them out.")
    else:
        dataset = annotators.import_labels(folder, name, file, **for_file)
    print_label_set(dataset, name, json=json)


def print_label_set(dataset: "data_cards.Dataset", name: str, *, json: bool) -> None:
    rows = [row for row in data_cards.summarize(dataset)["pairs"] if row["labels"] == name]
    if json:
        print_json({"path": str(dataset.root), "labels": name, "pairs": rows})
    elif rows:
        header = ["split", "task", "pairs", "a_wins", "b_wins", "ties", "reasons"]
        print_table(f"Label set {name}", header, ([row[key] for key in header] for row in rows))
        print(f"Train on it with --data {shlex.quote(str(dataset.root))} --labels {name}")
