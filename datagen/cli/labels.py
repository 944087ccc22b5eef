"""The commands that draw pairs and get them labelled."""

import shlex
import signal
import time
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import annotators
import data_cards
from annotators.settings import AnnotateSettings, LabelSettings, ProposeSettings
from data_cards.base import limits
from data_cards.base.commands import JsonFlag, common, with_settings
from data_cards.base.console import notice, print_json, print_table
from data_cards.base.errors import PrefkitError
from data_cards.base.settings import flag
from datagen.cli.datasets import Folder, print_rows, training_advice

_FROM = "A sheet of episode_index and grade or success, or of pair_id and choice: CSV, TSV, JSON or .xlsx."
_COLUMN = "With --from: the column that holds the {0}s. [default: {0}]"
_WORST_SHOWN = 10
_MAX_GB = f"With --from: refuse a larger file. [default: {limits.SHEET_GB}]"


@common("pairs segment_length tasks")
@with_settings(ProposeSettings)
def propose(folder: Folder, settings: ProposeSettings, json: JsonFlag = False) -> None:
    """Draw pairs of segments for people or a teacher to judge."""
    from annotators.queries import proposed
    from data_cards.store.reader import judging_advice

    with proposed(folder, settings) as dataset:
        counts = Counter((split, query.task) for split in dataset.splits for query in dataset.queries(split))
        rows = [{"split": split, "task": task, "queries": count} for (split, task), count in counts.items()]
        if json:
            print_json({"path": str(dataset.root), "queries": rows})
        else:
            print_rows("Queries", rows, "split task queries")
            print(f"{dataset.root} has {counts.total():,} pairs to judge.", judging_advice(dataset))


