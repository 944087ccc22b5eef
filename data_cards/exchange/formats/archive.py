"""What every outside format is read into, and how named arrays are told into states and cameras."""

import io
import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import h5py
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from data_cards.base import limits
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError, brief, unknown_name
from data_cards.base.settings import task_name
from data_cards.format.facts import Facts
from data_cards.format.records import NO_ACTION

Array = NDArray[Any]


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Name ``what`` in whatever a library raises over a damaged file."""
    try:
        yield
    except PrefkitError:
        raise
    except MemoryError:
        raise PrefkitError(f"There is not enough memory for {what}. Import a part of it.") from None
    except Exception as error:
        cause = f"it lacks {brief(error)}" if isinstance(error, KeyError) else brief(error)
        raise PrefkitError(f"Cannot read {what}: {cause}. Fetch or write it again.") from None


def check_size(what: str, size: int, max_gb: float) -> None:
    if size > max_gb * 1e9:
        raise PrefkitError(
            f"{what} would take {size / 1e9:.3g} GB, past the limit of {max_gb:g} GB. "
            f"If you have the memory, add {limits.raised_limit(size)}."
        )


@dataclass(frozen=True)
class Clip:
    """One camera's view of one episode. Nothing is decoded until ``frames`` is called."""

    count: int
    frames: Callable[[], Iterable[NDArray[np.uint8]]]
    file: Path
    check: Callable[[], object] = lambda: None
    """Raises if the frames cannot be found. It is called only for the cameras that are kept."""
    kept: Callable[[float, int | None], bytes | None] = lambda fps, longest: None
    """The frames as an MP4 that needed no encoding, where there is one whose sides are no longer than ``longest``."""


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
        self.file = path
        """The one that is being read."""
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
        self.robot_states: Collection[str] = ()
        """Those that the format keeps for what a robot knows of itself."""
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


def plain_names(given: Mapping[str, str], taken: Iterable[str] = ()) -> dict[str, str]:
    """For each key, a distinct name of lower-case letters, digits and hyphens, made from its value."""
    names: dict[str, str] = {}
    taken = set(taken)
    for key, text in given.items():
        name = task_name(re.sub(r"[^a-z0-9]+", "-", text.lower())[:56].strip("-")) or "unnamed"
        while name in taken:
            name = f"{name}-{len(taken) + 1}"
        names[key] = name
        taken.add(name)
    return names


_FRAMES_AT_ONCE = 32
_SMALLEST_FRAME = 24
"""A smaller picture is a grid of symbols, as MiniGrid's is, which a video would not keep."""
_NO_STATE = re.compile(r"depth|segmentation|(\b|_)seg\b|point_?cloud|(sensor|camera)_param", re.IGNORECASE)
"""Names of matrices that are neither a state nor an RGB camera."""


class ArrayArchive(Archive):
    """A format of named arrays. An array is NumPy's or HDF5's, with a row for each step."""

    largest_matrix: ClassVar[float] = math.inf
    """A matrix of more numbers than this is left out of the states."""

    def array(self, node: Any, rows: slice = slice(None)) -> Array:
        name = getattr(node, "name", "An array")
        if isinstance(node, h5py.Group) or node.dtype.kind not in "biuf" or not node.ndim:
            raise PrefkitError(f"{name} in {self.file} is not one array of numbers, so it cannot be imported.")
        check_size(f"{name} in {self.file}", node.size * max(node.dtype.itemsize, 4), self.max_gb)
        return np.asarray(node[rows])

    def optional(self, group: Any, name: str) -> Array | None:
        return self.array(group[name]) if name in group else None

    def pass_over(self, names: Iterable[str], *read: str, prefix: str = "") -> None:
        """Note those of ``names`` that are not ``read``."""
        self.unread.update(prefix + name for name in names if name not in read)

    def joined_actions(self, parts: Mapping[str, Any]) -> Array:
        """The parts of an action side by side, with columns named after them."""
        arrays = {name: self.array(part) for name, part in parts.items()}
        widths = {name: math.prod(rows.shape[1:]) for name, rows in arrays.items()}
        self.column_names["action"] = [f"{name}_{column}" for name, width in widths.items() for column in range(width)]
        return np.hstack([rows.reshape(len(rows), widths[name]) for name, rows in arrays.items()])

    def observed(
        self, arrays: Mapping[str, Any], *, symbols: Collection[str] = (), rows: slice = slice(None)
    ) -> tuple[dict[str, Array], dict[str, Clip]]:
        """The states and the cameras in ``rows`` of ``arrays``. ``symbols`` are known to be no pictures."""
        states, cameras = {}, {}
        for name, array in arrays.items():
            encoded, matrix = _is_encoded(array), array.ndim > 2
            if (encoded or matrix) and _NO_STATE.search(name):
                self.unread.add(name)
            elif encoded or (_is_picture(array) and name not in symbols):
                steps = range(len(array))[rows]
                cameras[name] = Clip(len(steps), partial(_frames, array, steps), self.file)
            elif array.dtype.kind not in "biuf" or not array.ndim:
                self.unread.add(name)
            elif not matrix or math.prod(array.shape[1:]) <= self.largest_matrix:
                states[name] = self.array(array, rows)
            else:
                self.unread.add(name)
        return states, cameras


def numbered(names: Iterable[str], prefix: str) -> list[int]:
    """The N of each name ``PREFIX_N``, rising. HDF5 itself lists 10 before 2."""
    return sorted(int(found[1]) for name in names if (found := re.fullmatch(rf"{prefix}_(\d+)", name)))


def leaves(node: Any, whole: str) -> dict[str, Any]:
    """The arrays in an HDF5 group by their paths below it, in order of name. A lone array is called ``whole``."""
    if not isinstance(node, h5py.Group):
        return {whole: node}
    found: dict[str, Any] = {}
    node.visititems(lambda path, item: found.update({path: item} if isinstance(item, h5py.Dataset) else {}))
    return found


def _is_encoded(array: Any) -> bool:
    """Minari's JPEGs are rows of one array where they happen to be of one size, and otherwise of varying length."""
    if array.dtype == np.uint8 and array.ndim == 2 and len(array):
        return bytes(array[0, :3]) == b"\xff\xd8\xff"
    return array.ndim == 1 and h5py.check_vlen_dtype(array.dtype) == np.uint8


def _is_picture(array: Any) -> bool:
    """Grey or RGB bytes, with the channels first or last."""
    sides = [side for side in array.shape[1:] if side not in (1, 3)]
    fits = array.ndim in (3, 4) and len(sides) == 2 and array.shape[2] in sides
    return array.dtype == np.uint8 and fits and min(sides) > 4 and max(sides) >= _SMALLEST_FRAME


def _frames(array: Any, steps: range) -> Iterator[NDArray[np.uint8]]:
    for first in steps[::_FRAMES_AT_ONCE]:
        for stored in array[first : min(first + _FRAMES_AT_ONCE, steps.stop)]:
            if stored.ndim == 1:
                yield np.asarray(Image.open(io.BytesIO(stored.tobytes())).convert("RGB"))
            else:
                frame = np.moveaxis(stored, 0, 2) if len(stored) in (1, 3) else np.atleast_3d(stored)
                yield frame if frame.shape[2] == 3 else frame.repeat(3, axis=2)
