"""Cheaper equivalents of three helpers that take half of a Meta-World step.

They are set on one environment object. Meta-World's classes, its ``step``, its physics and its rewards are
untouched, and a test compares all 50 tasks with plain environments.
"""

import math
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from data_cards.records import Floats


def apply_shortcuts(env: Any) -> None:
    # A scan of every contact, which feeds only `info["grasp_success"]`. We do not pass that on.
    env.touching_object = lambda geom: False
    quaternions = type(env)._get_quat_objects
    names = quaternions.__globals__ | {"Rotation": _Rotation}
    env._get_quat_objects = MethodType(FunctionType(quaternions.__code__, names, closure=quaternions.__closure__), env)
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


class _Rotation:
    """``Rotation.from_matrix(m).as_quat()`` with SciPy's order and sign, for a matrix known to be a rotation."""

    def __init__(self, matrix: Floats) -> None:
        self._matrix: list[list[float]] = matrix.tolist()

    @classmethod
    def from_matrix(cls, matrix: Floats) -> "_Rotation":
        return cls(matrix)

    def as_quat(self) -> Floats:
        m = self._matrix
        trace = m[0][0] + m[1][1] + m[2][2]
        pivots = [m[0][0], m[1][1], m[2][2], trace]
        i = pivots.index(max(pivots))
        q = [m[2][1] - m[1][2], m[0][2] - m[2][0], m[1][0] - m[0][1], 1 + trace]
        if i < 3:
            j, k = (i + 1) % 3, (i + 2) % 3
            q[3] = m[k][j] - m[j][k]
            q[i], q[j], q[k] = 1 - trace + 2 * m[i][i], m[j][i] + m[i][j], m[k][i] + m[i][k]
        return np.array(q) / math.hypot(*q)
