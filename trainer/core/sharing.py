"""Work that one run may leave for the next in its process: a cloned policy, or decoded frames.

It changes no result. It is off outside ``sharing``, so that an ordinary run keeps no memory once it ends.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

Value = TypeVar("Value")

_kept: dict[Hashable, dict[Hashable, Any]] = {}
_store: ContextVar[dict[Hashable, Any] | None] = ContextVar("store", default=None)


@contextmanager
def sharing(dataset: Hashable) -> Iterator[None]:
    """Share with the runs before this one, for as long as they have all read the same ``dataset``."""
    if dataset not in _kept:
        _kept.clear()
    token = _store.set(_kept.setdefault(dataset, {}))
    try:
        yield
    finally:
        _store.reset(token)


def shared(key: Hashable, new: Callable[[], Value], otherwise: Callable[[], Value] | None = None) -> Value:
    """What is kept under ``key``, which starts as ``new()``. Outside ``sharing``, ``otherwise()`` or a new one."""
    store = _store.get()
    if store is None:
        return (otherwise or new)()
    if key not in store:
        store[key] = new()
    return store[key]