def merge(
    folder: Folder,
    labels: Annotated[str, typer.Option(help="The label sets to join, separated by commas.")],
    name: Annotated[str, typer.Option(help="The new label set.")],
    final: Annotated[
        str | None, typer.Option(help="A label set that overrides the others where it has a label.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Join several labellers' sets into one. It has soft labels. Each labeller's agreement is reported."""
    dataset = annotators.merge_labels(folder, name, labels, final=final)
    agreement = dataset.manifest.label_sets[name].settings["agreement"]
    if json:
        print_json({"path": str(dataset.root), "labels": name, "agreement": agreement})
        return
    rows = [(voter, *found.values()) for voter, found in agreement.items()]
    title = "Agreement with the others, where both name a winner"
    print_table(title, ["labels", "pairs", "compared", "agreement"], rows)
    print_label_set(dataset, name, json=False)


def ranking(
    folder: Folder,
    labels: Annotated[str | None, typer.Option(help="The label set. [default: the only one]")] = None,
    per: Annotated[Literal["episode", "policy"], typer.Option(help="What to rank, within each task.")] = "episode",
    aspect: Annotated[str | None, typer.Option(help="The aspect to rank by, if the labels have several.")] = None,
    out: Annotated[Path, typer.Option(help="The CSV file.")] = Path("ranking.csv"),
    json: JsonFlag = False,
) -> None:
    """Rank episodes or behaviour policies from the answers alone. Each score has an interval."""
    dataset = data_cards.open_dataset(folder)
    rows = annotators.rank_by_answers(dataset, labels, per=per, aspect=aspect, out=out)
    if json:
        print_json({"path": str(out), "ranking": list(map(asdict, rows))})
        return
    shown = rows if per == "policy" else sorted(rows, key=lambda row: row.score)[:_WORST_SHOWN]
    names = (row.episode_id or row.policy if row.source_index is None else row.source_index for row in shown)
    columns = ["task", "rank", "score", "low", "high", "answers", *(["grade"] if any(r.grade for r in rows) else [])]
    if any((row.source or 1) > 1 for row in rows):
        columns.insert(0, "source")
    cells = [(name, *(getattr(row, key) for key in columns)) for row, name in zip(shown, names, strict=True)]
    title = "Policies" if per == "policy" else "The worst episodes"
    print_table(f"{title}, with 95% intervals", [per, *columns], cells)
    below, above = sum(row.high < 0 for row in rows), sum(row.low > 0 for row in rows)
    found = f"Of the {len(rows):,} in {out}, {below:,} are clearly below their task's average, and {above:,} above it."
    print(found, training_advice(dataset, labels or dataset.label_sets[0], []))


def reasons(
    folder: Folder,
    labels: Annotated[str, typer.Option(help="The label set whose reasons people wrote.")],
    out: Annotated[Path | None, typer.Option(help="The sheet of groups to write. [default: reasons.csv]")] = None,
    file: Annotated[Path | None, typer.Option("--from", help="That sheet, after you have corrected it.")] = None,
    encoding: Annotated[str | None, typer.Option(help="With --from: the file's encoding. [default: UTF-8]")] = None,
    endpoint: Annotated[str | None, typer.Option(help="A chat server to ask, in place of local models.")] = None,
    model: Annotated[str | None, typer.Option(help="With --endpoint: the server's model.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Group again, keeping only your corrections.")] = False,
    json: JsonFlag = False,
) -> None:
    """Group the reasons that people wrote into aspects. Each says what the winner had more or less of."""
    out = out or (None if file else Path("reasons.csv"))
    found = annotators.group_reasons(
        folder,
        labels,
        out=out,
        corrections=file,
        encoding=encoding,
        endpoint=endpoint,
        model=model,
        overwrite=overwrite,
    )
    if json:
        print_json({"path": str(folder), "labels": labels, "reasons": list(map(asdict, found))})
        return
    counts = Counter(group for reason in found for group in [*reason.aspects.items()] * reason.pairs)
    rows = [
        (name, counts[name, 1], counts[name, -1]) for name in dict.fromkeys(n for (n, _), _ in counts.most_common())
    ]
    print_table("Pairs whose winner had more or less (model-labelled)", ["aspect", "more", "less"], rows)
    print(f"Grouped {sum(bool(reason.aspects) for reason in found):,} of {len(found):,} reasons into these aspects.")
    if out:
        print(
            "To correct them, edit the sheet and run:",
            shlex.join(["pref-gen", "reasons", str(folder), "--labels", labels, "--from", str(out)]),
        )
    print("Next:", shlex.join(["pref-train", "rfp", "--data", str(folder), "--labels", labels]))


@common("name teacher file model labels budget reasons")
@with_settings(AnnotateSettings)
def annotate(
    folder: Folder,
    name: Annotated[str, typer.Option(help="The new label set, stored as pairs_NAME.")],
    settings: AnnotateSettings,
    file: Annotated[Path | None, typer.Option("--from", help=_FROM)] = None,
    one_means: Annotated[Literal["a", "b"] | None, typer.Option(help="With --from: the side that 1 prefers.")] = None,
    encoding: Annotated[str | None, typer.Option(help="With --from: the file's encoding. [default: UTF-8]")] = None,
    choice_column: Annotated[str | None, typer.Option(help=_COLUMN.format("choice"))] = None,
    reason_column: Annotated[str | None, typer.Option(help=_COLUMN.format("reason"))] = None,
    max_gb: Annotated[float | None, typer.Option(help=_MAX_GB)] = None,
    keep_answers: Annotated[bool, typer.Option("--keep-answers", help="Reuse an edited teacher's answers.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a teacher's set of that name.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="With --teacher vlm: only count the calls.")] = False,
    json: JsonFlag = False,
) -> None:
    """Get labels from a simulated teacher, a vision-language model, or a sheet of grades or choices."""
    switches = {"overwrite": overwrite, "keep_answers": keep_answers, "dry_run": dry_run}
    reading = {"one_means": one_means, "encoding": encoding, "max_gb": max_gb}
    columns = {"choice_column": choice_column, "reason_column": reason_column}
    for_file: dict[str, Any] = {key: value for key, value in (reading | columns).items() if value is not None}
    if file is not None:
        if given := [*settings.model_fields_set, *(key for key, on in switches.items() if on)]:
            raise PrefkitError(f"{flag(min(given))} does not go with --from. Leave one of them out.")
        print_label_set(annotators.import_labels(folder, name, file, **for_file), name, json=json)
    elif for_file:
        raise PrefkitError(f"{flag(min(for_file))} is for a file of labels, given with --from. Leave it out.")
    elif dry_run:
        count = annotators.count_calls(folder, name, settings, overwrite=overwrite)
        if json:
            print_json(asdict(count))
        else:
            saved = f" {count.saved_calls:,} more calls are saved from an earlier run." if count.saved_calls else ""
            print(f"{count.pairs:,} pairs would take {count.calls:,} calls, with {count.images:,} images.{saved}")
    else:
        from annotators.label_sets import open_folder
        from datagen.registry import aspects_of, experts_of, redrawing, redrawing_for_people
        from datagen.values import values_of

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
        print_label_set(dataset, name, json=json)


def print_label_set(dataset: "data_cards.Dataset", name: str, *, json: bool) -> None:
    from data_cards.store.catalog import pair_rows

    rows = pair_rows(dataset, name)
    graded = len({grade.episode_id for grade in dataset.grades(name)}) if rows else 0
    if json:
        print_json({"path": str(dataset.root), "labels": name, "pairs": rows} | ({"graded": graded} if graded else {}))
    elif rows:
        print_rows(f"Label set {name}", rows, "split task pairs a_wins b_wins ties reasons")
        held = f"{sum(row['pairs'] for row in rows):,} labelled pairs"
        if aspects := dataset.aspects(name):
            held = f"{sum(row['pairs'] for row in rows):,} answers on {', '.join(aspects)}"
        if graded:
            print(f"{name} has grades for {graded:,} episodes, and {held}.", training_advice(dataset, name, []))
        else:
            print(f"{name} has {held}.", training_advice(dataset, name, rows))


@common("name grade aspects browse labels budget port")
@with_settings(LabelSettings)
def label(
    folder: Folder,
    *,
    name: Annotated[str | None, typer.Option(help="Your label set. Give the same name to continue.")] = None,
    browse: Annotated[bool, typer.Option("--browse", help="Show pairs with their labels, and ask nothing.")] = False,
    settings: LabelSettings,
) -> None:
    """Grade episodes or compare pairs in a browser, or look through pairs."""
    if name is None and not browse:
        raise PrefkitError("Add --name to label, as in --name alice, or --browse to look through the pairs.")
    if browse and name is not None and "labels" in settings.model_fields_set:
        raise PrefkitError("With --browse, --name and --labels both choose the label set. Leave one out.")
    from datagen.registry import redrawing_for_people

    dataset = data_cards.open_dataset(folder if browse else Path(folder))
    render = redrawing_for_people(dataset)
    if name is not None and not browse:
        page = annotators.labelling_page(folder, name, settings, render=render)
    else:
        shown = settings if name is None else settings.model_copy(update={"labels": name})
        page = annotators.browsing_page(dataset, shown, render=render)
    _stop_cleanly_on_signals()
    with suppress(KeyboardInterrupt), page as address:
        print(address, flush=True)
        notice("Open that address in a browser. Stop with Ctrl-C." + ("" if browse else " Each answer is saved."))
        while True:
            time.sleep(0.2)  # A signal that comes just before a sleep is handled only after it.
    if name is not None and not browse:
        if name in (dataset := data_cards.open_dataset(dataset.root)).label_sets:
            print_label_set(dataset, name, json=False)
        else:
            needed = "two episodes of one task with different grades" if settings.grade else "an answer"
            print(f"There is no label set {name} yet, as it needs {needed}. Run the same command to continue.")


def _stop_cleanly_on_signals() -> None:
    """Let ``kill`` and a closed terminal, unless under ``nohup``, write the label set as Ctrl-C does."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        numbers.append(signal.SIGHUP)
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
