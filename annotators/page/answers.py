"""A person's journal, which is the record that counts, and keeping their label set in step with it."""

import shlex
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Literal

from annotators.grades import GRADES, episode_pair, grade_of, graded_pairs
from annotators.journal import Entry, Header, Journal, open_journal
from annotators.label_sets import check_room, edit_labels, inherited_grades
from annotators.page.agenda import Agenda
from annotators.questions import LABELS, Question, Rows, answered, by_split, recorded, stored_pairs
from annotators.settings import LabelSettings
from data_cards import Dataset, Grade, PrefkitError
from data_cards.base.console import notice
from data_cards.format.folders import QUERIES, check_label_name
from data_cards.format.manifest import LabelSetInfo, Manifest, read_manifest
from data_cards.store.catalog import catalog
from data_cards.store.writer import journal_marks, journal_path

_POLL_SECONDS = 0.5
_PAUSE_SECONDS = 2.0
_PAUSE_PER_SECOND_OF_WORK = 10
"""Refreshing a large dataset's card takes a while, and must leave the processor to the clips."""


class PersonHeader(Header):
    format_version: Literal[1, 2] = 1  # type: ignore[assignment]
    """It is 2 with ``aspects``, whose answers prefkit 0.1.0 would take for overall ones."""
    aspects: list[str] | None = None
    reasons_for: str | None = None
    """The label set being explained, where only reasons are asked for."""
    grades: Literal[True] | None = None
    """Whether episodes are graded. An entry's ``pair_id`` is then an episode's id, and its ``choice`` the grade."""


class PersonEntry(Entry):
    choice: Literal["a", "b", "tie", "1", "2", "3", "4", "5", "skip", "undo"]  # type: ignore[assignment]
    episodes: tuple[str, str] | None = None
    """Those of a pair, since one that the page chose may be stored nowhere else."""
    left: Literal["a", "b"] | None = None
    """The segment that was shown on the left. It is b only in lines from prefkit 0.1.0."""
    typed: str | None = None
    """The reason as it was typed, where prefkit 0.1.0 reworded it."""
    aspect: str | None = None
    awaits_reason: Literal[True] | None = None
    """Whether the page went on to ask why. The choice counts, and a later entry repeats it with any reason."""

    @property
    def key(self) -> str:
        return answer_key(self.pair_id, self.aspect)


def answer_key(pair_id: str, aspect: str | None) -> str:
    return f"{pair_id} {aspect}" if aspect else pair_id


PersonJournal = Journal[PersonHeader, PersonEntry]
Snapshot = tuple[int, dict[str, PersonEntry]]
"""A journal's length, and the answers that stood then."""


def person_journal(dataset: Dataset, name: str, settings: LabelSettings) -> AbstractContextManager[PersonJournal]:
    header = PersonHeader(
        format_version=2 if settings.aspects else 1,
        aspects=list(settings.aspects) if settings.aspects else None,
        reasons_for=dataset.label_set(settings.labels) if settings.reasons_only else None,
        grades=True if settings.grade else None,
    )

    def goes_on(journal: PersonJournal) -> bool:
        if journal.header.grades != header.grades:
            flags = "with --grade" if journal.header.grades else "without --grade"
        elif {*(aspects := journal.header.aspects or ())} != {*(header.aspects or ())}:
            flags = f"with --aspects {shlex.quote(','.join(aspects))}" if aspects else "without --aspects"
        elif (begun := journal.header.reasons_for) != header.reasons_for:
            flags = f"with --reasons-only --labels {begun}" if begun else "without --reasons-only"
        else:
            return True
        raise PrefkitError(f"The name {name!r} was begun {flags}. Continue that way, or choose another --name.")

    check_label_name(name)
    check_room(dataset, name)
    return open_journal(journal_path(dataset.root, name), header, PersonEntry, goes_on)


