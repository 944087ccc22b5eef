"""The commands that check and share a dataset, and ``doctor``."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import annotators
import data_cards
import datagen
from data_cards.base.commands import JsonFlag, MemoryGb, common
from data_cards.base.console import notice, print_json, print_table, print_written, printable
from data_cards.base.errors import PrefkitError
from data_cards.base.settings import task_names
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.hub.cli import DryRun, License, Public, RepoId, print_push

Folder = Annotated[str, typer.Argument(metavar="DIR", help="The dataset's folder.")]
Intended = Annotated[
    list[str] | None, typer.Option(help="An attribute or probe that is meant to predict the label. Repeatable.")
]
_PROBLEMS_SHOWN = 20


def inspect(folder: Folder, json: JsonFlag = False) -> None:
    """Show what a dataset holds."""
    print_dataset(data_cards.open_dataset(folder), json=json, episodes=True)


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
        count = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
        raise PrefkitError(f"{folder} has {count}.{more}")


def repair(
    folder: Folder, out: Annotated[Path, typer.Option(help="A new folder for the copy.")], json: JsonFlag = False
) -> None:
    """Make a repaired copy of a dataset. It has no local paths, repeated episodes or unreliable reasons."""
    print_dataset(data_cards.repair_dataset(folder, out), json=json)


def audit(folder: Folder, intended: Intended = None, json: JsonFlag = False) -> None:
    """Look for leaks, overlap between splits and side bias. Finding one gives exit status 1."""
    from data_cards.audit.report import audit_tables, model_tables

    report = data_cards.audit_dataset(folder, intended=intended or ())
    if json:
        print_json(asdict(report))
    else:
        for table in (*audit_tables(report), *model_tables(report)):
            print_table(*table)
        for finding in report.findings:
            print(f"{finding.level}: {printable(finding.message)}")
        print(f"\n{report.verdict}")
    if not report.passed:
        raise typer.Exit(1)


@common("out labels unlabelled clips overwrite")
def export(
    folder: Folder,
    out: Annotated[
        Path | None,
        typer.Option(help="A .csv or .npz file; with --unlabelled, a folder. [default: pairs.csv, or sheet]"),
    ] = None,
    labels: Annotated[str, typer.Option(help="The label set.")] = DEFAULT_LABELS,
    split: Annotated[str | None, typer.Option(help="The split. [default: all for .csv, train for .npz]")] = None,
    tasks: Annotated[str | None, typer.Option(help="Tasks, separated by commas. An .npz holds one.")] = None,
    unlabelled: Annotated[bool, typer.Option("--unlabelled", help="Write a sheet.csv for someone to fill in.")] = False,
    without: Annotated[str | None, typer.Option(help="With --unlabelled: leave out this label set's pairs.")] = None,
    clips: Annotated[bool, typer.Option("--clips", help="With --unlabelled: an MP4 for each row.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out.")] = False,
    memory_gb: MemoryGb = None,
    json: JsonFlag = False,
) -> None:
    """Write pairs as a CSV table, an .npz file or a sheet to fill in."""
    out = out or Path("sheet" if unlabelled else "pairs.csv")
    given: dict[str, Any] = {"labels": labels, "split": split, "overwrite": overwrite}
    given["tasks"] = None if tasks is None else task_names(tasks)
    if unlabelled:
        if memory_gb is not None:
            raise PrefkitError("--memory-gb has no effect with --unlabelled. Leave it out.")
        from datagen.registry import redrawing_for_people

        dataset = data_cards.open_dataset(folder)
        render = redrawing_for_people(dataset) if clips else None
        count = annotators.export_sheet(dataset, out, without=without, clips=clips, render=render, **given)
    elif clips or without:
        raise PrefkitError("--clips and --without go with a sheet to fill in. Add --unlabelled.")
    else:
        with data_cards.memory_budget(memory_gb):
            count = data_cards.export_pairs(folder, out, **given)
    if json:
        print_json({"path": str(out), "pairs": count})
    else:
        print(f"Wrote {count} pairs to {out}.")


def card(folder: Folder, license: License = None, intended: Intended = None, json: JsonFlag = False) -> None:
    """Write a dataset's card again. --license and --intended are stored in its manifest."""
    print_written(data_cards.update_card(folder, license=license, intended=intended), json=json)


def push(
    folder: Folder, repo_id: RepoId, public: Public = False, dry_run: DryRun = False, json: JsonFlag = False
) -> None:
    """Validate a dataset and upload it to the Hugging Face Hub. Run it again to finish after a failure."""
    print_push(data_cards.push_dataset(folder, repo_id, public=public, dry_run=dry_run), json=json)


def doctor(json: JsonFlag = False) -> None:
    """Check the simulators, drivers, GPU and language model. Each finding comes with its fix."""
    findings = datagen.diagnose()
    if json:
        print_json([asdict(finding) for finding in findings])
    else:
        for finding in findings:
            print(f"{finding.status:<8} {finding.name:<15} {finding.detail}")
    if broken := [finding.name for finding in findings if finding.status == "problem"]:
        raise PrefkitError(f"These need the fix shown above: {', '.join(broken)}.")


def print_dataset(dataset: "data_cards.Dataset", *, json: bool, episodes: bool = False, new: bool = False) -> None:
    """Print a dataset's pairs and the next command. With ``episodes`` or no pairs, also how each policy did.

    ``new`` says that all of it was just imported.
    """
    summary = data_cards.summarize(dataset)
    if json:
        print_json({"path": str(dataset.root), **summary})
        return
    if episodes or not summary["pairs"]:
        print_rows("Episodes", summary["episodes"], "split task policy episodes success mean_return")
    print_rows("Queries", summary["queries"], "split task queries")
    print_rows("Pairs", summary["pairs"], "labels split task pairs a_wins b_wins ties reasons")
    if episodes:
        print(f"Made by: {summary['command'] or summary['generator']}")
    count = sum(row["episodes"] for row in summary["episodes"])
    held = f"{dataset.root} has {count:,} episodes, in {summary['bytes'] / 1e6:.1f} MB."
    if new:
        held = f"Imported {count:,} episodes to {dataset.root}."
    if summary["pairs"]:
        judged = [name for name, info in dataset.manifest.label_sets.items() if info.origin != "teacher"]
        print(held, training_advice(dataset, judged[-1] if judged else dataset.label_sets[0], summary["pairs"]))
    else:
        from data_cards.store.reader import grading_advice, judging_advice

        print(held, judging_advice(dataset) if summary["queries"] else f"Next: {grading_advice(dataset)}")


def training_advice(dataset: "data_cards.Dataset", labels: str, rows: list[dict[str, Any]]) -> str:
    """The command that learns a reward from the label set, and from its reasons if ``rows`` count any."""
    reasons = sum(row["reasons"] for row in rows if (row["labels"], row["split"]) == (labels, "train"))
    method = "rfp" if dataset.aspects(labels) else "recouple" if reasons else "bt"
    return f"Next: pref-train {method} --data {shlex.quote(str(dataset.root))} --labels {labels}"


def print_rows(title: str, rows: list[dict[str, Any]], columns: str) -> None:
    if rows:
        print_table(title, columns.split(), ([row[key] for key in columns.split()] for row in rows))
