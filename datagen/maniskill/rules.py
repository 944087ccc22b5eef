"""Each task's success test and dense reward, as pure functions of the state.

The first axis is a batch: parallel environments in ``envs``, time in ``simulation``.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from datagen.maniskill.tasks import MAX_REWARD, Task

GOAL_TOLERANCE = 0.025


@dataclass(frozen=True)
class Situation:
    """The robot and the cube being judged. Joints are (N, 9) and positions (N, 3)."""

    qpos: Tensor
    qvel: Tensor
    tcp: Tensor
    goal: Tensor
    cube: Tensor
    half_size: float


def is_grasped(now: Situation) -> Tensor:
    """The cube is between the fingers, and they are closed to its width."""
    opening = now.qpos[:, -2:].sum(dim=1)
    between = (now.cube - now.tcp).norm(dim=1) < 0.02
    return between & ((opening - 2 * now.half_size).abs() < 0.006)


def is_success(task: Task, now: Situation) -> Tensor:
    """The arm is still and the cube at the goal: held for pick, else free on the table."""
    arrived = _goal_distance(task, now) < GOAL_TOLERANCE
    still = now.qvel[:, :7].abs().amax(dim=1) < 0.2
    if task.name == "pick":
        return arrived & still & is_grasped(now)
    on_table = (now.cube[:, 2] - now.half_size).abs() < 0.005
    return arrived & still & on_table & ~is_grasped(now)


def reward_terms(task: Task, now: Situation) -> Tensor:
    """The terms (N, 4) named by ``tasks.REWARD_TERMS``. On success the last replaces the others."""
    hand_distance = (now.cube - now.tcp).norm(dim=1)
    grasp = is_grasped(now).float() * (not task.slides)
    engaged = (hand_distance < 0.07).float() if task.slides else grasp
    closeness = 1 - torch.tanh(5 * _goal_distance(task, now))
    success = is_success(task, now).float()[:, None]
    shaping = torch.stack([1 - torch.tanh(5 * hand_distance), grasp, engaged * closeness], dim=1)
    return torch.cat([shaping * (1 - success), MAX_REWARD * success], dim=1)


def _goal_distance(task: Task, now: Situation) -> Tensor:
    axes = 1 if task.slides else 2 if task.name == "place" else 3
    distance: Tensor = (now.cube - now.goal)[:, :axes].norm(dim=1)
    return distance
