"""Costly answers, a person's or a teacher's: one JSON line each, on disk as they arrive. Lines are only ever added."""

import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Generic, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from annotators.label_sets import check_new_name, unused_path
from data_cards import PrefkitError, open_dataset
from data_cards.base.console import notice
from data_cards.base.files import STATE_FOLDER, BusyError, locked, write_atomically


class Header(BaseModel):
    """The first line."""

    format_version: Literal[1] = 1
    journal: str = Field(default_factory=lambda: uuid.uuid4().hex)
    """A random id, which a person's label set records, so that it is never replaced from another journal."""


class Entry(BaseModel):
    pair_id: str
    choice: Literal["a", "b", "tie", "skip", "undo"]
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
    """A journal as it stands on disk. To add to one, get it from :func:`open_journal`."""

    def __init__(self, path: Path, header_type: type[_Header], entry_type: type[_Entry]) -> None:
        self.path, self._descriptor = path, -1
        self.answers: dict[str, _Entry] = {}
        """The answers that stand, by key, oldest first."""
        self.undone: dict[str, list[_Entry]] = {}
        """The answers that were taken back, by key, oldest first."""
        self.length = 0
        """The number of entries, undone ones and undos included."""
        content = path.read_bytes()
        last = content.rpartition(b"\n")[2]
        try:
            json.loads(last)
        except ValueError:  # A crash cut it short. That answer was never acknowledged, so it is asked for again.
            content = content.removesuffix(last)
        self._whole_bytes, self._ended = len(content), content.endswith(b"\n")
        header, *entries = content.split(b"\n")
        self.header = self._parse(header_type, 1, header)
        for number, line in enumerate(entries, start=2):
            if line.strip():
                self._apply(self._parse(entry_type, number, line))

    @contextmanager
    def appending(self) -> Iterator[None]:
        """Mend the last line, and take entries until the block ends. A journal that stays empty is removed."""
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        try:
            os.ftruncate(self._descriptor, self._whole_bytes)
            if not self._ended:
                os.write(self._descriptor, b"\n")
            yield
        finally:
            if not self.length and self.in_place():
                self.path.unlink()
            os.close(self._descriptor)

    def in_place(self) -> bool:
        """Whether ``path`` is still this journal. Its dataset may have been moved aside, and another put there."""
        return self.path.exists() and os.path.samestat(self.path.stat(), os.fstat(self._descriptor))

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
                f"{self.path}, line {number}, is damaged or from a newer prefkit. Fix it, or restore the file."
            ) from None


@contextmanager
def open_journal(
    path: Path,
    header: _Header,
    entry_type: type[_Entry],
    goes_on: Callable[[Journal[_Header, _Entry]], bool],
    *,
    overwrite: bool | None = None,
) -> Iterator[Journal[_Header, _Entry]]:
    """Go on with the journal at ``path``, as its only writer, or begin one with ``header``.

    ``goes_on`` says whether earlier answers are taken up or set aside. ``overwrite`` is as in ``check_new_name``.
    """
    root, name = path.parents[1], path.name.partition(".")[0]
    lock = root / STATE_FOLDER / f"journal-{name}.lock"
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(root, lock.name))
        except BusyError:
            raise PrefkitError(
                f"Another page or teacher is labelling as {name!r}. Use that one, or choose another --name."
            ) from None
        stack.callback(_remove_lock, lock, lock.stat(), path)
        journal = Journal(path, type(header), entry_type) if path.exists() else None
        if journal is None or not journal.length or not goes_on(journal):
            with locked(root, wait=300):
                if journal and journal.length:
                    notice(f"The earlier answers are set aside in {path.rename(unused_path(root, path.stem))}.")
                elif journal:
                    path.unlink()
                check_new_name(open_dataset(root), name, overwrite=overwrite)
                write_atomically(path, _encode(header))
                _sync_folders(path.parent, root)
            journal = Journal(path, type(header), entry_type)
        with journal.appending():
            yield journal


def _remove_lock(lock: Path, ours: os.stat_result, journal: Path) -> None:
    """A command that wrote nothing leaves nothing."""
    if not journal.exists() and lock.exists() and os.path.samestat(lock.stat(), ours):
        lock.unlink()


def _encode(line: BaseModel) -> bytes:
    return line.model_dump_json(exclude_none=True).encode() + b"\n"


def _sync_folders(*folders: Path) -> None:
    """Make a new file's name survive a power cut, where the file system allows it."""
    for folder in folders:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
