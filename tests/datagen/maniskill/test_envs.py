"""The real environments, planner and renderer. ManiSkill's own ``step`` and camera are the oracles."""

import subprocess
import sys
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest

from datagen import load_simulator
from datagen.maniskill.physics import Physics
from datagen.maniskill.planner import plan_actions
from datagen.maniskill.rendering import Renderer
from datagen.maniskill.scenes import OBSERVATION_FIELDS, Layout, Place, draw_layout
from datagen.maniskill.tasks import CAMERA_EYE, CAMERA_TARGET, SIZES, TASKS, VIEWS
from datagen.maniskill.vulkan import find_driver

each_task = pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)


def psnr(a, b):
    return 10 * np.log10(255**2 / np.mean((a.astype(float) - b) ** 2))


@pytest.mark.slow
@each_task
def test_direct_stepping_matches_the_registered_environment(task):
    layout = draw_layout(task, np.random.default_rng(0))
    actions = plan_actions(task, layout, layout.places["large"])
    rollout = Physics(task).run(layout, actions)
    env = gym.make(task.env_id, control_mode="pd_joint_pos", reward_mode="dense", render_backend="none")
    _, info = env.reset(options={"layout": layout})
    assert not info["success"]
    steps = [env.step(action) for action in actions]
    assert steps[-1][4]["success"]
    np.testing.assert_allclose([float(step[1]) for step in steps], rollout.reward_terms.sum(1), atol=0.02)
    np.testing.assert_allclose(env.unwrapped.cubes["large"].pose.p[0], rollout.sim_states[-1, 9:12], atol=1e-3)


@pytest.mark.slow
@each_task
def test_a_solution_solves_its_own_cube_and_only_the_larger_one_earns_success(task):
    physics, rng = Physics(task), np.random.default_rng(1)
    for layout in (draw_layout(task, rng) for _ in range(3)):
        for size in SIZES:
            rollout = physics.run(layout, plan_actions(task, layout, layout.places[size]))
            assert rollout.solved == {"large": size == "large", "small": size == "small"}
            assert (rollout.reward_terms[-1, -1] > 0) == (size == "large")
            assert len(rollout.actions) > 64


@each_task
def test_actions_do_not_depend_on_which_cube_is_larger(task):
    layout = draw_layout(task, np.random.default_rng(2))
    exchanged = replace(layout, places={"large": layout.places["small"], "small": layout.places["large"]})
    np.testing.assert_array_equal(
        plan_actions(task, layout, layout.places["large"]), plan_actions(task, exchanged, exchanged.places["small"])
    )


@each_task
def test_a_place_says_nothing_about_its_cube(task):
    rng = np.random.default_rng(3)
    layouts = [draw_layout(task, rng) for _ in range(1000)]
    for field in ("x", "y", "yaw"):
        ahead = [getattr(one.places["large"], field) > getattr(one.places["small"], field) for one in layouts]
        assert np.mean(ahead) == pytest.approx(0.5, abs=0.06)


@pytest.mark.slow
def test_a_seed_decides_the_layout():
    env = gym.make("PullLargerCube-v1", render_backend="none")
    first, other, again = (env.reset(seed=seed)[0].numpy() for seed in (1, 2, 1))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.slow
def test_stored_poses_are_drawn_as_the_environment_draws_them():
    """In a new process, since lavapipe does not load beside the system's OpenGL, which another test may have used."""
    subprocess.run([sys.executable, "-P", __file__], check=True)


def compare_drawings(driver):
    driver.activate()
    task = TASKS["push"]
    layout = draw_layout(task, np.random.default_rng(4))
    states = Physics(task).run(layout, plan_actions(task, layout, layout.places["large"])).sim_states[::8]
    full = Renderer(driver, 128, "full").render(states, "red")
    env = gym.make(task.env_id, obs_mode="rgb", swap_colors=True)
    seen = env.reset(options={"layout": layout})[0]["sensor_data"]["base_camera"]["rgb"][0].numpy()
    assert (np.abs(seen.astype(int) - full[0]).max(axis=2) > 8).mean() < 0.002
    red, green, blue = ((seen[..., channel] > 100) & (seen.sum(axis=2) < 260) for channel in range(3))
    assert red.sum() > 1.5 * blue.sum() > 0
    assert not green.any()
    renderer = Renderer(driver, 128, "simplified")
    assert psnr(full, renderer.render(states, "red")) > 28
    for view in ((CAMERA_EYE, CAMERA_TARGET), *VIEWS.values()):
        renderer.aim(*view)
        in_parts = renderer.render(states, "red")
        np.testing.assert_array_equal(in_parts, [drawn_whole(renderer, state) for state in states])
    renderer._backdrop = np.zeros((128, 128), "V3"), renderer._picture()[1]  # Its depths tie with the last frame's.
    np.testing.assert_array_equal(renderer.render(states[-1:], "red"), in_parts[-1:])


def drawn_whole(renderer, state):
    """With no backdrop, and no link left out."""
    renderer.render(state[None], "red")
    for body in (*renderer._links, *renderer._fixed):
        body.visibility = 1
    renderer._scene.update_render()
    renderer._camera.take_picture()
    return renderer._camera.get_picture("Color")[..., :3]


@pytest.mark.slow
@pytest.mark.parametrize("size", SIZES)
def test_a_controller_that_reads_its_observations_succeeds_with_the_larger_cube_alone(size):
    task, queue = TASKS["push"], []

    def act(observation):
        if not queue:
            seen = dict(zip(OBSERVATION_FIELDS, observation.tolist(), strict=True))
            slot = int((seen["cube1_half_size"] > seen["cube0_half_size"]) == (size == "large"))
            layout = Layout(observation[:9].astype(float), np.array([seen["goal_x"], 0, 0]), {})
            queue.extend(plan_actions(task, layout, Place(seen[f"cube{slot}_x"], seen[f"cube{slot}_y"], 0)))
        return queue.pop(0) if len(queue) > 1 else queue[0]

    assert load_simulator("maniskill").successes("push", act, [0]) == [size == "large"]


if __name__ == "__main__":
    compare_drawings(find_driver())
