"""What people wrote in a card on the Hub, which a push is about to replace."""

import filecmp
from pathlib import Path

from data_cards.base.console import notice
from data_cards.card.kept import Kept, read_kept
from data_cards.format.folders import CARD
from data_cards.hub.repository import Repository


def hub_kept(repository: Repository, local: Path) -> Kept:
    """The parts of the repository's card that can be kept. The user is told of any other edits."""
    kept = read_kept(remote := repository.download(CARD))
    if not (local.is_file() and filecmp.cmp(local, remote, shallow=False)) and (
        reason := kept.lost_in(read_kept(local).or_else(kept))
    ):
        notice(
            f"warning: the card of {repository.id} {reason}. A push replaces those edits; "
            "they stay in the repository's history."
        )
    return kept
