"""``pref-gen audit``."""

from dataclasses import asdict
from typing import Annotated

import typer

import data_cards
from data_cards.base.commands import JsonFlag
from data_cards.base.console import print_json, print_table, printable
from datagen.cli.options import Folder

Intended = Annotated[
    list[str] | None, typer.Option(help="An attribute or probe that is meant to predict the label. Repeatable.")
]


def audit(folder: Folder, intended: Intended = None, json: JsonFlag = False) -> None:
    """Look for leaks, overlap between splits and side bias. Finding one gives exit status 1."""
    from data_cards.audit.tables import audit_tables, model_tables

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
