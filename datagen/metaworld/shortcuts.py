"""Cheaper equivalents of the helpers that take half of a Meta-World step, with the same results to an ulp.

On single numbers and 3-vectors, NumPy's argument handling costs several times the arithmetic. These are set on one
environment or expert. Meta-World's classes are untouched, and tests compare all 50 tasks and experts with plain ones.
"""

import functools
import inspect
import math
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
from metaworld.sawyer_xyz_env import SawyerXYZEnv
from metaworld.utils import reward_utils
from metaworld.utils.reward_utils import hamacher_product

from data_cards.format.records import Floats
from data_cards.store.validation import GRASP_TASK

_USUAL_VALUE = 0.1


class Rotation:
    """``Rotation.from_matrix(m).as_quat()`` with SciPy's order and sign, for a matrix known to be a rotation."""

    def __init__(self, matrix: Floats) -> None:
        self._matrix: list[list[float]] = matrix.tolist()

    @classmethod
    def from_matrix(cls, matrix: Floats) -> "Rotation":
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


def tolerance(
    x: Any,
    bounds: tuple[float, float] = (0.0, 0.0),
    margin: float = 0.0,
    sigmoid: Any = "gaussian",
    value_at_margin: float = _USUAL_VALUE,
) -> Any:
    lower, upper = bounds
    if not (isinstance(x, float) and lower <= upper and margin > 0):
        return reward_utils.tolerance(x, bounds, margin, sigmoid, value_at_margin)
    if lower <= x <= upper:
        return 1.0
    margins = float((lower - x if x < lower else x - upper) / margin)
    if sigmoid == "long_tail" and value_at_margin == _USUAL_VALUE:
        return 1 / ((3 * margins) ** 2 + 1)
    return float(reward_utils._sigmoids(margins, value_at_margin, sigmoid))


def norm(x: Any, ord: Any = None, **options: Any) -> Any:
    if type(x) is np.ndarray and x.ndim == 1 and x.dtype.char == "d" and ord in (None, 2) and not options:
        return np.float64(math.hypot(*x.tolist()))
    return np.linalg.norm(x, ord, **options)


def isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    return np.abs(np.subtract(a, b)) <= atol + rtol * np.abs(b)


def _clip(a: Any, a_min: Any, a_max: Any) -> Any:
    return np.minimum(np.maximum(a, a_min), a_max)


def _move(from_xyz: Floats, to_xyz: Floats, p: float) -> Floats:
    """The experts' controller, without its warning about large actions. We clip those."""
    return p * (to_xyz - from_xyz)


class _Action:
    """What an expert fills in: a movement and a grip."""

    def __init__(self, structure: Any) -> None:
        self.array = np.zeros(4, np.float32)

    def __setitem__(self, key: str, value: Any) -> None:
        self.array[slice(3) if key == "delta_pos" else 3] = value


def _with(module: Any, **replaced: Any) -> SimpleNamespace:
    return SimpleNamespace(**vars(module) | replaced)


NAMES = {
    "np": _with(np, linalg=_with(np.linalg, norm=norm), clip=_clip, isclose=isclose),
    "reward_utils": _with(reward_utils, tolerance=tolerance),
    "Rotation": Rotation,
    "move": _move,
    "Action": _Action,
}
"""The stand-ins, by the global names under which Meta-World's modules know the originals."""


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
    return tolerance(distance, (low, high), margin, "long_tail")


def use_scalar_helpers(owner: Any, *methods: str) -> None:
    """Have those of ``methods`` that ``owner`` has run their own code, with ``NAMES`` among its globals."""
    kind, names = type(owner), dict(NAMES)
    if part := getattr(kind, "_reward_pos", None):  # Some rewards call this static method by their class's name.
        names[kind.__name__] = _with(kind, _reward_pos=_with_globals(part, {"reward_utils": NAMES["reward_utils"]}))
    for name in methods:
        method = getattr(owner, name, None)
        if inspect.ismethod(method):
            setattr(owner, name, MethodType(_with_globals(method.__func__, names), owner))
        elif method:
            setattr(owner, name, _with_globals(method, names))


def _with_globals(function: Any, names: dict[str, Any]) -> FunctionType:
    copy = FunctionType(
        function.__code__, function.__globals__ | names, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
