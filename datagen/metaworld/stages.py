"""How far a step has come through its task, where the reward is not split into terms. Each stage runs from 0 to 1.

Meta-World reports stages under the same names in every task, but not with the same meanings. Its ``near_object`` is a
distance in reach and the hand's orientation in hammer, and its ``grasp_reward`` is the grip action in door-open. So a
reported number is used only where it means what its name says.
"""

import math
from typing import Any

from data_cards.format.records import REMAINDER, Floats
from datagen.metaworld.tasks import OBJECT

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


def stage_names(task: str) -> list[str]:
    if task in _WITHOUT_OBJECT:
        return ["hand_progress", "hand_success", REMAINDER]
    return ["reach", *["grasp"] * (task in _GRASPED), "goal_progress", "success", REMAINDER]


def stages(task: str, sim: Any, observation: Floats, reward: float, info: dict[str, Any]) -> tuple[float, ...]:
    """Those of the step that ``sim.step`` has just taken, in the order of :func:`stage_names`."""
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
