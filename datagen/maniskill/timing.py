"""When the arm is where on a path: the fastest motion within its joints' limits, by TOPP-RA.

toppra's own loops spend most of their time checking single numbers with NumPy. These put the same linear programs to
its solver, but for the lowest speeds, which are 0 on the way to rest. The result is the same to the bit.
"""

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

_Array = NDArray[np.float64]


def timed(waypoints: _Array, speed: float, acceleration: float, step: float) -> _Array:
    """Joint positions (T, 7) about ``step`` seconds apart, on a spline through ``waypoints`` from rest to rest.

    ``speed`` and ``acceleration`` limit each joint. There are no positions if the path cannot be timed.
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
