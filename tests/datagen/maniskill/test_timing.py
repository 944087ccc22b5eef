"""mplib's own timing, which runs toppra's loops, is the oracle."""

import logging

import numpy as np
import pytest

from datagen.maniskill import planner
from datagen.maniskill.planner import plan_actions, shared_planner
from datagen.maniskill.scenes import draw_layout
from datagen.maniskill.tasks import TASKS


def stock(waypoints, speed, acceleration, step):
    mplib = shared_planner()
    mplib.joint_vel_limits, mplib.joint_acc_limits = np.full(7, speed), np.full(7, acceleration)
    return type(mplib).TOPP(mplib, waypoints, step)[1]


def plans():
    layouts = {task: draw_layout(task, np.random.default_rng(5)) for task in TASKS.values()}
    return np.vstack([plan_actions(task, layout, layout.places["small"]) for task, layout in layouts.items()])


def test_plans_are_those_of_mplib_and_leave_no_log_handlers(monkeypatch):
    handlers = list(logging.getLogger("toppra").handlers)
    ours = plans()
    assert logging.getLogger("toppra").handlers == handlers
    monkeypatch.setattr("datagen.maniskill.planner.timed", stock)
    np.testing.assert_array_equal(ours, plans())


@pytest.mark.parametrize("infeasible", [False, True])
def test_any_path_is_timed_as_by_mplib(monkeypatch, infeasible):
    if infeasible:
        monkeypatch.setattr(planner, "_speeds", lambda solver, gaps: None)
    rng = np.random.default_rng(0)
    for count in (2, 3, 5, 9, 20):
        job = rng.normal(0, 0.1, (count, 7)).cumsum(axis=0), rng.uniform(0.5, 2), rng.uniform(1, 3), 0.05
        np.testing.assert_allclose(planner.timed(*job), stock(*job), rtol=0, atol=1e-12)
