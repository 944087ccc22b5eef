"""Costly answers, a person's or a teacher's: one JSON line each, on disk as they arrive. Lines are only ever added."""

import itertools
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Generic, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from data_cards.base.errors import PrefkitError
from data_cards.base.files import STATE_FOLDER, BusyError, locked, write_atomically
from data_cards.store.writer import journal_path

Choice = Literal["a", "b", "tie", "skip"]
_READ_ONLY = -1


class Header(BaseModel):
    """The first line."""

    format_version: Literal[1] = 1
    journal: str = Field(default_factory=lambda: uuid.uuid4().hex)
    """A random id, which a person's label set records, so that it is never replaced from another journal."""


class Entry(BaseModel):
    pair_id: str
    choice: Choice | Literal["undo"]
    reason: str | None = None
    time: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="milliseconds"))

    @property
    def key(self) -> str:
        """What it answers. A later entry with the same key takes its place."""
        return self.pair_id


_Header = TypeVar("_Header", bound=Header)
_Entry = TypeVar("_Entry", bound=Entry)
_Line = TypeVar("_Line", bound=BaseModel)


class Journal(Generic[_Header, _Entry]):
    """An open journal. Get one from :func:`open_journal`."""

    def __init__(self, path: Path, descriptor: int, header_type: type[_Header], entry_type: type[_Entry]) -> None:
        self.path = path
        self._descriptor = descriptor
        self.answers: dict[str, _Entry] = {}
        """The answers that stand, by key, oldest first."""
        self.undone: dict[str, list[_Entry]] = {}
        """The answers that were taken back, by key, oldest first."""
        self.length = 0
        """The number of entries, undone ones and undos included."""
        content = path.read_bytes()
        *lines, last = content.split(b"\n")
        # A crash can cut the last line short. That answer was never acknowledged, so it is asked for again.
        whole = last.rstrip().endswith(b"}") and _parses(entry_type if lines else header_type, last)
        if whole:
            lines.append(last)
        header, *entries = lines or [b""]
        self.header = self._parse(header_type, 1, header)
        for number, line in enumerate(entries, start=2):
            if line.strip():
                self._apply(self._parse(entry_type, number, line))
        if descriptor == _READ_ONLY:
            return
        if whole:
            os.write(descriptor, b"\n")
        elif last:
            os.ftruncate(descriptor, len(content) - len(last))

    def append(self, entry: _Entry) -> None:
        line, size = _encode(entry), os.fstat(self._descriptor).st_size
        try:
            while line:
                line = line[os.write(self._descriptor, line) :]
            os.fsync(self._descriptor)
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(self._descriptor, size)
            raise PrefkitError(f"Not saved: {error.strerror}. Free some space, and try again.") from None
        self._apply(entry)

    def _apply(self, entry: _Entry) -> None:
        self.length += 1
        earlier = self.answers.pop(entry.key, None)
        if entry.choice != "undo":
            self.answers[entry.key] = entry
        elif earlier is not None:
            self.undone.setdefault(entry.key, []).append(earlier)

    def _parse(self, model: type[_Line], number: int, line: bytes) -> _Line:
        try:
            return model.model_validate_json(line)
        except ValidationError:
            raise PrefkitError(
                f"{self.path}, line {number}, is damaged or from a newer prefkit. Mend it, or restore the file."
            ) from None


def read_journal(path: Path, header_type: type[_Header], entry_type: type[_Entry]) -> Journal[_Header, _Entry]:
    """The journal as it stands, without a lock and without mending its last line. Nothing can be added."""
    return Journal(path, _READ_ONLY, header_type, entry_type)


def teacher_journal_path(root: Path, name: str) -> Path:
    """Where a teacher's answers are until its label set is written. No name has a dot, so this is no person's."""
    return journal_path(root, f"{name}.teacher")


def unused_path(root: Path, stem: str) -> Path:
    """The first of ``STEM-1.jsonl``, ``STEM-2.jsonl`` and so on that is not among the journals."""
    return next(path for n in itertools.count(1) if not (path := journal_path(root, f"{stem}-{n}")).exists())


@contextmanager
def sole_writer(root: Path, name: str, path: Path, busy: str) -> Iterator[None]:
    """Keep other commands from the journal at ``path``, of the label set ``name``. ``busy`` is what they are told."""
    lock = f"journal-{name}.lock"
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(root, lock))
        except BusyError:
            raise PrefkitError(busy) from None
        held = (root / STATE_FOLDER / lock).stat()
        try:
            yield
        finally:
            if not path.exists():
                _remove(root / STATE_FOLDER / lock, held)


@contextmanager
def open_journal(
    root: Path, path: Path, header: _Header, entry_type: type[_Entry], check_new: Callable[[], None]
) -> Iterator[Journal[_Header, _Entry]]:
    """Go on with the journal at ``path``, or begin it with ``header``. One that stays empty is removed again.

    The caller is its :func:`sole_writer`. ``check_new`` runs under the dataset's lock, before a journal is begun.
    """
    with locked(root, wait=300):
        if not path.exists():
            check_new()
            write_atomically(path, _encode(header))
            _sync_folders(path.parent, root)
    with ExitStack() as stack:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        stack.callback(os.close, descriptor)
        journal = Journal(path, descriptor, type(header), entry_type)
        try:
            yield journal
        finally:
            if not journal.length:
                _remove(path, os.fstat(descriptor))


def _remove(path: Path, ours: os.stat_result) -> None:
    # The dataset may have been moved aside meanwhile, and the path may now be someone else's.
    if path.exists() and os.path.samestat(path.stat(), ours):
        path.unlink()


def _encode(line: BaseModel) -> bytes:
    return line.model_dump_json(exclude_none=True).encode() + b"\n"


def _parses(model: type[BaseModel], line: bytes) -> bool:
    try:
        model.model_validate_json(line)
    except ValidationError:
        return False
    return True


def _sync_folders(*folders: Path) -> None:
    """Make a new file's name survive a power cut, where the file system allows it."""
    for folder in folders:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
