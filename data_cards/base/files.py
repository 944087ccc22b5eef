"""Writing that a crash cannot leave half done, and locks that a crash cannot leave held."""

import errno
import json
import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO

from data_cards.base import limits
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError, brief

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


TOO_DEEP = f"it is nested past the limit of {limits.NESTING} levels"
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def read_json(path: Path, fix: str) -> dict[str, Any]:
    """The JSON object in ``path``. Anything else is a :class:`PrefkitError` that ends in the sentence ``fix``."""
    refuse_lfs_pointer(path)
    try:
        if not isinstance(value := parse_json(read_document(path)), dict):
            raise ValueError("it is not a JSON object")
    except OSError as error:
        raise PrefkitError(f"Cannot read {path}: {error.strerror}. {fix}") from None
    except ValueError as error:
        raise PrefkitError(f"{path} is damaged: {error}. {fix}") from None
    return value


def read_document(path: Path) -> str:
    """The text of a file in one of the encodings that JSON and YAML allow."""
    _check_size(path.stat().st_size)
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise ValueError("it is not saved as UTF-8") from None


def parse_json(text: str | bytes) -> Any:
    """As ``json.loads``, which by itself would spend a gigabyte on a file of empty lists."""
    content = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    _check_size(len(content))
    containers = content.count(b"[") + content.count(b"{")
    if containers + content.count(b",") > limits.JSON_VALUES:
        raise ValueError(f"it holds more than the limit of {limits.JSON_VALUES:,} values")
    try:
        value = json.loads(text)
        too_deep = containers > limits.NESTING and _depth(value) > limits.NESTING
    except RecursionError:
        too_deep = True
    except ValueError as error:
        raise ValueError(f"it is not JSON ({brief(error)})") from None
    if too_deep:
        raise ValueError(TOO_DEEP)
    return value


def _depth(value: Any) -> int:
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _check_size(size: int) -> None:
    if size > limits.DOCUMENT_MB * 1e6:
        raise ValueError(f"it has {size / 1e6:,.0f} MB, past the limit of {limits.DOCUMENT_MB} MB")


def check_yaml(text: str) -> None:
    """Refuse ``text`` unless it is YAML within the limits. Nothing is built, so aliases cost nothing."""
    import yaml

    sizes: dict[str | None, int] = {}  # The values that each anchor stands for.
    opened: list[tuple[str | None, int]] = []
    values = 0
    try:
        for event in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            if isinstance(event, yaml.CollectionStartEvent):
                sizes[event.anchor] = limits.YAML_VALUES  # An alias inside its own anchor never ends.
                opened.append((event.anchor, values))
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before = opened.pop()
                sizes[anchor] = values - before
            if len(opened) > limits.NESTING:
                raise ValueError(TOO_DEEP)
            if values > limits.YAML_VALUES:
                raise ValueError(f"it holds more than the limit of {limits.YAML_VALUES:,} values")
    except yaml.YAMLError as error:
        if "flow level" in str(error):  # libyaml looks ahead, and may meet its own limit first.
            raise ValueError(TOO_DEEP) from None
        said = " ".join(str(error).replace('"<unicode string>", ', "").split())
        raise ValueError(f"it is not YAML ({said})") from None


def refuse_lfs_pointer(path: Path) -> None:
    """Raise if ``path`` is what Git leaves when it clones without LFS. Its reader explains any other fault."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            git = f"git -C {shlex.quote(str(path.parent))} lfs"
            raise PrefkitError(
                f"{path} is a Git LFS pointer: the clone did not fetch its content. "
                f"Install Git LFS, and run: {git} install --local && {git} pull"
            )
