"""Making calls several at a time, with each reply saved by the thread that received it."""

import threading
from collections.abc import Callable, Iterable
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
    changed, abandoned = threading.Condition(), threading.Event()
    flying: set[threading.Thread] = set()
    failures: list[Exception] = []

    def make(call: _Call, message: Message) -> None:
        try:
            reply = chat.reply(message)
            with changed:
                if not abandoned.is_set():
                    save(call, reply)
        except Exception as error:
            failures.append(error)
            chat.stop()
        finally:
            with changed:
                flying.discard(threading.current_thread())
                changed.notify()

    def wait_until(most: int) -> None:
        with changed:
            changed.wait_for(lambda: len(flying) <= most)

    try:
        try:
            for call, message in calls:
                wait_until(concurrency - 1)
                if failures:
                    break
                # Not a pool's thread, for which the interpreter would wait at exit, however long the server is silent.
                thread = threading.Thread(target=make, args=(call, message), daemon=True)
                with changed:
                    thread.start()
                    flying.add(thread)
            wait_until(0)
        except BaseException as error:
            chat.stop()
            if isinstance(error, KeyboardInterrupt):
                notice("Waiting for the replies that are on their way. Another Ctrl-C gives them up.")
            wait_until(0)
            raise
    finally:
        with changed:  # The journal is about to be closed.
            abandoned.set()
    if failures:
        raise failures[0]
