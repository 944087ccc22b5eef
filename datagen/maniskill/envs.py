"""The four tasks as ManiSkill environments. Importing this module registers them with Gymnasium."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from data_cards.base.cuda import cuda_fault
from data_cards.base.errors import PrefkitError
from datagen.maniskill import tasks
from datagen.maniskill.requirements import require_maniskill
from datagen.maniskill.scenes import draw_layout
from datagen.maniskill.vulkan import find_driver

require_maniskill()
if torch.cuda.device_count() and cuda_fault():  # ManiSkill's reset starts CUDA if torch counts a GPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # SAPIEN announces the Vulkan loader that it ships with
    import sapien
    from mani_skill.envs.sapien_env import BaseEnv
    from mani_skill.render.shaders import ShaderConfig
    from mani_skill.sensors.camera import CameraConfig
    from mani_skill.utils.registration import register_env
    from mani_skill.utils.sapien_utils import look_at
    from mani_skill.utils.structs.pose import Pose


GOAL_TOLERANCE = 0.025


@dataclass(frozen=True)
class Situation:
    """The robot and the cube being judged, in N environments or steps. Joints are (N, 9) and positions (N, 3)."""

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


def is_success(task: tasks.Task, now: Situation) -> Tensor:
    """The arm is still and the cube at the goal: held for pick, else free on the table."""
    arrived = _goal_distance(task, now) < GOAL_TOLERANCE
    still = now.qvel[:, :7].abs().amax(dim=1) < 0.2
    if task.name == "pick":
        return arrived & still & is_grasped(now)
    on_table = (now.cube[:, 2] - now.half_size).abs() < 0.005
    return arrived & still & on_table & ~is_grasped(now)


def reward_terms(task: tasks.Task, now: Situation) -> Tensor:
    """The terms (N, 4) named by ``tasks.REWARD_TERMS``. On success the last replaces the others."""
    hand_distance = (now.cube - now.tcp).norm(dim=1)
    grasp = is_grasped(now).float() * (not task.slides)
    engaged = (hand_distance < 0.07).float() if task.slides else grasp
    closeness = 1 - torch.tanh(5 * _goal_distance(task, now))
    success = is_success(task, now).float()[:, None]
    shaping = torch.stack([1 - torch.tanh(5 * hand_distance), grasp, engaged * closeness], dim=1)
    return torch.cat([shaping * (1 - success), tasks.MAX_REWARD * success], dim=1)


def _goal_distance(task: tasks.Task, now: Situation) -> Tensor:
    axes = 1 if task.slides else 2 if task.name == "place" else 3
    return (now.cube - now.goal)[:, :axes].norm(dim=1)


def _rgb(color: Tensor) -> dict[str, Tensor]:
    # The picture's format is a global of SAPIEN's, which other cameras in the process may have set.
    return {"rgb": (color if color.dtype == torch.uint8 else (color * 255).round().to(torch.uint8))[..., :3]}


_DATASET_SHADER = ShaderConfig(str(tasks.SHADER_DIR), {"Color": ["rgb"]}, texture_transforms={"Color": _rgb})
"""Draws what the dataset's videos show. It has colour alone, so depth takes ManiSkill's shader."""


class LargerCubeEnv(BaseEnv):
    """A Panda, a red cube and a blue cube. The task concerns the larger one.

    ``swap_colors=True`` exchanges the colours seen in training. The goal is in the observation
    and is drawn by ``render()``, but the sensor camera does not see it, so a scene's look says
    nothing about its task. With ``render_backend="none"`` no Vulkan driver is needed.
    ``reset(options={"layout": layout})`` starts from a given ``Layout``.
    """

    SUPPORTED_ROBOTS: ClassVar[list[str]] = ["panda"]

    def __init__(self, *, task: str, swap_colors: bool = False, **kwargs: Any) -> None:
        self.task = tasks.TASKS[task]
        self.large_color = tasks.cube_colors(self.task.large_color)["small" if swap_colors else "large"]
        if kwargs.get("render_backend") != "none":
            driver = find_driver()
            driver.activate()
            kwargs.setdefault("render_backend", "cpu" if driver.software else "gpu")
        try:
            super().__init__(**{"robot_uids": "panda", **kwargs})
        except RuntimeError as error:
            if "failed to find a rendering device" not in str(error):
                raise
            raise PrefkitError(
                "An earlier scene in this process made SAPIEN look for Vulkan drivers before one was chosen, "
                "or drew with OpenGL. Make an environment that renders before any other."
            ) from error

    @property
    def _default_sensor_configs(self) -> list[Any]:
        wanted = self.obs_mode_struct.visual
        geometry = wanted.depth or wanted.segmentation or wanted.position or wanted.normal or wanted.albedo
        return [_camera("base_camera", 128, None if geometry else _DATASET_SHADER)]

    @property
    def _default_human_render_camera_configs(self) -> Any:
        return _camera("render_camera", 512, _DATASET_SHADER)

    def _load_agent(self, options: dict[str, Any]) -> None:
        super()._load_agent(options, sapien.Pose(tasks.ROBOT_POSITION))

    def _load_scene(self, options: dict[str, Any]) -> None:
        self._box(tasks.TABLE_HALF_SIZE, tasks.TABLE_RGBA, tasks.TABLE_CENTER, solid=True).build_static("table")
        self.cubes = {}
        for (size, color), y in zip(tasks.cube_colors(self.large_color).items(), (0.1, -0.1), strict=True):
            half = tasks.HALF_SIZE[size]
            cube = self._box((half,) * 3, (*tasks.RGB[color], 1), (0, y, half), solid=True)
            self.cubes[size] = cube.build(f"{size}_cube")
        height = 0.01 if self.task.name == "pick" else 0.001
        marker = (0.01, 0.2 if self.task.slides else 0.01, height)
        self.goal = self._box(marker, (0, 1, 0, 1), (0, 0, 0), solid=False).build_kinematic("goal")
        self._hidden_objects.append(self.goal)

    def _box(self, half_size: Sequence[float], rgba: Sequence[float], position: Sequence[float], solid: bool) -> Any:
        builder = self.scene.create_actor_builder()
        builder.initial_pose = sapien.Pose(position)
        if solid:
            builder.add_box_collision(half_size=half_size)
        if self.scene.can_render():
            material = sapien.render.RenderMaterial(base_color=rgba)
            builder.add_box_visual(half_size=half_size, material=material)
        return builder

    def _initialize_episode(self, env_idx: Tensor, options: dict[str, Any]) -> None:
        streams = [self._batched_episode_rng[index] for index in env_idx.tolist()]
        layouts = [options.get("layout") or draw_layout(self.task, rng) for rng in streams]

        def batch(rows: list[Any]) -> Tensor:
            return torch.tensor(np.array(rows), dtype=torch.float32, device=self.device)

        self.agent.reset(batch([layout.qpos for layout in layouts]))
        self.goal.set_pose(Pose.create_from_pq(batch([layout.goal for layout in layouts])))
        for size, cube in self.cubes.items():
            cube.set_pose(Pose.create(batch([layout.cube_pose(size) for layout in layouts])))

    def evaluate(self) -> dict[str, Tensor]:
        """Whether the larger cube is held, and whether it has reached the goal."""
        now = self._situation()
        return {"success": is_success(self.task, now), "is_grasped": is_grasped(now)}

    def compute_dense_reward(self, obs: Any, action: Tensor, info: dict[str, Any]) -> Tensor:
        """The sum of ``reward_terms`` for the larger cube."""
        return reward_terms(self.task, self._situation()).sum(dim=1)

    def compute_normalized_dense_reward(self, obs: Any, action: Tensor, info: dict[str, Any]) -> Tensor:
        """The dense reward, scaled to at most 1."""
        return self.compute_dense_reward(obs, action, info) / tasks.MAX_REWARD

    def _get_obs_extra(self, info: dict[str, Any]) -> dict[str, Tensor]:
        extra = {"tcp_pose": self.agent.tcp_pose.raw_pose, "goal_pos": self.goal.pose.p}
        if self.obs_mode_struct.use_state:
            extra |= {f"{size}_cube_pose": cube.pose.raw_pose for size, cube in self.cubes.items()}
        return extra

    def _situation(self) -> Situation:
        robot, cube = self.agent.robot, self.cubes["large"].pose.p
        return Situation(robot.qpos, robot.qvel, self.agent.tcp_pos, self.goal.pose.p, cube, tasks.HALF_SIZE["large"])


def _camera(name: str, size: int, shader: Any) -> Any:
    pose = look_at(tasks.CAMERA_EYE, tasks.CAMERA_TARGET)
    return CameraConfig(name, pose, size, size, tasks.CAMERA_FOV, 0.01, 10, shader_config=shader)


for _task in tasks.TASKS.values():
    register_env(_task.env_id, max_episode_steps=tasks.MAX_STEPS, task=_task.name)(LargerCubeEnv)
