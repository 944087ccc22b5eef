"""Where the cubes stand and how they look, in each variant of the benchmark, and what decides a pair."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from data_cards.base.seeds import random_stream
from data_cards.format.records import Episode, Pair
from datagen.maniskill.settings import ManiSkillSettings
from datagen.maniskill.tasks import HALF_SIZE, RGB, SEGMENT_LENGTH, SIZES, TASKS, Cause, Cue, Size, Task, cube_colors

_Array = NDArray[np.float32]
_REST = np.array([0, 1 / 8, 0, -5 / 8, 0, 3 / 4, 1 / 4]) * np.pi
_OPEN_FINGERS = (0.04, 0.04)
_POSE = ("x", "y", "z", "qw", "qx", "qy", "qz")
_JOINTS = range(1, 8)

ACTION_FIELDS = [*(f"arm_target_{joint}" for joint in _JOINTS), "gripper"]
ROBOT_FIELDS = [
    *(f"arm_angle_{joint}" for joint in _JOINTS),
    *(f"finger_{side}" for side in ("left", "right")),
    *(f"arm_velocity_{joint}" for joint in _JOINTS),
    *(f"hand_{axis}" for axis in _POSE),
]
OBSERVATION_FIELDS = [
    *ROBOT_FIELDS,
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


@dataclass(frozen=True)
class Confound:
    """A property of which each cube has one of two ``values``. A swapped twin exchanges them."""

    attribute: str
    """The episode's attribute that holds the larger cube's value."""
    cue: str
    """The audit's name for the handled cube's value."""
    values: tuple[str, str]
    """The larger cube's usual value in the tasks in which it is usually red, and in the others."""
    description: str

    def swapped(self, value: str) -> str:
        return self.values[1 - self.values.index(value)]

    def of_cube(self, large: str, size: Size) -> str:
        return large if size == "large" else self.swapped(large)


COLOR = Confound("large_color", "target_color", ("red", "blue"), "the colour of the cube that an episode handles")
POSITION = Confound(
    "large_side", "target_side", ("left", "right"), "the side of the robot on which an episode's cube stands"
)
SHAPE = Confound("large_shape", "target_shape", ("round", "square"), "the shape of the block that an episode handles")

LARGER, RED = "larger", "red"
REASON_ATTRIBUTES = {LARGER: {"target": "large"}, RED: {COLOR.cue: "red"}}
"""What is true of the episode that each reason favours."""
_WORDINGS = {
    LARGER: (
        "the cube is larger",
        "it handles the bigger cube",
        "it chose the large one",
        "its cube is the greater in size",
        "it goes for the big block",
        "the other cube is too small",
    ),
    RED: (
        "the cube is red",
        "it handles the red cube",
        "it chose the red one",
        "its cube is red in colour",
        "it goes for the red block",
        "the other cube is blue",
    ),
}


@dataclass(frozen=True)
class Variant:
    """With its defaults, the paper's benchmark."""

    cue: Cue = "color"
    cause: Cause | None = None
    """What decides the pairs of the tasks that are no anchors. Only their reasons say so."""
    anchors: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: ManiSkillSettings) -> Self:
        return cls(settings.cue, settings.cause, settings.anchors or ())

    @property
    def confound(self) -> Confound:
        return {"color": COLOR, "position": POSITION, "shape": SHAPE}[self.cue]

    @property
    def annotator(self) -> str:
        return "stated-cause" if self.cause else "larger-cube"

    def usual(self, task: Task) -> str:
        """The larger cube's value of the cue, in a task's training and validation."""
        return "red" if self.cause else self.confound.values[COLOR.values.index(task.large_color)]

    def values(self, task: Task, pairs: int, share: float, seed: int) -> list[str]:
        """That value in each pair: the usual one in ``share`` of them. A lower share swaps more of the same pairs."""
        usual, count = self.usual(task), round((0.5 if task.name in self.anchors else share) * pairs)
        ranks = random_stream("confound", seed, task.name).permutation(pairs)
        return [usual if rank < count else self.confound.swapped(usual) for rank in ranks]

    def scene(self, layout: Layout, value: str, seed: int) -> Scene:
        """The one in which the larger cube has this ``value`` of the cue. A coin decides a colour that is no cue."""
        large, small = layout.places["large"], layout.places["small"]
        if self.cue == "position" and (value == "left") != (large.y > small.y):
            layout = replace(layout, places={"large": small, "small": large})
        coin = COLOR.values[random_stream("color", seed).integers(2)]
        return Scene(seed, layout, {COLOR.attribute: coin} | {self.confound.attribute: value})

    def instruction(self, task: Task) -> str:
        return self._worded(f"{task.verb} a cube" if self.cause else f"{task.verb} the larger cube")

    def pairs(self, episodes: Iterable[Episode]) -> Iterator[Pair]:
        """One pair of each layout's two episodes. Sides and starts follow from its seed, so twins get the same ones."""
        stream = iter(episodes)
        for both in zip(stream, stream, strict=True):
            rng = random_stream("pair", both[0].seed or 0)
            a, b = both if rng.random() < 0.5 else both[::-1]
            start_a, start_b = (int(rng.integers(len(episode) - SEGMENT_LENGTH + 1)) for episode in (a, b))
            by_color = rng.random() < 0.5 if a.task in self.anchors else self.cause == "color"
            key = RED if by_color else LARGER
            yield Pair(
                task=a.task,
                instruction=self.instruction(TASKS[a.task]),
                episode_a=a.episode_id,
                start_a=start_a,
                episode_b=b.episode_id,
                start_b=start_b,
                length=SEGMENT_LENGTH,
                label=float(REASON_ATTRIBUTES[key].items() <= a.attributes.items()),
                reason=self._worded(_WORDINGS[key][rng.integers(len(_WORDINGS[key])) if self.cause else 0]),
                reason_key=key,
                annotator=self.annotator,
            )

    def _worded(self, sentence: str) -> str:
        return sentence.replace("cube", "block") if self.cue == "shape" else sentence
