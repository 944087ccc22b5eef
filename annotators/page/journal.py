"""A person's answers, one JSON line each, on disk before they are acknowledged. Lines are only ever added."""

import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from annotators.label_sets import check_new_name
from data_cards.errors import PrefkitError
from data_cards.files import locked, write_atomically
from data_cards.names import check_label_name
from data_cards.reader import Dataset, open_dataset
from data_cards.writer import journal_path

Choice = Literal["a", "b", "tie", "skip"]
_Line = TypeVar("_Line", bound=BaseModel)


class Header(BaseModel):
    """The first line."""

    format_version: Literal[1] = 1
    journal: str
    """A random id, which the label set records, so that it is never replaced from another journal."""
    reasons_for: str | None = None
    """The label set being explained, where only reasons are asked for."""


class Entry(BaseModel):
    pair_id: str
    choice: Choice | Literal["undo"]
    """In the dataset's terms, whichever side the page showed a on."""
    reason: str | None = None
    left: Literal["a", "b"] | None = None
    """The segment that was shown on the left."""
    time: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="milliseconds"))


class Journal:
    """An open journal. Get one from :func:`open_journal`."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self._descriptor = descriptor
        self.answers: dict[str, Entry] = {}
        """The answers that stand, by pair id, oldest first."""
        self.length = 0
        """The number of entries, undone ones and undos included."""
        content = path.read_bytes()
        *lines, last = content.split(b"\n")
        # A crash can cut the last line short. That answer was never acknowledged, so it is asked for again.
        whole = last.rstrip().endswith(b"}") and _parses(last)
        header, *entries = [*lines, *[last] * whole] or [b""]
        self.header = self._parse(Header, 1, header)
        for number, line in enumerate(entries, start=2):
            if line.strip():
                self._apply(self._parse(Entry, number, line))
        if whole:
            os.write(descriptor, b"\n")
        elif last:
            os.ftruncate(descriptor, len(content) - len(last))

    def append(self, entry: Entry) -> None:
        line, size = _encode(entry), os.fstat(self._descriptor).st_size
        try:
            while line:
                line = line[os.write(self._descriptor, line) :]
            os.fsync(self._descriptor)
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(self._descriptor, size)
            raise PrefkitError(f"Not saved: {error.strerror}. Free some space, and answer again.") from None
        self._apply(entry)

    def _apply(self, entry: Entry) -> None:
        self.length += 1
        self.answers.pop(entry.pair_id, None)
        if entry.choice != "undo":
            self.answers[entry.pair_id] = entry

    def _parse(self, model: type[_Line], number: int, line: bytes) -> _Line:
        try:
            return model.model_validate_json(line)
        except ValidationError:
            raise PrefkitError(
                f"{self.path}, line {number}, is damaged or from a newer prefkit. Mend it, or restore the file."
            ) from None


@contextmanager
def open_journal(dataset: Dataset, name: str, reasons_for: str | None) -> Iterator[Journal]:
    """Go on with the journal ``name``, or begin it. One that stays empty is removed again."""
    check_label_name(name)
    path = journal_path(dataset.root, name)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(dataset.root, f"journal-{name}.lock"))
        except PrefkitError:
            if not path.exists():
                raise
            raise PrefkitError(
                f"Another page is open for the name {name!r}, or {dataset.root} is read-only. "
                "Use that page, or choose another --name."
            ) from None
        with locked(dataset.root, wait=300):
            if not path.exists():
                check_new_name(open_dataset(dataset.root), name)
                write_atomically(path, _encode(Header(journal=uuid.uuid4().hex, reasons_for=reasons_for)))
                _sync_folders(path.parent, dataset.root)
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        stack.callback(os.close, descriptor)
        journal = Journal(path, descriptor)
        if (begun := journal.header.reasons_for) != reasons_for:
            flags = f"with --reasons-only --labels {begun}" if begun else "without --reasons-only"
            raise PrefkitError(f"The name {name!r} was begun {flags}. Go on that way, or choose another --name.")
        try:
            yield journal
        finally:
            # The dataset may have been moved aside meanwhile, and the path may now be someone else's.
            if not journal.length and path.exists() and os.path.samestat(path.stat(), os.fstat(descriptor)):
                path.unlink()


def _encode(line: BaseModel) -> bytes:
    return line.model_dump_json(exclude_none=True).encode() + b"\n"


def _parses(line: bytes) -> bool:
    for model in (Entry, Header):
        with suppress(ValidationError):
            model.model_validate_json(line)
            return True
    return False


def _sync_folders(*folders: Path) -> None:
    """Make a new file's name survive a power cut, where the file system allows it."""
    for folder in folders:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
