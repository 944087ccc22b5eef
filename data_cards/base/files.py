"""Writing that a crash cannot leave half done, and locks that a crash cannot leave held."""

import errno
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError

STATE_FOLDER = ".prefkit"
"""Locks and progress records. Not part of a dataset or a run."""
Content = bytes | Callable[[BinaryIO], object]
"""A file's bytes, or a function that writes them."""


class BusyError(PrefkitError):
    """Another command holds the lock."""


class DiskFullError(PrefkitError):
    """The disk, or the user's quota on it, has no room."""


def partial_name(path: Path) -> Path:
    """Where ``path`` is written before it is renamed."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Turn a full disk, or any other ``OSError``, into a message about ``path``."""
    try:
        yield
    except OSError as error:
        kept = f"Cannot write {path}: {error.strerror or error}. Finished files are kept"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFullError(f"{kept}; free some space, and try again.") from None
        raise PrefkitError(f"{kept}; free some space or fix the permissions, and try again.") from None


def temporary_file(folder: Path, buffering: int = -1) -> IO[bytes]:
    """A file without a name, on the disk that ``folder`` is or will be on."""
    with writing(f"to {folder}"):
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        return tempfile.TemporaryFile(dir=nearest, buffering=buffering)


def check_writable(folder: Path) -> None:
    """Refuse a folder that is read-only or full, or that cannot be made. Nothing is left behind."""
    with writing(f"to {folder}"), temporary_file(folder, buffering=0) as file:
        file.write(bytes(4096))


def refuse_existing(path: Path) -> None:
    if path.exists():
        raise PrefkitError(f"{path} exists. Choose another --out, or add --overwrite to replace it.")


def cache_folder() -> Path:
    """For what can be fetched or computed again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "prefkit"


def write_atomically(path: Path, content: Content, *, overwrite: bool = True) -> None:
    """Write ``path`` whole or not at all. Two writers take turns, and without ``overwrite`` the second is refused."""
    with staged(path, content):
        if not overwrite:
            refuse_existing(path)


@contextmanager
def staged(path: Path, content: Content) -> Iterator[None]:
    """Put ``content`` on disk now, and in the place of ``path`` once the block has ended without an error."""
    partial = partial_name(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _sole_use(partial):
            try:
                with partial.open("wb") as file:
                    if callable(content):
                        content(file)
                    else:
                        file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                yield
                partial.replace(path)
            except BaseException:
                partial.unlink(missing_ok=True)
                raise


@contextmanager
def _sole_use(partial: Path) -> Iterator[None]:
    """The file is its own lock, so none is left beside a user's files, and the next writer takes over a dead one's."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    while True:
        with partial.open("ab") as file:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                ours = os.path.samestat(os.fstat(file.fileno()), partial.stat())
            except FileNotFoundError:  # The writer before us has renamed it.
                ours = False
            if ours:
                yield
                return


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode()


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json_bytes(value))


@contextmanager
def locked(folder: Path, name: str = "lock", wait: float = 0) -> Iterator[None]:
    """Hold one of ``folder``'s locks, waiting up to ``wait`` seconds for another process to release it.

    Whatever changes a dataset or a run holds the one named ``lock``.
    """
    import filelock

    lock = filelock.FileLock(folder / STATE_FOLDER / name)
    try:
        (folder / STATE_FOLDER).mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=min(wait, 2))
        except filelock.Timeout:
            if wait <= 2:
                raise
            notice(f"Waiting for another prefkit command, which is using {folder}.")
            lock.acquire(timeout=wait - 2)
    except filelock.Timeout:
        raise BusyError(
            f"Another prefkit command is writing to {folder}. Wait for it to end, or choose another folder."
        ) from None
    except OSError as error:
        raise PrefkitError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    try:
        yield
    finally:
        lock.release()
