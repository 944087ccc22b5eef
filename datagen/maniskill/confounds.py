"""Cues that are tied to the larger cube in training, and that a swapped twin gives to the smaller one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from data_cards.base.seeding import random_stream
from datagen.maniskill.tasks import Color, Cue, Shape, Side, Size, Task

Value = TypeVar("Value")


@dataclass(frozen=True)
class Confound(Generic[Value]):
    """A property of which each cube has one of two ``values``."""

    attribute: str
    """The episode's attribute that holds the larger cube's value."""
    cue: str
    """The audit's name for the handled cube's value."""
    description: str
    values: tuple[Value, Value]
    usual: Callable[[Task], Value]
    """The larger cube's value in a task's training and validation."""

    def swapped(self, value: Value) -> Value:
        return self.values[1 - self.values.index(value)]

    def of_cube(self, large: Value, size: Size) -> Value:
        return large if size == "large" else self.swapped(large)

    def dealt(self, usual: Value, pairs: int, strength: float, *key: int | str) -> tuple[Value, ...]:
        """The larger cube's value in each pair. A lower ``strength`` only swaps more of the same pairs."""
        ranks = random_stream("confound", *key).permutation(pairs)
        return tuple(usual if rank < round(strength * pairs) else self.swapped(usual) for rank in ranks)


COLOR = Confound[Color](
    "large_color",
    "target_color",
    "the colour of the cube that an episode handles",
    ("red", "blue"),
    lambda task: task.large_color,
)
POSITION = Confound[Side](
    "large_side",
    "target_side",
    "the side of the robot on which an episode's cube stands",
    ("left", "right"),
    lambda task: "left" if task.large_color == "red" else "right",
)
SHAPE = Confound[Shape](
    "large_shape",
    "target_shape",
    "the shape of the block that an episode handles",
    ("round", "square"),
    lambda task: "round" if task.large_color == "red" else "square",
)
CONFOUNDS: dict[Cue, Confound[Any]] = {"color": COLOR, "position": POSITION, "shape": SHAPE}
