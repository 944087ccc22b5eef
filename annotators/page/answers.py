"""A person's journal, which is the record that counts, and keeping their label set in step with it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Literal

from annotators.journal import Entry, Header, Journal, open_journal
from annotators.label_sets import check_room, edit_labels
from annotators.questions import LABELS, Question, answered, by_split, recorded, stored_pairs
from annotators.settings import LabelSettings
from data_cards import Dataset, PrefkitError
from data_cards.base.console import notice
from data_cards.format.folders import check_label_name, label_config
from data_cards.format.manifest import LabelSetInfo, Manifest, read_manifest
from data_cards.store.writer import journal_marks, journal_path

_POLL_SECONDS = 0.5
_PAUSE_SECONDS = 2.0
_PAUSE_PER_SECOND_OF_WORK = 10
"""Refreshing a large dataset's card takes a while, and must leave the processor to the clips."""


class PersonHeader(Header):
    reasons_for: str | None = None
    """The label set being explained, where only reasons are asked for."""


class PersonEntry(Entry):
    left: Literal["a", "b"] | None = None
    """The segment that was shown on the left. It is b only in lines from prefkit 0.1.0."""
    typed: str | None = None
    """The reason as it was typed, where prefkit 0.1.0 reworded it."""


PersonJournal = Journal[PersonHeader, PersonEntry]
Snapshot = tuple[int, dict[str, PersonEntry]]
"""A journal's length, and the answers that stood then."""


def person_journal(dataset: Dataset, name: str, reasons_for: str | None) -> AbstractContextManager[PersonJournal]:
    def goes_on(journal: PersonJournal) -> bool:
        if (begun := journal.header.reasons_for) != reasons_for:
            flags = f"with --reasons-only --labels {begun}" if begun else "without --reasons-only"
            raise PrefkitError(f"The name {name!r} was begun {flags}. Go on that way, or choose another --name.")
        return True

    check_label_name(name)
    check_room(dataset, name)
    return open_journal(journal_path(dataset.root, name), PersonHeader(reasons_for=reasons_for), PersonEntry, goes_on)


class Publisher:
    """Writes the label set ``name`` from the answers in ``journal``."""

    def __init__(self, dataset: Dataset, name: str, settings: LabelSettings, journal: PersonJournal) -> None:
        self._dataset, self._name, self._journal = dataset, name, journal
        self._settings = recorded(settings)
        self._pairs = stored_pairs(dataset)
        self._explained = stored_pairs(dataset, settings.labels) if settings.reasons_only else None
        if unknown := journal.answers.keys() - self._pairs.keys():
            raise PrefkitError(
                f"{journal.path} answers {min(unknown)}, which is no pair of this dataset. Move it back."
            )
        self._published = self._published_length(read_manifest(dataset.root), journal.length)

    def publish(self, snapshot: Snapshot) -> None:
        length, answers = snapshot
        if length == self._published:
            return
        rows = list(self._rows(answers))
        skipped = sum(entry.choice == "skip" for entry in answers.values())
        progress = {"journal": self._journal.header.journal, "journal_entries": length, "skipped": skipped}
        progress["last_entry"] = "".join(journal_marks(self._journal.path)[length - 1 : length])
        info = LabelSetInfo(origin="people", annotator=self._name, settings=self._settings | progress)
        with edit_labels(self._dataset) as draft:
            self._published_length(draft.manifest, length)
            if rows:
                draft.add_labels(self._name, info, by_split(rows), replace=True)
            else:  # Every answer is a skip, or was undone.
                draft.manifest.label_sets.pop(self._name, None)
                for path in draft.manifest.shards(label_config(self._name)):
                    draft.remove_file(path)
        self._published = length

    @contextmanager
    def following(self, snapshot: Callable[[], Snapshot], finished: Callable[[], bool]) -> Iterator[None]:
        """Publish now, from time to time while answers come, as soon as the last one is in, and at the end."""
        stop = threading.Event()

        def follow() -> None:
            due, warned = time.monotonic() + _PAUSE_SECONDS, ""
            while not stop.wait(_POLL_SECONDS):
                if (began := time.monotonic()) < due and (warned or not finished()):
                    continue
                try:
                    self.publish(snapshot())
                except (PrefkitError, OSError) as error:
                    if warned != str(error):
                        notice(f"warning: {error} The answers are safe in the journal.")
                    warned = str(error)
                due = time.monotonic() + _PAUSE_SECONDS + _PAUSE_PER_SECOND_OF_WORK * (time.monotonic() - began)

        self.publish(snapshot())
        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            self.publish(snapshot())

    def _published_length(self, manifest: Manifest, length: int) -> int:
        """How much of the journal the label set holds. It must hold nothing that the journal lacks."""
        if (info := manifest.label_sets.get(self._name)) is None:
            return 0
        if info.settings.get("journal") != self._journal.header.journal or info.settings["journal_entries"] > length:
            raise PrefkitError(
                f"The label set {self._name!r} holds labels that {self._journal.path} does not, and they would be "
                "lost. Restore the journal that made them, or choose another --name."
            )
        return info.settings["journal_entries"]

    def _rows(self, answers: dict[str, PersonEntry]) -> Iterator[Question]:
        if self._explained is None:
            for pair_id, entry in answers.items():
                if entry.choice != "skip":
                    yield answered(self._pairs[pair_id], self._name, LABELS[entry.choice], entry.reason)
        elif any(entry.reason for entry in answers.values()):
            for pair_id, row in self._explained.items():
                given = answers.get(pair_id)
                # A reason stands only while the label is still the one that it was written for.
                reason = given.reason if given and given.choice == row.pair.choice else None
                yield row.changed(reason=reason, reason_key=None)
