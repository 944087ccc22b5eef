"""Making calls several at a time, with each reply saved by the thread that received it."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

from annotators.teachers.vlm.chat import Chat, Message, Reply
from data_cards.base.console import notice

_Call = TypeVar("_Call")


def make_calls(
    chat: Chat, calls: Iterable[tuple[_Call, Message]], save: Callable[[_Call, Reply], None], concurrency: int
) -> None:
    """At most ``concurrency`` calls are ever sent and unsaved. ``calls`` is read in this thread, where clips are drawn.

    After a failure or Ctrl-C nothing more is sent, and the replies that are on their way are still saved.
    """
    if concurrency == 1:
        for call, message in calls:
            save(call, chat.reply(message))
        return
    saving, abandoned = threading.Lock(), threading.Event()
    failures: list[Exception] = []

    def make(call: _Call, message: Message) -> None:
        try:
            reply = chat.reply(message)
            with saving:
                if not abandoned.is_set():
                    save(call, reply)
        except Exception as error:
            failures.append(error)
            chat.stop()

    pool = ThreadPoolExecutor(concurrency)
    flying: set[Future[None]] = set()
    try:
        try:
            for call, message in calls:
                if len(flying) == concurrency:
                    flying = wait(flying, return_when=FIRST_COMPLETED).not_done
                if failures:
                    break
                flying.add(pool.submit(make, call, message))
            wait(flying)
        except KeyboardInterrupt:
            notice("Waiting for the replies that are on their way. Another Ctrl-C gives them up.")
            raise
        finally:
            chat.stop()
            pool.shutdown()
    finally:
        with saving:  # The journal is about to be closed.
            abandoned.set()
    if failures:
        raise failures[0]
