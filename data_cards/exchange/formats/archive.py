"""What every outside format is read into, before it becomes a dataset."""

import re
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import av
import numpy as np
import pyarrow as pa
import yaml
from numpy.typing import NDArray

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError, brief, unknown_name
from data_cards.base.settings import task_name
from data_cards.format.facts import ActionSpace, Facts
from data_cards.format.records import NO_ACTION

Array = NDArray[Any]
_DAMAGE = (
    OSError,
    ArithmeticError,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    EOFError,
    RuntimeError,
    av.FFmpegError,
    pa.ArrowException,
    yaml.YAMLError,
    zipfile.BadZipFile,
    zlib.error,
)


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Name ``what`` in whatever a library raises over a damaged file."""
    try:
        yield
    except _DAMAGE as error:
        cause = f"it lacks {brief(error)}" if isinstance(error, KeyError) else brief(error)
        raise PrefkitError(f"Cannot read {what}: {cause}. Fetch or write it again.") from None


@dataclass(frozen=True)
class Clip:
    """One camera's view of one episode. Nothing is decoded until ``frames`` is called."""

    count: int
    frames: Callable[[], Iterable[NDArray[np.uint8]]]
    file: Path
    check: Callable[[], object] = lambda: None
    """Raises if the frames cannot be found. It is called only for the cameras that are kept."""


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
    success: bool | None = None
    """Of the whole episode, where there are no ``successes``."""


class Archive(ABC):
    """Someone's recordings, opened for reading. It changes nothing, and unpickles nothing."""

    title: ClassVar[str]

    def __init__(self, path: Path, max_gb: float) -> None:
        self.path, self.max_gb = path, max_gb
        self.name = path.name.partition(".")[0] or path.resolve().name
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
        self.notes: list[str] = []
        """Sentences for the card, on how the stored values differ from the source's."""
        self.upside_down: bool | None = False
        """Whether frames are stored bottom row first, as OpenGL gives them. ``None`` where they may well be."""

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


def discrete_space(sizes: list[int]) -> ActionSpace:
    """That of actions with this many choices in each column."""
    if len(sizes) == 1:
        return ActionSpace(kind="discrete", n=sizes[0])
    return ActionSpace(kind="multi_discrete", sizes=sizes)


def chosen_cameras(names: Iterable[str], wanted: Sequence[str] | None) -> dict[str, str]:
    """The dataset's name for each of a source's cameras, or for the ``wanted`` ones in that order."""
    last = {name: re.split(r"[./]", name)[-1] for name in names}
    uses = Counter(last.values())
    cameras = plain_names({name: part if uses[part] == 1 else name for name, part in last.items()})
    if wanted is None:
        return cameras
    owners, chosen = {plain: name for name, plain in cameras.items()}, {}
    for given in filter(None, map(str.strip, wanted)):
        if (plain := cameras.get(given, given.lower().replace("_", "-"))) not in owners:
            raise unknown_name("camera", plain, owners)
        chosen[owners[plain]] = plain
    return chosen


def plain_names(given: Mapping[str, str]) -> dict[str, str]:
    """For each key, a distinct name of lower-case letters, digits and hyphens, made from its value."""
    names: dict[str, str] = {}
    taken: set[str] = set()
    for key, text in given.items():
        name = task_name(re.sub(r"[^a-z0-9]+", "-", text.lower())[:56].strip("-")) or "unnamed"
        while name in taken:
            name = f"{name}-{len(taken) + 1}"
        names[key] = name
        taken.add(name)
    return names
