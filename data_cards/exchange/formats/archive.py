"""What every outside format is read into, before it becomes a dataset."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from data_cards.base.console import notice
from data_cards.format.facts import Facts
from data_cards.format.records import NO_ACTION

Array = NDArray[Any]


@dataclass(frozen=True)
class Clip:
    """One camera's view of one episode. Nothing is decoded until ``frames`` is called."""

    count: int
    frames: Callable[[], Iterable[NDArray[np.uint8]]]
    file: Path


@dataclass(frozen=True)
class Take:
    """One episode of T steps, under the source's own names."""

    file: Path
    actions: Array
    states: Mapping[str, Array]
    """Each has T or T + 1 rows."""
    cameras: Mapping[str, Clip] = field(default_factory=dict)
    rewards: Array | None = None
    successes: Array | None = None
    """(T,) after each action."""
    terminated: bool | None = None
    seed: int | None = None


class Archive(ABC):
    """Someone's recordings, opened for reading. It changes nothing, and unpickles nothing."""

    title: ClassVar[str]

    def __init__(self, path: Path, max_gb: float) -> None:
        self.path, self.max_gb = path, max_gb
        self.name = path.resolve().name.partition(".")[0]
        """What the source calls itself."""
        self.sentences: dict[int, str | None] = {}
        """Each episode's instruction, where it has one, by its number in the source."""
        self.environment: str | None = None
        self.facts = Facts()
        self.license: str | None = None
        self.validation: set[int] | None = None
        """The episodes that the source itself keeps from training."""
        self.column_names: dict[str, Sequence[str]] = {}
        """Of a state, or of ``action``, where the source names them."""
        self.unread: set[str] = set()

    def no_actions(self, steps: int) -> Array:
        """What stands for the actions of recordings that have none."""
        if self.column_names.get("action") != [NO_ACTION]:
            notice(f"{self.path} has no actions. It can train a reward, and no policy.")
            self.column_names["action"] = [NO_ACTION]
        return np.zeros((steps, 1))

    @abstractmethod
    def take(self, number: int) -> Take: ...

    def close(self) -> None:  # noqa: B027
        """Let go of any open file."""
