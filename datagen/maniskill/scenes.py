"""Random starting layouts: two places for cubes, a goal and the arm's pose."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from data_cards.base.seeding import random_stream
from datagen.maniskill.tasks import HALF_SIZE, RGB, SIZES, Color, Cue, Shape, Side, Size, Task, other_color

_REST = np.array([0, 1 / 8, 0, -5 / 8, 0, 3 / 4, 1 / 4]) * np.pi
_OPEN_FINGERS = (0.04, 0.04)


@dataclass(frozen=True)
class Place:
    """Where a cube stands on the table: x and y in metres, yaw in radians."""

    x: float
    y: float
    yaw: float


@dataclass(frozen=True)
class Layout:
    """A start state. A fair coin gives the larger cube its place, so no place implies a size."""

    qpos: NDArray[np.float64]
    goal: NDArray[np.float64]
    places: dict[Size, Place]

    def cube_pose(self, size: Size) -> NDArray[np.float64]:
        """Position and quaternion (w, x, y, z) of a cube at rest in its place."""
        place = self.places[size]
        turn = (np.cos(place.yaw / 2), 0, 0, np.sin(place.yaw / 2))
        return np.array([place.x, place.y, HALF_SIZE[size], *turn])


def draw_layout(task: Task, rng: np.random.Generator | np.random.RandomState) -> Layout:
    """Draw a layout. Only the goal depends on the task."""
    # One cube on each side of the centre line, far enough apart for an open gripper.
    left, right = (
        Place(rng.uniform(-0.06, 0.04), side * rng.uniform(0.06, 0.13), rng.uniform(-0.6, 0.6)) for side in (1, -1)
    )
    large, small = (left, right) if rng.random() < 0.5 else (right, left)
    qpos = np.array([*(_REST + rng.normal(0, 0.02, 7)), *_OPEN_FINGERS])
    return Layout(qpos, np.array(_draw_goal(task, rng)), {"large": large, "small": small})


def _draw_goal(task: Task, rng: np.random.Generator | np.random.RandomState) -> tuple[float, float, float]:
    if task.name == "pick":
        return rng.uniform(-0.08, 0.06), rng.uniform(-0.1, 0.1), rng.uniform(0.1, 0.18)
    away = task.name == "push" or (task.name == "place" and rng.random() < 0.5)
    x = rng.uniform(0.11, 0.14) if away else rng.uniform(-0.17, -0.14)
    return x, 0.0 if task.slides else rng.uniform(-0.08, 0.08), 0.0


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


@dataclass(frozen=True)
class Scene:
    """What the larger cube is like. The smaller one is the opposite in each respect that is given."""

    color: Color
    side: Side | None = None
    shape: Shape | None = None

    @property
    def attributes(self) -> dict[str, Any]:
        values = {COLOR.attribute: self.color, POSITION.attribute: self.side, SHAPE.attribute: self.shape}
        return {name: value for name, value in values.items() if value}

    def arranged(self, layout: Layout) -> Layout:
        """``layout``, with its two places exchanged if that puts the larger cube on its side."""
        large, small = layout.places["large"], layout.places["small"]
        if self.side in (None, "left" if large.y > small.y else "right"):
            return layout
        return replace(layout, places={"large": small, "small": large})


_Array = NDArray[np.float32]
_POSE = ("x", "y", "z", "qw", "qx", "qy", "qz")
_JOINTS = range(1, 8)

ACTION_FIELDS = [*(f"arm_target_{joint}" for joint in _JOINTS), "gripper"]
OBSERVATION_FIELDS = [
    *(f"arm_angle_{joint}" for joint in _JOINTS),
    *(f"finger_{side}" for side in ("left", "right")),
    *(f"arm_velocity_{joint}" for joint in _JOINTS),
    *(f"hand_{axis}" for axis in _POSE),
    *(f"goal_{axis}" for axis in "xyz"),
    *(f"cube{slot}_{name}" for slot in (0, 1) for name in (*_POSE, "half_size", "red", "green", "blue")),
]
SHAPE_FIELDS = ["cube0_round", "cube1_round"]


def split_states(states: _Array) -> tuple[_Array, _Array, _Array, dict[Size, _Array]]:
    """The joint positions, joint velocities, hand pose and cube poses in a simulator's ``states`` (N, 39)."""
    qpos, qvel, hand, *cubes = np.split(states, np.cumsum([9, 9, 7, 7]), axis=1)
    return qpos, qvel, hand, dict(zip(SIZES, cubes, strict=True))


def draw_slots(*key: int | str) -> tuple[Size, Size]:
    """The order of the cubes in an observation. A fixed one would give a cube's size away."""
    return SIZES if random_stream("slots", *key).random() < 0.5 else ("small", "large")


def observe(states: _Array, layout: Layout, scene: Scene, slots: tuple[Size, Size]) -> _Array:
    """The ``OBSERVATION_FIELDS`` of each of ``states``, and the ``SHAPE_FIELDS`` where shapes differ."""
    qpos, qvel, hand, cubes = split_states(states)
    colors = dict(zip(SIZES, (scene.color, other_color(scene.color)), strict=True))
    columns = [qpos, qvel[:, :7], hand, np.tile(layout.goal.astype(np.float32), (len(states), 1))]
    for size in slots:
        looks = np.array([HALF_SIZE[size], *RGB[colors[size]]], dtype=np.float32)
        columns += [cubes[size], np.tile(looks, (len(states), 1))]
    if scene.shape:
        rounds = [SHAPE.of_cube(scene.shape, size) == "round" for size in slots]
        columns.append(np.tile(np.array(rounds, dtype=np.float32), (len(states), 1)))
    return np.hstack(columns)
