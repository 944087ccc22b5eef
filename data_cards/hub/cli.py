"""The flags and the output that ``pref-gen push`` and ``pref-train push`` share."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from data_cards.base.console import print_json

if TYPE_CHECKING:
    from data_cards.hub.repository import PushResult

RepoId = Annotated[str, typer.Argument(metavar="USER/NAME", help="The repository on the Hub.")]
Public = Annotated[bool, typer.Option("--public", help="Let anyone read it. Otherwise it is private.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="List what would change, and change nothing.")]
License = Annotated[str | None, typer.Option(help="A licence id of the Hub, such as cc-by-4.0 or mit.")]


def print_push(result: "PushResult", *, json: bool) -> None:
    if json:
        print_json(asdict(result))
        return
    if result.dry_run:
        for verb, paths in (("upload", result.uploaded), ("delete", result.deleted)):
            for path in paths:
                print(f"would {verb} {path}")
    sent, gone = ("to upload", "to delete") if result.dry_run else ("uploaded", "deleted")
    print(
        f"{'Dry run for ' if result.dry_run else ''}{result.url} ({'public' if result.public else 'private'}): "
        f"{len(result.uploaded)} {sent}, {len(result.deleted)} {gone}, {len(result.unchanged)} unchanged."
    )
