"""Running a plan or a policy in a task's environment, and recording the poses. It needs no Vulkan driver."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from data_cards.format.records import Floats
from datagen.maniskill import envs
from datagen.maniskill.scenes import Layout, Scene, draw_slots, split_states
from datagen.maniskill.tasks import HALF_SIZE, SIZES, Size, Task

_FINGER_RANGE = (-0.01, 0.04)  # what the gripper actions -1 and 1 stand for


@dataclass(frozen=True)
class Rollout:
    """T actions and the T + 1 states around them."""

    actions: NDArray[np.float32]
    states: NDArray[np.float32]
    """(T + 1, 39), which ``scenes.split_states`` takes apart."""
    reward_terms: NDArray[np.float32]
    """(T, 4), always about the larger cube, as the environment pays them."""
    solved: dict[Size, bool]
    """Whether each cube passes the task's success test in the last state."""

    @property
    def sim_states(self) -> NDArray[np.float32]:
        """(T + 1, 23), as ``Renderer.render`` takes them."""
        return _poses(self.states)


def _poses(states: NDArray[np.float32]) -> NDArray[np.float32]:
    qpos, _, _, cubes = split_states(states)
    return np.hstack([qpos, *cubes.values()])


class Physics:
    """A fresh environment, stepped through PhysX itself.

    ``env.step`` spends most of its time wrapping single numbers in tensors. Here rewards and
    success are computed once, for the whole episode, by the same rules.
    """

    def __init__(self, task: Task) -> None:
        self._task, self._states = task, list[NDArray[np.float32]]()
        self._env: Any = envs.LargerCubeEnv(
            task=task.name, obs_mode="none", control_mode="pd_joint_pos", sim_backend="cpu", render_backend="none"
        )

    @property
    def sim_state(self) -> NDArray[np.float32]:
        """(1, 23) the present one, of the episode that is being played."""
        return _poses(self._states[-1][None])

    def run(self, layout: Layout, actions: NDArray[np.float32]) -> Rollout:
        """Reset to ``layout`` and take ``actions`` (T, 8)."""
        planned = iter(actions)
        return self.control(layout, lambda state: next(planned), len(actions))

    def play(self, act: Callable[[Floats], Floats], scene: Scene, steps: int) -> Rollout:
        """``act`` is given observations as a dataset stores them."""
        slots = draw_slots(scene.seed)
        return self.control(scene.layout, lambda state: np.asarray(act(scene.observe(state[None], slots)[0])), steps)

    def control(self, layout: Layout, act: Callable[[NDArray[np.float32]], Floats], steps: int) -> Rollout:
        """Reset to ``layout`` and take ``steps`` actions, each chosen from a row of ``Rollout.states``."""
        env = self._env
        env.reset(options={"layout": layout})
        robot, tcp = env.agent.robot._objs[0], env.agent.tcp._objs[0]
        bodies = [tcp, *(env.cubes[size]._bodies[0] for size in SIZES)]
        joints, step = robot.active_joints, env.scene.px.step
        substeps = env.sim_freq // env.control_freq

        def read() -> NDArray[np.float32]:
            hand, large, small = (body.entity_pose for body in bodies)
            return np.concatenate((robot.qpos, robot.qvel, hand.p, hand.q, large.p, large.q, small.p, small.q))

        @cache
        def finger(gripper: float) -> float:
            return float(np.interp(gripper, (-1, 1), _FINGER_RANGE))

        states, actions = [read()], []
        self._states = states
        for _ in range(steps):
            actions.append(act(states[-1]))
            *arm, gripper = actions[-1].tolist()
            for joint, target in zip(joints, (*arm, finger(gripper), finger(gripper)), strict=True):
                joint.set_drive_target(target)
            for _ in range(substeps):
                step()
            states.append(read())
        return self._judge(layout, np.array(actions, dtype=np.float32), np.array(states, dtype=np.float32))

    def _judge(self, layout: Layout, actions: NDArray[np.float32], states: NDArray[np.float32]) -> Rollout:
        qpos, qvel, hand, cubes = split_states(states[1:])
        robot = torch.from_numpy(qpos), torch.from_numpy(qvel), torch.from_numpy(hand[:, :3])
        goal = torch.tensor(layout.goal, dtype=torch.float32)
        situations = {
            size: envs.Situation(*robot, goal, torch.from_numpy(cubes[size][:, :3]), HALF_SIZE[size]) for size in SIZES
        }
        terms = envs.reward_terms(self._task, situations["large"]).numpy()
        solved = {size: bool(envs.is_success(self._task, now)[-1]) for size, now in situations.items()}
        return Rollout(actions, states, terms, solved)
