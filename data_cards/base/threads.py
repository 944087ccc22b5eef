"""Using every core for work that releases the interpreter's lock, such as decoding video or Parquet."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from data_cards.base import limits

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_threads(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Generator[_Result, None, None]:
    """As ``map``. ``items`` are read in the caller's thread, and only a few ahead, so that memory stays small."""
    threads, waiting = ThreadPoolExecutor(cores := limits.cores()), deque[Future[_Result]]()
    try:
        for item in items:
            waiting.append(threads.submit(copy_context().run, work, item))
            if len(waiting) > 2 * cores:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)
