"""What the teacher needs of a model: replies to messages of text and images, several at a time."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from PIL import Image

from data_cards.base.console import notice

Message = Sequence[str | Image.Image]
_Call = TypeVar("_Call")


@dataclass(frozen=True)
class Reply:
    text: str
    cut: bool
    """Whether it was stopped before the model had finished."""
    revision: str
    """Which version of the model answered, as far as can be told."""
    refusal: str | None = None
    """What a server said in place of an answer."""
    prompt_tokens: int | None = None
    """How much of the message the model was given, where a server says."""


class Chat(Protocol):
    def reply(self, message: Message) -> Reply: ...

    def stop(self) -> None:
        """Give up the calls that wait for another try. Those under way still finish."""

    def close(self) -> None: ...


def public_name(model: str) -> str:
    """A model's name for the manifest: ``name`` or ``owner/name``. Of a path or an address, only the last part."""
    if re.fullmatch(r"([\w-]+/)?\w[^/\\@]*(@.*)?", model) and not os.path.isdir(model):  # noqa: PTH112 (never raises)
        return model
    return Path(os.path.normpath(Path(model.replace("\\", "/")).absolute())).name if model else ""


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
                notice("Waiting for the replies to calls already sent. Another Ctrl-C abandons them.")
            wait_until(0)
            raise
    finally:
        with changed:  # The journal is about to be closed.
            abandoned.set()
    if failures:
        raise failures[0]
