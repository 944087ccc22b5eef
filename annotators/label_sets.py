"""Adding a label set to a finished dataset, without touching anyone else's."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from annotators.questions import Question, by_split
from data_cards.draft import Draft, check_editable, edit_dataset
from data_cards.errors import PrefkitError
from data_cards.manifest import LabelSetInfo
from data_cards.names import DEFAULT_LABELS, check_label_name
from data_cards.reader import Dataset, open_dataset
from data_cards.writer import journal_path

Source = Dataset | str | os.PathLike[str]
"""A dataset, or its folder."""


def open_folder(source: Source) -> Dataset:
    """The dataset as it now stands on disk. It must be a folder of the user's, not a cached download."""
    root = source.root if isinstance(source, Dataset) else Path(source).expanduser()
    if not root.exists():
        raise PrefkitError(f"There is no dataset at {root}: it does not exist. Labels are added to a local folder.")
    check_editable(root)
    return open_dataset(root)


def check_new_name(dataset: Dataset, name: str, *, overwrite: bool = False) -> None:
    """Refuse a name that is not plain, or that a label set or a person's journal already has.

    With ``overwrite``, it may be that of a teacher's set, other than the default one.
    """
    check_label_name(name)
    if info := dataset.manifest.label_sets.get(name):
        replaceable = info.origin == "teacher" and name != DEFAULT_LABELS
        if not (replaceable and overwrite):
            hint = ", or replace it with annotate --teacher ... --overwrite" if replaceable else ""
            raise PrefkitError(f"{dataset.root} already has a label set {name!r}. Choose another --name{hint}.")
    if journal_path(dataset.root, name).exists():
        raise PrefkitError(f"Someone has begun labelling {dataset.root} as {name!r}. Choose another --name.")


@contextmanager
def edit_labels(dataset: Dataset) -> Iterator[Draft]:
    """``edit_dataset``, unless the folder no longer holds the episodes that were judged."""
    with edit_dataset(dataset.root) as draft:
        old, new = dataset.manifest, draft.manifest
        if any(old.files[path] != new.files.get(path) for path in old.shards("episodes")):
            raise PrefkitError(f"{dataset.root} now holds other episodes, so these labels were not added to it.")
        yield draft


def add_label_set(
    dataset: Dataset, name: str, info: LabelSetInfo, rows: Iterable[Question], *, overwrite: bool = False
) -> Dataset:
    with edit_labels(dataset) as draft:
        check_new_name(draft.dataset, name, overwrite=overwrite)
        draft.add_labels(name, info, by_split(rows), replace=overwrite)
    return draft.dataset
