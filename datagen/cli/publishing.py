"""``pref-gen card`` and ``pref-gen push``."""

import data_cards
from data_cards.base.commands import JsonFlag
from data_cards.base.console import print_written
from data_cards.hub.cli import DryRun, License, Public, RepoId, print_push
from datagen.cli.audit import Intended
from datagen.cli.options import Folder


def card(folder: Folder, license: License = None, intended: Intended = None, json: JsonFlag = False) -> None:
    """Write a dataset's card again. --license and --intended are stored in its manifest."""
    print_written(data_cards.update_card(folder, license=license, intended=intended), json=json)


def push(
    folder: Folder, repo_id: RepoId, public: Public = False, dry_run: DryRun = False, json: JsonFlag = False
) -> None:
    """Validate a dataset and upload it to the Hugging Face Hub. Run it again to finish after a failure."""
    print_push(data_cards.push_dataset(folder, repo_id, public=public, dry_run=dry_run), json=json)