class Publisher:
    """Writes the label set ``name`` from the answers in ``journal``."""

    def __init__(
        self, dataset: Dataset, name: str, settings: LabelSettings, journal: PersonJournal, agenda: Agenda
    ) -> None:
        self._dataset, self._name, self._journal, self._agenda = dataset, name, journal, agenda
        self._settings = recorded(settings) | ({"scale": GRADES} if settings.grade else {})
        self._explained = stored_pairs(dataset, settings.labels) if settings.reasons_only else None
        self._episodes = catalog(dataset) if settings.grade else {}
        self.earlier = {} if settings.grade else _answered_pairs(dataset, journal)
        """The pairs that the journal had answers to when it was opened."""
        if unknown := {e.pair_id for e in journal.answers.values()} - self.earlier.keys() - self._episodes.keys():
            raise PrefkitError(f"{journal.path} answers {min(unknown)}, which is not of this dataset. Move it back.")
        self._lock = threading.Lock()
        self._published = self._published_length(read_manifest(dataset.root), journal.length)

    def publish(self, snapshot: Snapshot) -> None:
        with self._lock:
            if snapshot[0] > self._published:
                self._publish(*snapshot)

    def _publish(self, length: int, answers: dict[str, PersonEntry]) -> None:
        grades = self._grades(answers)
        rows = graded_pairs(self._dataset, self._episodes, grades, self._name) if grades else list(self._rows(answers))
        skipped = sum(entry.choice == "skip" for entry in answers.values())
        progress = {"journal": self._journal.header.journal, "journal_entries": length, "skipped": skipped}
        progress["last_entry"] = "".join(journal_marks(self._journal.path)[length - 1 : length])
        info = LabelSetInfo(origin="people", annotator=self._name, settings=self._settings | progress)
        with edit_labels(self._dataset) as draft:
            self._published_length(draft.manifest, length)
            if rows:
                grades = grades or inherited_grades(draft.dataset, info)
                draft.add_labels(self._name, info, by_split(rows), grades, replace=True)
            else:  # Every answer is a skip, was undone, or is the same grade.
                draft.manifest.label_sets.pop(self._name, None)
                draft.remove_labels(self._name)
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

    def _grades(self, answers: dict[str, PersonEntry]) -> list[Grade]:
        given = ((name, entry) for name, entry in answers.items() if entry.choice.isdigit())
        return [grade_of(self._episodes[name], float(entry.choice), entry.reason, self._name) for name, entry in given]

    def _rows(self, answers: dict[str, PersonEntry]) -> Iterator[Question]:
        if self._explained is None:
            for entry in answers.values():
                if entry.choice != "skip":
                    question = self.earlier.get(entry.pair_id) or self._agenda.by_id[entry.pair_id]
                    yield answered(question.on(entry.aspect), self._name, LABELS[entry.choice], entry.reason)
        elif any(entry.reason for entry in answers.values()):
            for pair_id, row in self._explained.items():
                given = answers.get(pair_id)
                # A reason stands only while the label is still the one that it was written for.
                reason = given.reason if given and given.choice == row.pair.choice else None
                yield row.changed(reason=reason, reason_key=None)


def _answered_pairs(dataset: Dataset, journal: PersonJournal) -> Rows:
    has_pairs = dataset.label_sets or dataset.manifest.shards(QUERIES)
    answers = {entry.pair_id: entry for entry in journal.answers.values()}
    pairs = stored_pairs(dataset, only=None if journal.header.aspects else answers) if has_pairs and answers else {}
    pairs = {row.pair.pair_id: row for row in (stored.on(None) for stored in pairs.values())}
    if chosen := [entry.episodes for pair_id, entry in answers.items() if pair_id not in pairs]:
        episodes = catalog(dataset)
        known = (both for both in chosen if both and both[0] in episodes and both[1] in episodes)
        pairs |= {row.pair.pair_id: row for row in (episode_pair(dataset, episodes[a], episodes[b]) for a, b in known)}
    return {pair_id: pairs[pair_id] for pair_id in answers if pair_id in pairs}
