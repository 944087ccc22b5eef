"""Creating and editing a dataset together with its card, whose YAML tells ``load_dataset`` which files to read."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from data_cards.audit.measurements import audit_dataset
from data_cards.base.console import notice
from data_cards.base.errors import unknown_name
from data_cards.base.files import write_atomically
from data_cards.card.user_text import END, START, UserText, compose, read_user_text, set_aside
from data_cards.format.folders import CARD, SPLITS
from data_cards.format.manifest import Manifest
from data_cards.store.append import open_appender
from data_cards.store.reader import Dataset, open_local, pasteable
from data_cards.store.task_reader import forget_figures
from data_cards.store.writer import GROWING, Cards, DatasetWriter, Draft, check_destination, open_draft, open_writer

LICENSES = (
    *("cc0-1.0", "cc-by-4.0", "cc-by-sa-4.0", "cc-by-nd-4.0", "cc-by-nc-4.0", "cc-by-nc-sa-4.0", "cc-by-nc-nd-4.0"),
    *("cdla-permissive-2.0", "cdla-sharing-1.0", "odc-by", "odbl", "pddl", "openrail"),
    *("mit", "apache-2.0", "bsd-2-clause", "bsd-3-clause", "mpl-2.0", "gpl-3.0", "lgpl-3.0", "agpl-3.0", "unlicense"),
    "other",
)
_SIZES = ("n<1K", "1K<n<10K", "10K<n<100K", "100K<n<1M", "1M<n<10M", "10M<n<100M")


def license_id(name: str) -> str:
    """The Hub's id of a licence: ``"CC BY 4.0"`` gives ``"cc-by-4.0"``."""
    if (spelled := "-".join(name.lower().split())) not in LICENSES:
        raise unknown_name("licence", name, LICENSES)
    return spelled


def configs(manifest: Manifest) -> list[dict[str, Any]]:
    """Files are listed by name, so that one which the manifest does not list is never loaded."""
    found, default = [], manifest.default_config()
    for name in manifest.configs():
        # `load_dataset` caches by this YAML, so a hash of the content keeps it from serving stale rows.
        digest = hashlib.sha256("".join(manifest.files[path].sha256 for path in manifest.shards(name)).encode())
        files = [{"split": s, "path": shards} for s in SPLITS if (shards := manifest.shards(name, s))]
        config = {"config_name": name, "description": f"content {digest.hexdigest()[:16]}", "data_files": files}
        found.append(config | ({"default": True} if name == default else {}))
    return found


def next_card(draft: Draft, kept: UserText | None = None) -> bytes:
    """The card of a draft that is about to be committed. ``kept`` is the user's text, by default from the old card."""
    manifest, path = draft.manifest, draft.root / CARD
    if isinstance(written := (kept or read_user_text(path)).metadata.get("license"), str):
        manifest.license = manifest.license or written
        if written != manifest.license:
            notice(f"The card said {written}, but the dataset's licence is {manifest.license}. The card now says so.")
    body = f"# Robot preferences\n\n{START}\n{END}\n\n`manifest.json` says how this dataset was made."
    try:
        if not (draft.root / GROWING).exists():
            from data_cards.card.body import dataset_body

            body = dataset_body(draft)
    except Exception as error:  # Hours of simulation, or a person's labels, must not be lost to a plot.
        notice(
            f"warning: the data is safe, but only a short card could be written ({type(error).__name__}: {error}). "
            f"{pasteable('card', draft.dataset)} tries again."
        )
    kept = kept or read_user_text(path)  # Read afresh: the body takes a while, and the user may have saved an edit.
    rows = sum(manifest.files[shard].rows or 0 for shard in manifest.shards(manifest.default_config()))
    metadata = {
        "task_categories": kept.metadata.get("task_categories") or ["robotics", "reinforcement-learning"],
        **({"license": manifest.license} if manifest.license else {}),
        "tags": kept.metadata.get("tags") or ["prefkit", "preference-learning", "rlhf", *manifest.facts.tags],
        "size_categories": [_SIZES[min(max(len(str(rows)) - 3, 0), len(_SIZES) - 1)]],
        "configs": configs(manifest),
    }
    set_aside(path, card := compose(metadata, body, kept))
    return card


def mark_unfinished(root: Path) -> None:
    """Write a card that names no shard. With the old one or none, ``load_dataset`` would serve whatever it found."""
    kept = read_user_text(path := root / CARD)
    header = {"configs": [{"config_name": "unfinished", "data_files": "this-dataset-is-unfinished.parquet"}]}
    if "tags" in kept.metadata and "tags" not in kept.typed().values():
        header["tags"] = []  # They were those of the dataset that is being replaced.
    body = f"# Unfinished\n\n{START}\n{END}\n\nRun the command that began this dataset again to finish it."
    set_aside(path, card := compose(header, body, kept))
    write_atomically(path, card)


CARDS = cast(Cards, SimpleNamespace(next_card=next_card, mark_unfinished=mark_unfinished))
"""How the store, which is a layer below, has a dataset's card written."""


def create_dataset(
    root: Path, manifest: Manifest, *, overwrite: bool = False, append: bool = False
) -> AbstractContextManager[DatasetWriter]:
    """See :func:`open_writer`, and for ``append``, :func:`open_appender`."""
    check_destination(root, overwrite=overwrite, append=append)
    return open_appender(root, manifest, CARDS) if append else open_writer(root, manifest, CARDS, overwrite=overwrite)


def edit_dataset(root: Path) -> AbstractContextManager[Draft]:
    """See :func:`open_draft`."""
    return open_draft(root, CARDS)


def update_card(
    source: Dataset | str | os.PathLike[str], *, license: str | None = None, intended: Sequence[str] | None = None
) -> Path:
    """Write a dataset's card again, from a full audit, and return its path.

    ``license`` is a licence id of the Hub. ``intended`` names the attributes and probes that are meant to predict
    the label, so that no later audit calls them a leak.
    """
    chosen = None if license is None else license_id(license)
    with edit_dataset(open_local(source).root) as draft:
        forget_figures(draft)
        draft.manifest.license = chosen or draft.manifest.license
        if intended is not None:
            intended = [intended] if isinstance(intended, str) else intended
            audit_dataset(draft.dataset, intended=intended)  # Refuses a name that the data does not have.
            draft.manifest.intended = list(intended)
    return draft.root / CARD
