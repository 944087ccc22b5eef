"""Arrays that are in memory while a budget lasts, and after that in scratch files.

A scratch file has no name, so it is gone with its process, however that ends. It lies in the cache folder, since
``/tmp`` is often itself memory.
"""

import functools
import itertools
import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from data_cards.base.errors import PrefkitError
from data_cards.base.files import DiskFullError, cache_folder
from data_cards.format.records import ARRAY_COLUMNS, Episode

USUAL_GB = 0.6
Kept = Callable[[], NDArray[Any]]
"""Gives an array back, from memory or from a scratch file."""


@dataclass
class _Budget:
    free: float

    def charge(self, owner: object, size: int) -> bool:
        """Count ``size`` bytes for as long as ``owner`` lives, if they fit."""
        if size > self.free:
            return False
        self.free -= size
        weakref.finalize(owner, self._refund, size).atexit = False
        return True

    def _refund(self, size: int) -> None:
        self.free += size


_USUAL = _Budget(USUAL_GB * 1e9)
_budget = ContextVar("budget", default=_USUAL)


@contextmanager
def memory_budget(gb: float | None) -> Iterator[None]:
    """Within the block, training, scoring and export keep at most ``gb`` gigabytes of arrays and frames in memory.

    The rest waits in scratch files, and no result changes. ``None`` leaves the budget as it is.
    """
    if gb is not None and not gb >= 0:
        raise PrefkitError(f"--memory-gb should be at least 0, not {gb}.")
    token = _budget.set(_budget.get() if gb is None else _Budget(gb * 1e9))
    try:
        yield
    finally:
        _budget.reset(token)


class Scratch:
    """Arrays end to end in a file, which is made when the first of them comes."""

    def __init__(self) -> None:
        self._size = 0

    def append(self, array: NDArray[Any]) -> int:
        """Write ``array``, and give its offset."""
        offset, content = self._size, array.ravel().view(np.uint8).data
        try:
            while content:
                written = self._file.write(content)
                content, self._size = content[written:], self._size + written
        except OSError as error:
            raise DiskFullError(
                f"Cannot write a scratch file in {cache_folder()}: {error.strerror}. "
                "Free some space, or move that folder with XDG_CACHE_HOME."
            ) from None
        return offset

    def keep(self, array: NDArray[Any]) -> Kept:
        """Past the budget, ``array`` is read anew each time. The pages of a map would count as the process's memory."""
        if _budget.get().charge(array, array.nbytes):
            return lambda: array
        offset, size, shape, dtype = self.append(array), array.nbytes, array.shape, array.dtype
        return lambda: np.ndarray(shape, dtype, os.pread(self._file.fileno(), size, offset))

    def mapped(self) -> mmap.mmap:
        return mmap.mmap(self._file.fileno(), self._size)

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        cache_folder().mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=cache_folder(), buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


def concatenated(blocks: Iterator[NDArray[Any]], rows: int) -> NDArray[Any]:
    """``blocks`` of one type, which have ``rows`` in all, end to end. Only one of them need exist at a time."""
    first = next(blocks)
    blocks, shape = itertools.chain([first], blocks), (rows, *first.shape[1:])
    if (size := math.prod(shape) * first.itemsize) > _budget.get().free:
        scratch = Scratch()
        for block in blocks:
            scratch.append(block)
        return np.ndarray(shape, first.dtype, scratch.mapped())
    whole, filled = np.empty(shape, first.dtype), 0
    _budget.get().charge(whole, size)
    for block in blocks:
        whole[filled : filled + len(block)] = block
        filled += len(block)
    return whole


def held_episodes(episodes: Iterable[Episode]) -> list[Episode]:
    """``list(episodes)``, where the arrays of those past the budget are views of a scratch file."""
    scratch, held, waiting = Scratch(), [], list[tuple[Episode, dict[str, Any]]]()
    for episode in episodes:
        arrays = {name: array for name in ARRAY_COLUMNS if (array := getattr(episode, name)) is not None}
        # An episode keeps its whole shard in memory, so none stays once one has gone.
        if not waiting and _budget.get().charge(episode.actions, sum(array.nbytes for array in arrays.values())):
            held.append(episode)
            continue
        bare: dict[str, Any] = dict.fromkeys(arrays)
        places = {name: (array.shape, array.dtype, scratch.append(array)) for name, array in arrays.items()}
        waiting.append((replace(episode, **bare), places))
    content = scratch.mapped() if waiting else None
    for episode, places in waiting:
        views: dict[str, Any] = {k: np.ndarray(shape, dtype, content, at) for k, (shape, dtype, at) in places.items()}
        held.append(replace(episode, **views))
    return held
