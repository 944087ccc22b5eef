"""Running planned actions in a task's environment, and recording the poses."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray

from datagen.maniskill import envs, rules
from datagen.maniskill.layouts import Layout
from datagen.maniskill.tasks import HALF_SIZE, SIZES, Size, Task

_FINGER_RANGE = (-0.01, 0.04)  # what the gripper actions -1 and 1 stand for


@dataclass(frozen=True)
class Rollout:
    """T actions and the T + 1 states around them. A pose is x, y, z and a quaternion, w first."""

    actions: NDArray[np.float32]
    qpos: NDArray[np.float32]
    qvel: NDArray[np.float32]
    tcp_pose: NDArray[np.float32]
    cube_poses: dict[Size, NDArray[np.float32]]
    reward_terms: NDArray[np.float32]
    """(T, 4), always about the larger cube, as the environment pays them."""
    solved: dict[Size, bool]
    """Whether each cube passes the task's success test in the last state."""

    @property
    def sim_states(self) -> NDArray[np.float32]:
        """(T + 1, 23), as ``Renderer.render`` takes them."""
        return np.hstack([self.qpos, *(self.cube_poses[size] for size in SIZES)])


class Simulator:
    """A fresh environment, stepped through PhysX itself.

    ``env.step`` spends most of its time wrapping single numbers in tensors. Here rewards and
    success are computed once, for the whole episode, by the same rules.
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        self._env: Any = gym.make(
            task.env_id,
            obs_mode="none",
            control_mode="pd_joint_pos",
            sim_backend="cpu",
            render_backend="none",
        ).unwrapped
        assert isinstance(self._env, envs.LargerCubeEnv)

    def run(self, layout: Layout, actions: NDArray[np.float32]) -> Rollout:
        """Reset to ``layout`` and take ``actions`` (T, 8)."""
        env = self._env
        env.reset(options={"layout": layout})
        robot, tcp = env.agent.robot._objs[0], env.agent.tcp._objs[0]
        cubes = [env.cubes[size]._bodies[0] for size in SIZES]
        joints, step = robot.active_joints, env.scene.px.step
        substeps = env.sim_freq // env.control_freq

        def read() -> NDArray[np.float32]:
            parts = [robot.qpos, robot.qvel]
            for body in (tcp, *cubes):
                pose = body.entity_pose
                parts += [pose.p, pose.q]
            return np.concatenate(parts)

        fingers = np.interp(actions[:, 7], (-1, 1), _FINGER_RANGE)
        states = [read()]
        for targets in np.column_stack([actions[:, :7], fingers, fingers]).tolist():
            for joint, target in zip(joints, targets, strict=True):
                joint.set_drive_target(target)
            for _ in range(substeps):
                step()
            states.append(read())
        return self._judge(layout, actions, np.array(states, dtype=np.float32))

    def _judge(self, layout: Layout, actions: NDArray[np.float32], states: NDArray[np.float32]) -> Rollout:
        qpos, qvel, tcp, large, small = np.split(states, np.cumsum([9, 9, 7, 7]), axis=1)
        poses = dict(zip(SIZES, (large, small), strict=True))
        situations = {
            size: rules.Situation(
                qpos=torch.from_numpy(qpos[1:]),
                qvel=torch.from_numpy(qvel[1:]),
                tcp=torch.from_numpy(tcp[1:, :3]),
                goal=torch.tensor(layout.goal, dtype=torch.float32),
                cube=torch.from_numpy(poses[size][1:, :3]),
                half_size=HALF_SIZE[size],
            )
            for size in SIZES
        }
        terms = rules.reward_terms(self._task, situations["large"]).numpy()
        solved = {size: bool(rules.is_success(self._task, now)[-1]) for size, now in situations.items()}
        return Rollout(actions, qpos, qvel, tcp, poses, terms, solved)
