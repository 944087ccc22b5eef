"""Arrays that are in memory while the budget lasts, and after that in scratch files.

A scratch file has no name, so it is gone with its process, however that ends. It lies in the cache folder, since
``/tmp`` is often itself memory.
"""

import functools
import math
import mmap
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from data_cards.base.errors import PrefkitError
from data_cards.base.files import DiskFullError, cache_folder
from data_cards.format.records import Episode
from data_cards.format.schema import ARRAY_COLUMNS

USUAL_GB = 0.6
MEMORY_HELP = (
    "Memory for the data's arrays and frames. The rest waits in scratch files, and no result changes. "
    f"[default: {USUAL_GB}]"
)


class Budget:
    """A count of the bytes in use, out of ``size``."""

    def __init__(self, size: float) -> None:
        self.size, self.used = size, 0

    def fits(self, size: int, share: float = 1.0) -> bool:
        """Whether ``size`` more bytes would leave no more than a ``share`` of the budget in use."""
        return self.used + size <= share * self.size

    def charge(self, owner: object, size: int) -> None:
        """Count ``size`` bytes for as long as ``owner`` lives."""
        self._add(size)
        weakref.finalize(owner, self._add, -size).atexit = False

    def _add(self, size: int) -> None:
        self.used += size


_USUAL = Budget(USUAL_GB * 1e9)
_current: ContextVar[Budget] = ContextVar("budget", default=_USUAL)


def current_budget() -> Budget:
    return _current.get()


@contextmanager
def memory_budget(gb: float | None) -> Iterator[None]:
    """Within the block, training, scoring and export keep at most ``gb`` gigabytes of arrays and frames in memory.

    The rest waits in scratch files, and no result changes. ``None`` leaves the budget as it is.
    """
    if gb is not None and not gb >= 0:
        raise PrefkitError(f"--memory-gb should be at least 0, not {gb}.")
    token = _current.set(current_budget() if gb is None else Budget(gb * 1e9))
    try:
        yield
    finally:
        _current.reset(token)


_EPISODES_SHARE = 0.25
"""Episodes are mostly read once, so they leave the budget to the arrays that batches are drawn from."""
_WRITE_BYTES = 1 << 15
"""Linux caches a file in pieces as large as its writes, and maps a whole piece when one byte of it is read."""
_TRIM_SECONDS = 0.01
_mappings: list[weakref.ref[mmap.mmap]] = []
_mappings_lock = threading.Lock()


@dataclass(frozen=True)
class Place:
    """Where an array is in a scratch file."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def within(self, content: mmap.mmap) -> NDArray[Any]:
        return np.ndarray(self.shape, self.dtype, content, self.offset)


class Scratch:
    """Arrays end to end in a file, which is made when the first of them comes."""

    def __init__(self) -> None:
        self._size = 0

    def append(self, array: NDArray[Any]) -> Place:
        place, content = Place(self._size, array.shape, array.dtype), array.ravel().view(np.uint8).data
        with self._explained():
            while content:
                written = os.pwrite(self._file.fileno(), content[:_WRITE_BYTES], self._size)
                content, self._size = content[written:], self._size + written
        return place

    def keep(self, array: NDArray[Any], budget: Budget, share: float = 1.0) -> NDArray[Any] | Place:
        """``array`` itself if it fits in a ``share`` of ``budget``, and otherwise its place here."""
        if not budget.fits(array.nbytes, share):
            return self.append(array)
        budget.charge(array, array.nbytes)
        return array

    def read(self, kept: NDArray[Any] | Place) -> NDArray[Any]:
        """What :meth:`keep` was given."""
        if not isinstance(kept, Place):
            return kept
        array = np.empty(kept.shape, kept.dtype)
        os.preadv(self._file.fileno(), [array.data], kept.offset)
        return array

    def mapped(self) -> mmap.mmap:
        """The whole file. Of its pages, only those that were read in the last moment count as the process's memory."""
        with self._explained():
            content = mmap.mmap(self._file.fileno(), self._size)
        with _mappings_lock:
            _mappings.append(weakref.ref(content))
            if len(_mappings) == 1:
                _start_trimming()
        return content

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        cache_folder().mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=cache_folder(), buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DiskFullError(
                f"Cannot write a scratch file in {cache_folder()}: {error.strerror}. Raise --memory-gb, so that less "
                "of the data has to wait there; or free some space, or move that folder with XDG_CACHE_HOME."
            ) from None


def concatenated(blocks: Iterable[NDArray[Any]], shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """``blocks`` end to end, which makes an array of ``shape``. Only one of them need exist at a time."""
    budget, size = current_budget(), math.prod(shape) * np.dtype(dtype).itemsize
    if size and not budget.fits(size):
        scratch = Scratch()
        for block in blocks:
            scratch.append(block.astype(dtype, copy=False))
        return Place(0, shape, np.dtype(dtype)).within(scratch.mapped())
    whole, filled = np.empty(shape, dtype), 0
    budget.charge(whole, size)
    for block in blocks:
        whole[filled : filled + len(block)] = block
        filled += len(block)
    return whole


def held_episodes(episodes: Iterable[Episode], share: float = _EPISODES_SHARE) -> list[Episode]:
    """``list(episodes)``, where the arrays of those past a ``share`` of the budget are views of a scratch file."""
    budget, scratch = current_budget(), Scratch()
    held: list[Episode] = []
    waiting: list[tuple[Episode, dict[str, Place]]] = []
    for episode in episodes:
        arrays = {name: array for name in ARRAY_COLUMNS if (array := getattr(episode, name)) is not None}
        # An episode keeps its whole shard in memory, so none stays once one has gone.
        if not waiting and budget.fits(size := sum(array.nbytes for array in arrays.values()), share):
            budget.charge(episode.actions, size)
            held.append(episode)
        else:
            bare: dict[str, Any] = dict.fromkeys(arrays)
            waiting.append((replace(episode, **bare), {name: scratch.append(array) for name, array in arrays.items()}))
    if waiting:
        content = scratch.mapped()
        for episode, places in waiting:
            views: dict[str, Any] = {name: place.within(content) for name, place in places.items()}
            held.append(replace(episode, **views))
    return held


def _start_trimming() -> None:
    threading.Thread(target=_trim, name="prefkit-scratch", daemon=True).start()


def _trim() -> None:
    """Unmap the pages that were read, for as long as a file is mapped. They stay in the system's cache.

    The kernel would take them back when short of memory, but a scheduler counts them, and ends a job that has too many.
    """
    while True:
        time.sleep(_TRIM_SECONDS)
        with _mappings_lock:
            _mappings[:] = filter(_trimmed, _mappings)
            if not _mappings:
                return


def _trimmed(mapping: weakref.ref[mmap.mmap]) -> bool:
    if (content := mapping()) is not None:
        content.madvise(mmap.MADV_DONTNEED)
    return content is not None


def _after_fork() -> None:
    """A child, such as a loader's worker, has its parent's mappings but not its thread."""
    if _mappings:
        _start_trimming()
    _mappings_lock.release()


os.register_at_fork(before=_mappings_lock.acquire, after_in_parent=_mappings_lock.release, after_in_child=_after_fork)
