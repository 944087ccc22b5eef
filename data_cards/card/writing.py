"""Putting a dataset's card together from its generated parts and the user's."""

from pathlib import Path

from data_cards.base.console import notice
from data_cards.base.files import write_atomically
from data_cards.card.header import metadata
from data_cards.card.kept import END, START, Kept, compose, read_kept, set_aside
from data_cards.format.folders import CARD
from data_cards.store.draft import Draft
from data_cards.store.reader import pasteable

_UNFINISHED = "this-dataset-is-unfinished.parquet"


def next_card(draft: Draft, kept: Kept | None = None) -> bytes:
    """The card of a dataset whose manifest is about to be committed. Its pictures are added to the draft.

    ``kept`` is what the user wrote, by default in the folder's present card, which is copied if any would be lost.
    """
    manifest, path = draft.manifest, draft.root / CARD
    if isinstance(written := (kept or read_kept(path)).metadata.get("license"), str):
        manifest.license = manifest.license or written
        if written != manifest.license:
            notice(f"The card's licence changes from {written} to the manifest's, {manifest.license}.")
    try:
        from data_cards.card.body import dataset_body

        body = dataset_body(draft)
    except Exception as error:  # Hours of simulation, or a person's labels, must not be lost to a plot.
        notice(
            f"warning: the data is not affected, but its card is a bare one ({type(error).__name__}: {error}). "
            f"{pasteable('card', draft.dataset)} writes it again."
        )
        body = f"# Robot preferences\n\n{START}\n{END}\n\n`manifest.json` says how this dataset was made."
    kept = kept or read_kept(path)  # Read afresh: the body takes a while, and the user may have saved an edit.
    set_aside(path, card := compose(metadata(manifest, kept), body, kept))
    return card


def mark_unfinished(root: Path) -> None:
    """Write a card that names no shard. With the old one or none, ``load_dataset`` would serve whatever it found."""
    kept = read_kept(path := root / CARD)
    header = kept.user_metadata | {"configs": [{"config_name": "unfinished", "data_files": _UNFINISHED}]}
    body = f"# Unfinished\n\n{START}\n{END}\n\nRun the command that began this dataset again to finish it."
    set_aside(path, card := compose(header, body, kept))
    write_atomically(path, card)
