"""The only module that imports mplib, which is unmaintained and changes its API in 0.2."""

import logging
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from datagen.maniskill.requirements import require_maniskill
from datagen.maniskill.scenes import Layout, Place
from datagen.maniskill.tasks import CONTROL_HZ, ROBOT_POSITION, SEGMENT_LENGTH, Task, panda_urdf
from datagen.maniskill.timing import timed

_SPEED = 0.9
"""Each joint's limit, in rad/s."""


class PlanFailedError(Exception):
    """The hand cannot reach a waypoint along a straight screw motion."""


class Planner:
    """Plans straight motions of the Panda's hand, which points down."""

    def __init__(self) -> None:
        require_maniskill()
        import mplib

        urdf = panda_urdf()
        self._mplib = mplib.Planner(urdf=str(urdf), srdf=str(urdf.with_suffix(".srdf")), move_group="panda_hand_tcp")
        self._mplib.set_base_pose(np.array([*ROBOT_POSITION, 1, 0, 0, 0]))

    def move(
        self,
        arm: NDArray[np.float64],
        position: tuple[float, float, float],
        yaw: float,
        acceleration: float,
    ) -> NDArray[np.float64]:
        """Joint targets (T, 7), one for each control step, from ``arm`` (7) to a hand pose.

        ``acceleration`` limits each joint, in rad/s².
        """
        self._mplib.TOPP = partial(_time_path, acceleration)
        pose = np.array([*position, 0, np.cos(yaw / 2), np.sin(yaw / 2), 0])
        qpos = np.array([*arm, 0.04, 0.04])
        # mplib gives up when its last step happens to be tiny, which another step size avoids.
        for qpos_step in (0.1, 0.073):
            plan = self._mplib.plan_screw(pose, qpos, qpos_step, time_step=1 / CONTROL_HZ)
            if plan["status"] == "Success" and len(plan["position"]) > 1:
                return np.asarray(plan["position"], dtype=np.float64)
        raise PlanFailedError(f"no screw motion to {position}")


def _time_path(acceleration: float, path: NDArray[np.float64], step: float) -> tuple[object, ...]:
    """In place of mplib's ``TOPP``, of whose five results only the positions are read."""
    logging.getLogger("toppra").handlers.pop()  # mplib adds one before every call, and they would pile up.
    return None, timed(path, _SPEED, acceleration, step), None, None, None


@cache
def shared_planner() -> Planner:
    """This process's planner. Building one costs more than an episode, and it keeps no state."""
    return Planner()


_SHORTEST_EPISODE = SEGMENT_LENGTH + 4

_OPEN, _CLOSED = 1.0, -1.0
_LOW = 0.02  # fingertips at this height meet the side of either cube
_HOVER = 0.085


class _Script:
    """The actions so far: 7 joint targets and the gripper, as ``pd_joint_pos`` takes them."""

    def __init__(self, arm: NDArray[np.float64], gripper: float, acceleration: float) -> None:
        self.actions: list[NDArray[np.float64]] = []
        self._arm, self._gripper, self._acceleration = arm, gripper, acceleration

    def move(self, x: float, y: float, z: float, yaw: float = 0.0) -> None:
        path = shared_planner().move(self._arm, (x, y, z), yaw, self._acceleration)
        self.actions += [np.append(arm, self._gripper) for arm in path[1:]]
        self._arm = path[-1]

    def wait(self, steps: int) -> None:
        self.actions += [np.append(self._arm, self._gripper)] * steps

    def grip(self, gripper: float) -> None:
        self.wait(2)  # the arm trails its targets
        self._gripper = gripper
        self.wait(5)


def plan_actions(task: Task, layout: Layout, cube: Place) -> NDArray[np.float32]:
    """The actions (T, 8) that do ``task`` to the cube standing at ``cube``.

    Raises ``PlanFailedError`` where a waypoint is out of reach.
    """
    solve = _slide if task.slides else _place if task.name == "place" else _pick
    script = solve(layout.qpos[:7], cube, layout.goal)
    script.wait(max(4, _SHORTEST_EPISODE - len(script.actions)))
    return np.array(script.actions, dtype=np.float32)


def _grasp(arm: NDArray[np.float64], cube: Place, acceleration: float) -> _Script:
    script = _Script(arm, _OPEN, acceleration)
    script.move(cube.x, cube.y, _HOVER, cube.yaw)
    script.move(cube.x, cube.y, _LOW, cube.yaw)
    script.grip(_CLOSED)
    return script


def _pick(arm: NDArray[np.float64], cube: Place, goal: NDArray[np.float64]) -> _Script:
    script = _grasp(arm, cube, acceleration=1.2)
    script.move(goal[0], goal[1], goal[2], cube.yaw)
    return script


def _place(arm: NDArray[np.float64], cube: Place, goal: NDArray[np.float64]) -> _Script:
    script = _grasp(arm, cube, acceleration=3.0)
    script.move(cube.x, cube.y, _HOVER, cube.yaw)
    script.move(goal[0], goal[1], _HOVER, cube.yaw)
    script.move(goal[0], goal[1], _LOW + 0.002, cube.yaw)
    script.grip(_OPEN)
    return script


def _slide(arm: NDArray[np.float64], cube: Place, goal: NDArray[np.float64]) -> _Script:
    direction = float(np.sign(goal[0] - cube.x))
    behind = cube.x - 0.055 * direction
    script = _Script(arm, _CLOSED, acceleration=1.5)
    script.move(behind, cube.y, _HOVER)
    script.move(behind, cube.y, _LOW)
    # Stopping 3 cm short leaves the centre of either cube within a centimetre of the line.
    script.move(goal[0] - 0.03 * direction, cube.y, _LOW)
    return script
