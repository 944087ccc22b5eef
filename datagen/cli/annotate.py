"""``pref-gen annotate``."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import annotators
import data_cards
from annotators.settings import AnnotateSettings
from data_cards.commands import JsonFlag, with_settings
from data_cards.console import print_json, print_table
from data_cards.errors import PrefkitError
from data_cards.settings import flag
from datagen.cli.options import Folder


@with_settings(AnnotateSettings)
def annotate(
    folder: Folder,
    name: Annotated[str, typer.Option(help="The new label set, stored as pairs_NAME.")],
    settings: AnnotateSettings,
    file: Annotated[
        Path | None, typer.Option("--from", help="Read pair_id, choice and reason from CSV, TSV or JSON Lines.")
    ] = None,
    one_means: Annotated[
        Literal["a", "b"] | None, typer.Option(help="With --from: the side that a choice of 1 prefers.")
    ] = None,
    encoding: Annotated[str | None, typer.Option(help="With --from: the file's encoding. [default: detected]")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a teacher's set of that name.")] = False,
    json: JsonFlag = False,
) -> None:
    """Add a label set from a simulated teacher or from a file."""
    if file is None:
        if one_means or encoding:
            raise PrefkitError("--one-means and --encoding are for a file of labels. Add --from, or leave them out.")
        dataset = annotators.annotate(folder, name, settings, overwrite=overwrite)
    elif given := [*settings.model_fields_set, *["overwrite"] * overwrite]:
        raise PrefkitError(f"{flag(min(given))} does not go with --from. Leave one of them out.")
    else:
        dataset = annotators.import_labels(folder, name, file, one_means=one_means, encoding=encoding)
    print_label_set(dataset, name, json=json)


def print_label_set(dataset: "data_cards.Dataset", name: str, *, json: bool) -> None:
    rows = [row for row in data_cards.summarize(dataset)["pairs"] if row["labels"] == name]
    if json:
        print_json({"path": str(dataset.root), "labels": name, "pairs": rows})
    elif rows:
        header = ["split", "task", "pairs", "a_wins", "b_wins", "ties", "reasons"]
        print_table(f"Label set {name}", header, ([row[key] for key in header] for row in rows))
        print(f"Train on it with --data {dataset.root} --labels {name}")
