"""Cheaper equivalents of the helpers that take half of a Meta-World step.

They are set on one environment or expert. Meta-World's classes are untouched, and tests compare all 50 tasks and
experts with plain ones.
"""

import functools
import inspect
import math
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from metaworld.sawyer_xyz_env import SawyerXYZEnv
from metaworld.utils.reward_utils import hamacher_product

from data_cards.format.records import Floats
from data_cards.store.faults import GRASP_TASK
from datagen.metaworld import scalars

_REWARD_METHODS = ("compute_reward", "evaluate_state", "_gripper_caging_reward")


def apply_shortcuts(env: Any, task: str) -> None:
    # A scan of every contact, for `info["grasp_success"]`. We do not pass that on, but one task's success reads it.
    if task != GRASP_TASK:
        env.touching_object = lambda geom: False
    use_scalar_helpers(env, "_get_quat_objects", *_REWARD_METHODS)
    env.get_body_com = functools.cache(env.get_body_com)  # A view of the simulator's own array.
    if type(env)._gripper_caging_reward is SawyerXYZEnv._gripper_caging_reward:
        env._gripper_caging_reward = _Grasp(env)
    hand, right, left = map(env.get_body_com, ("hand", "rightclaw", "leftclaw"))

    def frame() -> Floats:
        values = np.zeros(18)
        values[:3] = hand
        values[3] = min(math.dist(right.tolist(), left.tolist()) / 0.1, 1.0)
        positions, orientations = env._get_pos_objects(), env._get_quat_objects()
        values[4:7], values[7:11] = positions[:3], orientations[:4]
        if len(positions) == 6:
            values[11:14], values[14:18] = positions[3:], orientations[4:]
        return values

    env._get_curr_obs_combined_no_goal = frame


class _Grasp:
    """The score that most tasks give to the fingers' place around the object, in plain floats.

    Tasks pass its arguments by name, so they have Meta-World's names.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self._pads = [env.get_body_com(name) for name in ("leftpad", "rightpad")]
        self._tips = [env.data.site(name).xpos for name in ("leftEndEffector", "rightEndEffector")]

    def __call__(
        self,
        action: Floats,
        obj_pos: Floats,
        obj_radius: float,
        pad_success_thresh: float,
        object_reach_radius: float,
        xz_thresh: float,
        desired_gripper_effort: float = 1.0,
        high_density: bool = False,
        medium_density: bool = False,
    ) -> float:
        thing, first = obj_pos.tolist(), self._env.obj_init_pos.tolist()
        hand, first_hand = ((self._tips[0] + self._tips[1]) / 2).tolist(), self._env.init_tcp.tolist()
        sides = [
            _near(abs(y - thing[1]), obj_radius, pad_success_thresh, abs(abs(y - first[1]) - pad_success_thresh))
            for y in (pad.item(1) for pad in self._pads)
        ]
        offset, first_offset = math.dist(hand[::2], thing[::2]), math.dist(first_hand[::2], first[::2])
        around = hamacher_product(hamacher_product(*sides), _near(offset, 0, xz_thresh, first_offset - xz_thresh))
        grip = min(max(0, action.item(-1)), desired_gripper_effort) / desired_gripper_effort
        score = hamacher_product(around, grip if around > 0.97 else 0.0)
        if high_density:
            return (score + around) / 2
        if medium_density:
            margin = abs(math.dist(first, first_hand) - object_reach_radius)
            return (score + _near(math.dist(thing, hand), 0, object_reach_radius, margin)) / 2
        return score


def _near(distance: float, low: float, high: float, margin: float) -> float:
    return scalars.tolerance(distance, (low, high), margin, "long_tail")


def use_scalar_helpers(owner: Any, *methods: str) -> None:
    """Have those of ``methods`` that ``owner`` has run their own code, with ``scalars.NAMES`` among its globals."""
    for name in methods:
        method = getattr(owner, name, None)
        original = getattr(method, "__func__", method)
        if isinstance(original, FunctionType):
            names = original.__globals__ | scalars.NAMES
            copy = FunctionType(original.__code__, names, name, original.__defaults__, original.__closure__)
            copy.__kwdefaults__ = original.__kwdefaults__
            setattr(owner, name, MethodType(copy, owner) if inspect.ismethod(method) else copy)
