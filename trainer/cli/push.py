"""``pref-train push``."""

from pathlib import Path
from typing import Annotated

import typer

import trainer
from data_cards.base.commands import JsonFlag
from data_cards.hub.cli import DryRun, License, Public, RepoId, print_push


def push(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A finished run's folder.")],
    repo_id: RepoId,
    license: License = None,
    public: Public = False,
    dry_run: DryRun = False,
    json: JsonFlag = False,
) -> None:
    """Upload a model, with its card, to the Hugging Face Hub. Run it again to finish after a failure."""
    print_push(trainer.push_run(run, repo_id, license=license, public=public, dry_run=dry_run), json=json)
