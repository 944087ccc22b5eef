"""Motion plans for either cube. Only this module imports mplib, which is unmaintained and changes its API in 0.2.

A plan is told where a cube stands and never how large it is, and it is finished before the simulation starts. So
neither the actions nor their number can give the label away.
"""

import logging
from functools import cache
from math import isnan, nan
from typing import Any

import numpy as np
from numpy.typing import NDArray
from toppra import SplineInterpolator
from toppra.algorithm import TOPPRA
from toppra.constants import TINY
from toppra.constraint import JointAccelerationConstraint, JointVelocityConstraint
from toppra.solverwrapper.cy_seidel_solverwrapper import seidelWrapper

from datagen.maniskill.requirements import require_maniskill
from datagen.maniskill.scenes import Layout, Place
from datagen.maniskill.tasks import CONTROL_HZ, ROBOT_POSITION, SEGMENT_LENGTH, Task, panda_urdf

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


def timed(waypoints: _Array, speed: float, acceleration: float, step: float) -> _Array:
    """Joint positions (T, 7) about ``step`` seconds apart, on a spline through ``waypoints`` from rest to rest.

    ``speed`` and ``acceleration`` limit each joint. There are no positions if the path cannot be timed.

    This is TOPP-RA. toppra's own loops spend most of their time checking single numbers with NumPy. Ours put the same
    linear programs to its solver, but for the lowest speeds, which are 0 on the way to rest. The result is the same.
    """
    path = SplineInterpolator(np.linspace(0, 1, len(waypoints)), waypoints)
    limits, grid = _limits(path.dof, speed, acceleration), _grid(path)
    speeds = _speeds(seidelWrapper(limits, path, grid, solve_lp1d=True), np.diff(grid).tolist())
    if speeds is None:  # Where rounding makes a program infeasible, toppra's loops try it again a little slower.
        speeds = TOPPRA(limits, path, grid).compute_parameterization(0, 0)[1]
    if speeds is None or np.isnan(speeds).any():
        return waypoints[:0]
    return np.asarray(path(_progress(grid, speeds, step)))


@cache
def _limits(joints: int, speed: float, acceleration: float) -> list[Any]:
    return [JointVelocityConstraint([speed] * joints), JointAccelerationConstraint([acceleration] * joints)]


def _grid(path: Any) -> _Array:
    """Points of [0, 1]: at least 100, and closest where the path bends."""
    grid = np.linspace(0, 1, 33)
    while True:
        middles = (grid[:-1] + grid[1:]) / 2
        coarse = np.abs(path(middles, 2)).max(axis=1) * np.diff(grid) ** 2 / 2 > 1e-3
        if not coarse.any():
            break
        grid = np.union1d(grid, middles[coarse])
    while len(grid) < 100:
        grid = np.union1d(grid, (grid[:-1] + grid[1:]) / 2)
    return grid


def _speeds(solver: Any, gaps: list[float]) -> _Array | None:
    """Along the path, at each point of the grid. None if a program is infeasible.

    A program finds an acceleration and a squared speed, within bounds on this point's squared speed and the next's.
    """
    solve, cost = solver.solve_stagewise_optim, np.array([1e-9, -1])
    ceilings = [0.0] * (len(gaps) + 1)  # The highest squared speeds from which the arm can still come to rest.
    for index in reversed(range(len(gaps))):
        ceilings[index] = solve(index, None, cost, nan, nan, 0, ceilings[index + 1])[1]
        if isnan(ceilings[index]):
            return None
    squares = [0.0]
    for index, (gap, ceiling) in enumerate(zip(gaps, ceilings[1:], strict=True)):
        cost[0], square = -2 * gap, squares[-1]
        square += 2 * gap * solve(index, None, cost, square, square, 0, ceiling)[0]
        if isnan(square):
            return None
        squares.append(min(ceiling, max(0, square - TINY, 0.9999 * square)))
    return np.sqrt(squares)


def _progress(grid: _Array, speeds: _Array, step: float) -> _Array:
    """How far along the arm is at even times, with a constant acceleration between points of the grid."""
    accelerations = 0.5 * np.diff(speeds**2) / np.diff(grid)
    arrivals = np.append(0, np.cumsum(2 * np.diff(grid) / (speeds[:-1] + speeds[1:])))
    times = np.linspace(0, arrivals[-1], int(arrivals[-1] / step))
    passed = np.searchsorted(arrivals[:-1], times, side="right") - 1
    since = times - arrivals[passed]
    return grid[passed] + since * speeds[passed] + 0.5 * since**2 * accelerations[passed]
