"""The columns of a stored episode's ``observations`` and ``actions``."""

import numpy as np
from numpy.typing import NDArray

from data_cards.base.seeding import random_stream
from datagen.maniskill.confounds import SHAPE
from datagen.maniskill.layouts import Layout
from datagen.maniskill.tasks import HALF_SIZE, RGB, SIZES, Size, other_color
from datagen.maniskill.variants import Scene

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
