"""Views in general, and the check of benchmarks/visibility on a few tasks."""

import importlib
import json
from pathlib import Path

import pytest

from data_cards import PrefkitError
from datagen import Simulator
from datagen.maniskill.tasks import TASKS
from datagen.metaworld.tasks import INSTRUCTIONS, Camera
from datagen.workers import Job, WorkerPool

BENCHMARKS = Path(__file__).resolve().parents[2] / "benchmarks"
ONE_FOR_ALL = Camera(172, -28, (0, 0.68, 0.12), 1.0)
"""The released camera."""


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS / "visibility")
    return importlib.import_module


@pytest.mark.slow
@pytest.mark.parametrize("task", ["shelf-place", "sweep", "stick-push"])
def test_fingers_object_and_goal_can_be_seen(benchmark, task):
    shares = benchmark("metaworld_tasks").measure(task, 1).shares
    assert min(shares["until_success"], shares["whole_episode"]) >= 0.9
    assert shares["goal"] >= 0.8


@pytest.mark.slow
def test_the_check_fails_for_a_camera_that_the_shelf_blocks(benchmark):
    shares = benchmark("metaworld_tasks").measure("shelf-place", 1, [ONE_FOR_ALL]).shares
    assert not benchmark("shares").passes("shelf-place", shares)
    assert shares["whole_episode"] < 0.6
    assert shares["goal"] < 0.1


@pytest.mark.slow
def test_maniskills_fingers_cube_and_goal_can_be_seen(benchmark, maniskill_data):
    job = Job("masks", benchmark("maniskill_tasks").measure, (maniskill_data.episodes(tasks=["pick"])[:1],))
    with WorkerPool(1) as pool:
        assert min(pool.map([job])[0].shares.values()) >= 0.9


def test_every_task_is_recorded_as_visible(benchmark):
    recorded = json.loads((BENCHMARKS / "results/visibility.json").read_text())
    assert [list(tasks) for tasks in recorded.values()] == [list(INSTRUCTIONS), list(TASKS)]
    assert all(benchmark("shares").passes(*item) for tasks in recorded.values() for item in tasks.items())


def test_a_simulator_has_one_view_unless_it_draws_more():
    class Plain(Simulator):
        tasks = make_env = None

    simulator = Plain()
    assert [simulator.view(name) for name in simulator.views] == [simulator.draw]
    with pytest.raises(PrefkitError, match=r"'top'.*main"):
        simulator.view("top")
