"""``pref-gen inspect``, ``pref-gen validate`` and ``pref-gen repair``."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import data_cards
import datagen
from data_cards.base.commands import JsonFlag
from data_cards.base.console import notice, print_json, print_table, print_written, printable
from data_cards.base.errors import PrefkitError
from data_cards.hub.cli import DryRun, License, Public, RepoId, print_push

Folder = Annotated[str, typer.Argument(metavar="DIR", help="The dataset's folder.")]
Out = Annotated[Path, typer.Option(help="The folder to write.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the dataset in --out.")]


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


Intended = Annotated[
    list[str] | None, typer.Option(help="An attribute or probe that is meant to predict the label. Repeatable.")
]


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


def card(folder: Folder, license: License = None, intended: Intended = None, json: JsonFlag = False) -> None:
    """Write a dataset's card again. --license and --intended are stored in its manifest."""
    print_written(data_cards.update_card(folder, license=license, intended=intended), json=json)


def push(
    folder: Folder, repo_id: RepoId, public: Public = False, dry_run: DryRun = False, json: JsonFlag = False
) -> None:
    """Validate a dataset and upload it to the Hugging Face Hub. Run it again to finish after a failure."""
    print_push(data_cards.push_dataset(folder, repo_id, public=public, dry_run=dry_run), json=json)


def doctor(json: JsonFlag = False) -> None:
    """Check NumPy, ManiSkill, Vulkan, OpenGL, CUDA and the language model, and print each fix."""
    findings = datagen.diagnose()
    if json:
        print_json([asdict(finding) for finding in findings])
    else:
        for finding in findings:
            print(f"{finding.status:<8} {finding.name:<15} {finding.detail}")
    if broken := [finding.name for finding in findings if finding.status == "problem"]:
        raise PrefkitError(f"These need the fix shown above: {', '.join(broken)}.")
