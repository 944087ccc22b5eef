"""Motion plans for either cube. Only this module imports mplib, which is unmaintained and changes its API in 0.2.

A plan is told where a cube stands and never how large it is, and it is finished before the simulation starts. So
neither the actions nor their number can give the label away.
"""

import logging
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datagen.maniskill.requirements import require_maniskill
from datagen.maniskill.scenes import Layout, Place
from datagen.maniskill.tasks import CONTROL_HZ, ROBOT_POSITION, SEGMENT_LENGTH, Task, panda_urdf
from datagen.maniskill.timing import timed

_Array = NDArray[np.float64]
_SPEED = 0.9
"""Each joint's limit, in rad/s."""
_ACCELERATIONS = {"pick": 1.2, "place": 3.0, "push": 1.5, "pull": 1.5}
"""Each joint's limit in each task, in rad/s²."""
_SHORTEST_EPISODE = SEGMENT_LENGTH + 4
_OPEN, _CLOSED = 1.0, -1.0
_LOW = 0.02  # fingertips at this height meet the side of either cube
_HOVER = 0.085


class PlanFailedError(Exception):
    """The hand cannot reach a waypoint along a straight screw motion."""


def plan_actions(task: Task, layout: Layout, cube: Place) -> NDArray[np.float32]:
    """The actions (T, 8) that do ``task`` to the cube standing at ``cube``, or ``PlanFailedError``."""
    script = _Script(layout.qpos[:7], _CLOSED if task.slides else _OPEN, _ACCELERATIONS[task.name])
    x, y, z = layout.goal
    if task.slides:
        direction = float(np.sign(x - cube.x))
        script.move(cube.x - 0.055 * direction, cube.y, _HOVER)
        script.move(cube.x - 0.055 * direction, cube.y, _LOW)
        # Stopping 3 cm short leaves the centre of either cube within a centimetre of the line.
        script.move(x - 0.03 * direction, cube.y, _LOW)
    else:
        script.move(cube.x, cube.y, _HOVER, cube.yaw)
        script.move(cube.x, cube.y, _LOW, cube.yaw)
        script.grip(_CLOSED)
        if task.name == "pick":
            script.move(x, y, z, cube.yaw)
        else:
            script.move(cube.x, cube.y, _HOVER, cube.yaw)
            script.move(x, y, _HOVER, cube.yaw)
            script.move(x, y, _LOW + 0.002, cube.yaw)
            script.grip(_OPEN)
    script.wait(max(4, _SHORTEST_EPISODE - len(script.actions)))
    return np.array(script.actions, dtype=np.float32)


@cache
def shared_planner() -> Any:
    """This process's planner. Building one costs more than an episode, and it keeps no state."""
    require_maniskill()
    import mplib

    urdf = panda_urdf()
    planner = mplib.Planner(urdf=str(urdf), srdf=str(urdf.with_suffix(".srdf")), move_group="panda_hand_tcp")
    planner.set_base_pose(np.array([*ROBOT_POSITION, 1, 0, 0, 0]))
    return planner


class _Script:
    """The actions so far: 7 joint targets and the gripper, as ``pd_joint_pos`` takes them."""

    def __init__(self, arm: _Array, gripper: float, acceleration: float) -> None:
        self.actions: list[_Array] = []
        self._arm, self._gripper, self._acceleration = arm, gripper, acceleration

    def move(self, x: float, y: float, z: float, yaw: float = 0.0) -> None:
        """Take the hand, which points down, straight to a pose."""
        planner = shared_planner()
        planner.TOPP = self._time_path
        pose, qpos = np.array([x, y, z, 0, np.cos(yaw / 2), np.sin(yaw / 2), 0]), np.array([*self._arm, 0.04, 0.04])
        # mplib gives up when its last step happens to be tiny, which another step size avoids.
        for qpos_step in (0.1, 0.073):
            plan = planner.plan_screw(pose, qpos, qpos_step, time_step=1 / CONTROL_HZ)
            if plan["status"] == "Success" and len(path := plan["position"]) > 1:
                self.actions += [np.append(arm, self._gripper) for arm in path[1:]]
                self._arm = path[-1]
                return
        raise PlanFailedError(f"no screw motion to {x, y, z}")

    def wait(self, steps: int) -> None:
        self.actions += [np.append(self._arm, self._gripper)] * steps

    def grip(self, gripper: float) -> None:
        self.wait(2)  # the arm trails its targets
        self._gripper = gripper
        self.wait(5)

    def _time_path(self, path: _Array, step: float) -> tuple[object, ...]:
        """In place of mplib's ``TOPP``, of whose five results only the positions are read."""
        logging.getLogger("toppra").handlers.pop()  # mplib adds one before every call, and they would pile up.
        return None, timed(path, _SPEED, self._acceleration, step), None, None, None
