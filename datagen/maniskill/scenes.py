"""Where the cubes stand and how they look, and the columns that a stored episode has of that."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data_cards.base.seeds import random_stream
from datagen.maniskill.tasks import HALF_SIZE, RGB, SIZES, Size, Task, cube_colors

_Array = NDArray[np.float32]
_REST = np.array([0, 1 / 8, 0, -5 / 8, 0, 3 / 4, 1 / 4]) * np.pi
_OPEN_FINGERS = (0.04, 0.04)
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


@dataclass(frozen=True)
class Scene:
    """A layout, and what the larger cube is like. The smaller one is the opposite in each respect."""

    seed: int
    layout: Layout
    attributes: dict[str, str]
    """``large_color``, and perhaps ``large_side`` or ``large_shape``."""

    def observe(self, states: _Array, slots: tuple[Size, ...]) -> _Array:
        """The ``OBSERVATION_FIELDS`` of each of ``states``, and the ``SHAPE_FIELDS`` where shapes differ."""
        qpos, qvel, hand, cubes = split_states(states)
        colors = cube_colors(self.attributes["large_color"])
        columns: list[Any] = [qpos, qvel[:, :7], hand, self.layout.goal]
        for size in slots:
            columns += [cubes[size], (HALF_SIZE[size], *RGB[colors[size]])]
        if shape := self.attributes.get("large_shape"):
            columns.append([(shape == "round") == (size == "large") for size in slots])
        return np.hstack([np.broadcast_to(c, (len(states), np.shape(c)[-1])) for c in columns], dtype=np.float32)


def draw_layout(task: Task, rng: np.random.Generator | np.random.RandomState) -> Layout:
    """Draw a layout. Only the goal depends on the task."""
    # One cube on each side of the centre line, far enough apart for an open gripper.
    left, right = (
        Place(rng.uniform(-0.06, 0.04), side * rng.uniform(0.06, 0.13), rng.uniform(-0.6, 0.6)) for side in (1, -1)
    )
    large, small = (left, right) if rng.random() < 0.5 else (right, left)
    qpos = np.array([*(_REST + rng.normal(0, 0.02, 7)), *_OPEN_FINGERS])
    if task.name == "pick":
        goal = rng.uniform(-0.08, 0.06), rng.uniform(-0.1, 0.1), rng.uniform(0.1, 0.18)
    else:
        away = task.name == "push" or (task.name == "place" and rng.random() < 0.5)
        x = rng.uniform(0.11, 0.14) if away else rng.uniform(-0.17, -0.14)
        goal = x, 0.0 if task.slides else rng.uniform(-0.08, 0.08), 0.0
    return Layout(qpos, np.array(goal), {"large": large, "small": small})


def draw_slots(*key: int | str) -> tuple[Size, ...]:
    """The order of the cubes in an observation. A fixed one would give a cube's size away."""
    return SIZES if random_stream("slots", *key).random() < 0.5 else SIZES[::-1]


def split_states(states: _Array) -> tuple[_Array, _Array, _Array, dict[Size, _Array]]:
    """The joint positions, joint velocities, hand pose and cube poses in a simulator's ``states`` (N, 39)."""
    qpos, qvel, hand, *cubes = np.split(states, np.cumsum([9, 9, 7, 7]), axis=1)
    return qpos, qvel, hand, dict(zip(SIZES, cubes, strict=True))
