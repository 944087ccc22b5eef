"""``pref-gen annotate``."""

import shlex
from dataclasses import asdict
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
        Path | None, typer.Option("--from", help="Read pair_id, choice and reason from CSV, TSV, JSON or .xlsx.")
    ] = None,
    one_means: Annotated[
        Literal["a", "b"] | None, typer.Option(help="With --from: the side that a choice of 1 prefers.")
    ] = None,
    encoding: Annotated[str | None, typer.Option(help="With --from: the file's encoding. [default: UTF-8]")] = None,
    choice_column: Annotated[
        str | None, typer.Option(help="With --from: the column that holds the choices. [default: choice]")
    ] = None,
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
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="With --teacher vlm: count the calls and images, and make none.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Add a label set from a simulated teacher, a vision-language model or a file."""
    switches = {"overwrite": overwrite, "keep_answers": keep_answers, "dry_run": dry_run}
    reading = {"one_means": one_means, "encoding": encoding, "max_gb": max_gb}
    columns = {"choice_column": choice_column, "reason_column": reason_column}
    for_file: dict[str, Any] = {key: value for key, value in (reading | columns).items() if value is not None}
    if file is None:
        if for_file:
            raise PrefkitError(f"{flag(min(for_file))} is for a file of labels, given with --from. Leave it out.")
        if dry_run:
            _print_count(asdict(annotators.count_calls(folder, name, settings, overwrite=overwrite)), json=json)
            return
        from annotators.label_sets import open_folder
        from datagen.simulators import aspects_of, experts_of, redrawing, redrawing_for_people
        from datagen.valuing import values_of

        found = open_folder(folder)
        dataset = annotators.annotate(
            found,
            name,
            settings,
            overwrite=overwrite,
            keep_answers=keep_answers,
            render=(redrawing_for_people if settings.teacher == "vlm" else redrawing)(found),
            experts=experts_of(found),
            more_aspects=aspects_of(found),
            values=values_of(found),
        )
    elif given := [*settings.model_fields_set, *(key for key, on in switches.items() if on)]:
        raise PrefkitError(f"{flag(min(given))} does not go with --from. Leave one of them out.")
    else:
        dataset = annotators.import_labels(folder, name, file, **for_file)
    print_label_set(dataset, name, json=json)


def _print_count(count: dict[str, int], *, json: bool) -> None:
    if json:
        print_json(count)
    else:
        saved = " {saved_calls:,} more calls are saved from an unfinished run." if count["saved_calls"] else ""
        print(("{pairs:,} pairs would take {calls:,} calls, with {images:,} images." + saved).format_map(count))


def print_label_set(dataset: "data_cards.Dataset", name: str, *, json: bool) -> None:
    from data_cards.store.summary import pair_rows

    rows = pair_rows(dataset, name)
    if json:
        print_json({"path": str(dataset.root), "labels": name, "pairs": rows})
    elif rows:
        header = ["split", "task", "pairs", "a_wins", "b_wins", "ties", "reasons"]
        print_table(f"Label set {name}", header, ([row[key] for key in header] for row in rows))
        print(f"Train on it with --data {shlex.quote(str(dataset.root))} --labels {name}")
