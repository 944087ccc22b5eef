"""The only module that imports mplib, which is unmaintained and changes its API in 0.2."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from datagen.maniskill.requirements import require_maniskill
from datagen.maniskill.robot import panda_urdf
from datagen.maniskill.tasks import CONTROL_HZ, ROBOT_POSITION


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
        self._mplib.joint_vel_limits = np.full(7, 0.9)
        self._mplib.joint_acc_limits = np.full(7, acceleration)
        pose = np.array([*position, 0, np.cos(yaw / 2), np.sin(yaw / 2), 0])
        qpos = np.array([*arm, 0.04, 0.04])
        # mplib gives up when its last step happens to be tiny, which another step size avoids.
        for qpos_step in (0.1, 0.073):
            try:
                plan = self._mplib.plan_screw(pose, qpos, qpos_step, time_step=1 / CONTROL_HZ)
            except RuntimeError:  # a path was found but could not be timed
                continue
            if plan["status"] == "Success" and len(plan["position"]) > 1:
                return np.asarray(plan["position"], dtype=np.float64)
        raise PlanFailedError(f"no screw motion to {position}")


@cache
def shared_planner() -> Planner:
    """This process's planner. Building one costs more than an episode, and it keeps no state."""
    return Planner()
