"""What the teacher needs of a model: a reply to one message of text and images."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from PIL import Image

Message = Sequence[str | Image.Image]


@dataclass(frozen=True)
class Reply:
    text: str
    cut: bool
    """Whether it was stopped before the model had finished."""
    revision: str
    """Which version of the model answered, as far as can be told."""
    refusal: str | None = None
    """What a server said in place of an answer."""


class Chat(Protocol):
    def reply(self, message: Message) -> Reply: ...

    def stop(self) -> None:
        """Give up the calls that wait for another try. Those under way still finish."""

    def close(self) -> None: ...


def public_name(model: str) -> str:
    """A model's name for the manifest. One that is a path is known by its last part, as the rest is private."""
    return Path(os.path.normpath(Path(model).absolute())).name if model.startswith(("/", "~", ".")) else model
