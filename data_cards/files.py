"""Writing that a crash cannot leave half done, and locks that a crash cannot leave held."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data_cards.errors import PrefkitError

STATE_FOLDER = ".prefkit"
"""Locks and progress records. Not part of a dataset or a run."""


def partial_name(path: Path) -> Path:
    """Where ``path`` is written before it is renamed."""
    return path.with_name(f".{path.name}.partial")


def write_atomically(path: Path, content: bytes) -> None:
    """Replace ``path`` with ``content``, whole or not at all. The caller holds the folder's lock."""
    partial = partial_name(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if partial.is_file():
            partial.unlink()
        raise PrefkitError(
            f"Cannot write {path}: {error.strerror}. Finished files are kept; "
            "free some space or fix the permissions, and try again."
        ) from None


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode())


@contextmanager
def locked(folder: Path, name: str = "lock", wait: float = 0) -> Iterator[None]:
    """Hold one of ``folder``'s locks, waiting up to ``wait`` seconds for another process to release it."""
    import filelock

    lock = filelock.FileLock(folder / STATE_FOLDER / name)
    try:
        (folder / STATE_FOLDER).mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=wait)
    except filelock.Timeout:
        raise PrefkitError(
            f"Another prefkit command is writing to {folder}. Wait for it to end, or choose another folder."
        ) from None
    except OSError as error:
        raise PrefkitError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    try:
        yield
    finally:
        lock.release()
