"""The data card: ``README.md``, written from the data whenever a dataset changes."""

import os
from collections.abc import Sequence
from pathlib import Path

from data_cards.card.header import license_id, metadata
from data_cards.card.kept import CARD as CARD
from data_cards.card.kept import END, START, Kept, compose, read_kept, set_aside
from data_cards.console import notice
from data_cards.draft import Draft, edit_dataset
from data_cards.files import write_atomically
from data_cards.reader import Dataset, open_local, pasteable

_UNFINISHED = "this-dataset-is-unfinished.parquet"


def update_card(
    source: Dataset | str | os.PathLike[str], *, license: str | None = None, intended: Sequence[str] | None = None
) -> Path:
    """Write a dataset's card again, and return its path.

    ``license`` is a licence id of the Hub. ``intended`` names the attributes and probes that are meant to predict
    the label, so that no later audit calls them a leak.
    """
    from data_cards.audit.run import audit_dataset

    chosen = None if license is None else license_id(license)
    with edit_dataset(open_local(source).root) as draft:
        draft.manifest.license = chosen or draft.manifest.license
        if intended is not None:
            intended = [intended] if isinstance(intended, str) else intended
            audit_dataset(draft.dataset, intended=intended)  # Refuses a name that the data does not have.
            draft.manifest.intended = list(intended)
    return draft.root / CARD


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
    header = kept.own_metadata | {"configs": [{"config_name": "unfinished", "data_files": _UNFINISHED}]}
    body = f"# Unfinished\n\n{START}\n{END}\n\nRun the command that began this dataset again to finish it."
    set_aside(path, card := compose(header, body, kept))
    write_atomically(path, card)
