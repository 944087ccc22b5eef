"""A person's journal: what its lines hold, and going on with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from annotators.journal import Entry, Header, Journal, open_journal, sole_writer
from annotators.label_sets import check_new_name, check_room
from data_cards.base.errors import PrefkitError
from data_cards.format.folders import check_label_name
from data_cards.store.reader import Dataset, open_dataset
from data_cards.store.writer import journal_path


class PersonHeader(Header):
    reasons_for: str | None = None
    """The label set being explained, where only reasons are asked for."""


class Answer(Entry):
    left: Literal["a", "b"] | None = None
    """The segment that was shown on the left. It is b only in lines from prefkit 0.1.0."""
    typed: str | None = None
    """The reason as it was typed, where prefkit 0.1.0 reworded it."""


PersonJournal = Journal[PersonHeader, Answer]


@contextmanager
def person_journal(dataset: Dataset, name: str, reasons_for: str | None) -> Iterator[PersonJournal]:
    check_label_name(name)
    check_room(dataset, name)
    root, header = dataset.root, PersonHeader(reasons_for=reasons_for)
    path = journal_path(root, name)
    busy = f"Another page is open for the name {name!r}. Use that page, or choose another --name."
    with (
        sole_writer(root, name, path, busy),
        open_journal(root, path, header, Answer, lambda: check_new_name(open_dataset(root), name)) as journal,
    ):
        if (begun := journal.header.reasons_for) != reasons_for:
            flags = f"with --reasons-only --labels {begun}" if begun else "without --reasons-only"
            raise PrefkitError(f"The name {name!r} was begun {flags}. Go on that way, or choose another --name.")
        yield journal
