"""The columns of ``reward_terms``: the four tasks of the ReCouPLe paper have weighted terms, and the others stages.

Every term but ``success`` is zero while the object is at the goal, and the terms sum to the simulator's own reward.

A stage runs from 0 to 1. Meta-World reports stages under the same names in every task, but not with the same meanings:
its ``near_object`` is a distance in reach and the hand's orientation in hammer, and its ``grasp_reward`` is the grip
action in door-open. So a reported number is used only where it means what its name says.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from data_cards.format.records import REMAINDER, Floats
from datagen.metaworld.tasks import MAX_REWARD, OBJECT

_GOAL_RADIUS = 0.05


@dataclass(frozen=True)
class _State:
    """The quantities that the rewards are built from, after a step."""

    grasp: float
    near_goal: float
    touching: bool
    position: Floats
    start: Floats
    goal: Floats

    def lifted(self, height: float) -> bool:
        return self.touching and bool(self.position[2] - height > self.start[2])

    @property
    def past_wall(self) -> bool:
        return bool(self.position[1] > 0.75)

    def near(self, waypoint: tuple[float, float, float], scale: tuple[float, float, float]) -> float:
        """1 at the waypoint, with a long tail that falls to 0.1 at the object's starting distance."""
        distance, at_start = (math.hypot(*((point - waypoint) * scale)) for point in (self.position, self.start))
        return 1 / (1 + (3 * max(distance - _GOAL_RADIUS, 0) / at_start) ** 2)


def _hamacher(a: float, b: float) -> float:
    return a * b / (a + b - a * b) if a + b > 0 else 0.0


def _around_wall(s: _State, held: bool, near_waypoint: float) -> tuple[float, ...]:
    past = held and s.past_wall
    return held, 4 * (held and not past) * near_waypoint, 4 * past, 3 * past * s.near_goal


def _pick_place(s: _State) -> tuple[float, ...]:
    lifted = s.lifted(0.01)
    return _hamacher(s.grasp, s.near_goal), lifted, 5 * lifted * s.near_goal


def _pick_place_wall(s: _State) -> tuple[float, ...]:
    near_waypoint = s.near((s.goal[0], 0.77, 0.25), (1, 1, 3))
    return _hamacher(s.grasp, near_waypoint), *_around_wall(s, s.lifted(0.015), near_waypoint)


def _push(s: _State) -> tuple[float, ...]:
    return 2 * s.grasp * (1 + s.touching), s.touching, 5 * s.touching * s.near_goal


def _push_wall(s: _State) -> tuple[float, ...]:
    return 2 * s.grasp, *_around_wall(s, s.touching, s.near((-0.05, 0.77, s.position[2]), (3, 1, 1)))


_WALL = ("waypoint_progress", "past_wall", "goal_progress")
_SHAPING: dict[str, tuple[tuple[str, ...], Callable[[_State], tuple[float, ...]]]] = {
    "pick-place": (("grasp_toward_goal", "lift", "goal_progress"), _pick_place),
    "pick-place-wall": (("grasp_toward_waypoint", "lift", *_WALL), _pick_place_wall),
    "push": (("grasp", "contact", "goal_progress"), _push),
    "push-wall": (("grasp", "contact", *_WALL), _push_wall),
}
TERM_NAMES = {task: [*names, "success"] for task, (names, _) in _SHAPING.items()}


def _terms(task: str, sim: Any, observation: Floats, info: dict[str, Any]) -> tuple[float, ...]:
    names, shaping = _SHAPING[task]
    if info["obj_to_target"] < _GOAL_RADIUS:
        return *(0.0 for _ in names), MAX_REWARD
    position = observation[OBJECT]
    touching = bool(math.dist(position, sim.tcp_center) < 0.02 and observation[3] > 0)
    scene = _State(info["grasp_reward"], info["in_place_reward"], touching, position, sim.obj_init_pos, sim._target_pos)
    return *shaping(scene), 0.0


_GRASPED = {
    *("assembly", "basketball", "bin-picking", "coffee-pull", "coffee-push", "disassemble", "hammer", "hand-insert"),
    *("handle-pull", "handle-pull-side", "peg-insert-side", "peg-unplug-side", "pick-out-of-hole", "push-back"),
    *("shelf-place", "soccer", "stick-pull", "stick-push", "sweep", "sweep-into"),
}
"""Those whose ``grasp_reward`` scores the fingers' place around the object."""
_WITHOUT_OBJECT = ("reach", "reach-wall")
_GOAL_UNREPORTED = {"box-close": OBJECT, "door-close": OBJECT, "stick-pull": slice(11, 14)}
"""What should reach the goal, where ``in_place_reward`` is about success, the hand or the stick."""
_HALF_WAY = 0.1
"""The distance, in metres, at which nearness is a half."""


def term_names(task: str) -> list[str]:
    if task in TERM_NAMES:
        return TERM_NAMES[task]
    if task in _WITHOUT_OBJECT:
        return ["hand_progress", "hand_success", REMAINDER]
    return ["reach", *(["grasp"] if task in _GRASPED else []), "goal_progress", "success", REMAINDER]


def reward_terms(task: str, sim: Any, observation: Floats, reward: float, info: dict[str, Any]) -> tuple[float, ...]:
    """Those of the step that ``sim`` has just taken, in the order of :func:`term_names`."""
    if task in TERM_NAMES:
        return _terms(task, sim, observation, info)
    found = []
    if task not in _WITHOUT_OBJECT:
        found.append(_nearness(observation[OBJECT], sim.tcp_center))
    if task in _GRASPED:
        found.append(info["grasp_reward"])
    moved = _GOAL_UNREPORTED.get(task)
    found.append(_nearness(observation[moved], sim._target_pos) if moved else info["in_place_reward"])
    found.append(float(info["success"]))
    return *found, reward - sum(found)


def _nearness(one: Floats, other: Floats) -> float:
    return 1 / (1 + (math.dist(one, other) / _HALF_WAY) ** 2)
