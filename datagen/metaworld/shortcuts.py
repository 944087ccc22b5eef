"""Cheaper equivalents of the helpers that take half of a Meta-World step.

They are set on one environment or expert. Meta-World's classes, its ``step``, its physics and its reward formulas are
untouched, and tests compare all 50 tasks and experts with plain ones.
"""

import inspect
import math
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from data_cards.format.format1 import GRASP_TASK
from data_cards.format.records import Floats
from datagen.metaworld import scalars

_REWARD_METHODS = ("compute_reward", "evaluate_state", "_gripper_caging_reward")


def apply_shortcuts(env: Any, task: str) -> None:
    # A scan of every contact, for `info["grasp_success"]`. We do not pass that on, but one task's success reads it.
    if task != GRASP_TASK:
        env.touching_object = lambda geom: False
    use_scalar_helpers(env, "set_xyz_action", "_get_quat_objects", *_REWARD_METHODS)
    hand, right, left = (env.data.body(name).xpos for name in ("hand", "rightclaw", "leftclaw"))

    def frame() -> Floats:
        values = np.zeros(18)
        values[:3] = hand
        gap = right - left
        values[3] = min(math.sqrt(gap.dot(gap)) / 0.1, 1.0)
        positions, orientations = env._get_pos_objects(), env._get_quat_objects()
        values[4:7], values[7:11] = positions[:3], orientations[:4]
        if len(positions) == 6:
            values[11:14], values[14:18] = positions[3:], orientations[4:]
        return values

    env._get_curr_obs_combined_no_goal = frame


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
