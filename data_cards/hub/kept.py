"""What people wrote in a card on the Hub, which a push is about to replace."""

from pathlib import Path

from data_cards.card.kept import CARD, Kept, read_kept
from data_cards.console import notice
from data_cards.hub.repository import Repository


def hub_kept(repository: Repository, local: Path) -> Kept:
    """The parts of the repository's card that can be kept. The user is told of any other edits."""
    kept = read_kept(remote := repository.download(CARD))
    if kept.edited and not (local.is_file() and local.read_bytes() == remote.read_bytes()):
        notice(
            f"warning: the card of {repository.id} has edits outside its marked section, which a push replaces. "
            "They stay in the repository's history."
        )
    return kept
