"""Random starting layouts: two places for cubes, a goal and the arm's pose."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from datagen.maniskill.tasks import HALF_SIZE, Size, Task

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
