"""The colour-swap benchmark as a :class:`Simulator`. Importing this module does not load ManiSkill."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from annotators.segments import Frames, Renderer, Segment
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.seeds import random_stream
from data_cards.format.facts import ActionSpace, ConfoundInfo, Facts, SimulatorInfo
from data_cards.format.manifest import TaskInfo
from data_cards.format.records import Episode
from datagen.maniskill.requirements import require_maniskill
from datagen.maniskill.scenes import (
    ACTION_FIELDS,
    COLOR,
    LARGER,
    OBSERVATION_FIELDS,
    REASON_ATTRIBUTES,
    ROBOT_FIELDS,
    SHAPE_FIELDS,
    Variant,
    draw_layout,
    draw_slots,
)
from datagen.maniskill.tasks import (
    CONTROL_HZ,
    MAX_REWARD,
    MAX_STEPS,
    REWARD_TERMS,
    SIZES,
    TASKS,
    VIEWS,
    Cause,
    Cue,
    RobotMesh,
)
from datagen.maniskill.vulkan import Driver, find_driver, installed_driver
from datagen.policies import BehaviorPolicy, Controller, Draws, Env
from datagen.rollout import FrameSource
from datagen.simulator import Simulator
from datagen.workers import Job, WorkerPool

if TYPE_CHECKING:
    from datagen.maniskill.physics import Physics

# The Panda's joint limits, and then its gripper.
_LOW = -2.8973, -1.7628, -2.8973, -3.0718, -2.8973, -0.0175, -2.8973, -1
_HIGH = 2.8973, 1.7628, 2.8973, -0.0698, 2.8973, 3.7525, 2.8973, 1
_ACTION_BOUNDS = np.array(_LOW, np.float32), np.array(_HIGH, np.float32)


class ManiSkill(Simulator):
    horizon = MAX_STEPS
    shares_process = False
    packages = ("mani_skill", "sapien", "mplib", "av")
    views = tuple(VIEWS)

    def __init__(
        self,
        cue: Cue = "color",
        cause: Cause | None = None,
        anchors: Sequence[str] = (),
        *,
        mesh: RobotMesh = "simplified",
        swapped: bool = False,
    ) -> None:
        """A policy sees the robot's ``mesh``. With ``swapped``, its scenes are those of ``test_swapped``."""
        self._variant, self._mesh, self._swapped = Variant(cue, cause, tuple(anchors)), mesh, swapped
        self._physics: dict[str, Physics] = {}
        self._painter = WorkerPool(1)  # Lavapipe does not load in a process that has used OpenGL.

    def tasks(self) -> Mapping[str, TaskInfo]:
        fields = OBSERVATION_FIELDS + SHAPE_FIELDS if self._variant.cue == "shape" else OBSERVATION_FIELDS
        return {
            name: TaskInfo(
                instruction=self._variant.instruction(task),
                observation_fields=fields,
                action_fields=ACTION_FIELDS,
                reward_terms=list(REWARD_TERMS),
                max_reward=MAX_REWARD,
            )
            for name, task in TASKS.items()
        }

    def make_env(self, task: str) -> Env:
        """It takes the stored actions. Its observations are ManiSkill's own, and not the stored ones."""
        env_id = f"datagen.maniskill.envs:{TASKS[task].env_id}"
        return gymnasium.make(env_id, control_mode="pd_joint_pos", render_backend="none")

    def facts(self) -> Facts:
        variant = self._variant
        arguments = {} if variant == Variant() else asdict(variant) | {"anchors": list(variant.anchors)}
        return Facts(
            simulator=SimulatorInfo(name="maniskill", title="ManiSkill", arguments=arguments),
            fps=CONTROL_HZ,
            action_space=ActionSpace(kind="box", low=[*_LOW], high=[*_HIGH]),
            known_units=True,
            absolute_actions=True,
            fresh_layouts=True,
            failures_redrawn=True,
            robot_fields=ROBOT_FIELDS,
            leaking_fields=[name for name in OBSERVATION_FIELDS if name.startswith("finger_")],
            matched_pairs=True,
            causes=[COLOR.cue if variant.cause == "color" else "target"],
            reason_attributes=REASON_ATTRIBUTES if variant.cause else {LARGER: REASON_ATTRIBUTES[LARGER]},
            confound=_confound_info(variant),
            suggested={"variant": "ic" if variant.cause else "ec"},
            tags=["maniskill"],
            licenses=["ManiSkill's code is under Apache-2.0, and its assets under CC BY-NC 4.0."],
            frames_license="The videos and pictures show those assets, whose licence allows no commercial use.",
            citations=[
                "Simulator: Tao et al., ManiSkill3: GPU Parallelized Robotics Simulation and Rendering for "
                "Generalizable Embodied AI, RSS 2025.",
                "The colour swap and its reasons: Hwang, Korkmaz, Seita and Bıyık, ReCouPLe, ICLR 2026.",
            ],
        )

    def require(self) -> None:
        require_maniskill()

    def successes(self, task: str, act: Controller, seeds: Sequence[int]) -> list[bool]:
        return [bool(self.play(task, act, seed).success) for seed in seeds]

    def record(self, task: str, policy: BehaviorPolicy, seed: int, steps: int | None = None) -> Episode:
        spaces: Any = SimpleNamespace(action_space=gymnasium.spaces.Box(*_ACTION_BOUNDS))
        draws = Draws(policy, task, spaces, seed)
        episode = self.play(task, lambda observation: draws(observation).clip(*_ACTION_BOUNDS), seed, steps)
        return replace(episode, policy=policy.name, episode_id="", **draws.columns())

    def play(self, task: str, act: Controller, seed: int, steps: int | None = None) -> Episode:
        """An episode of ``act`` from the layout of ``seed``. It succeeds if the larger cube does, at any step."""
        from datagen.maniskill.physics import Physics

        if task not in self._physics:
            self._physics[task] = Physics(TASKS[task])
        value = self._variant.usual(TASKS[task])
        value = self._variant.confound.swapped(value) if self._swapped else value
        layout = draw_layout(TASKS[task], random_stream("evaluation", seed))
        self._scene = scene = self._variant.scene(layout, value, seed)
        rollout = self._physics[task].play(act, scene, steps or self.horizon)
        solved = np.flatnonzero(rollout.reward_terms[:, -1])
        return Episode(
            task=task,
            policy="learned",
            seed=seed,
            success=len(solved) > 0,
            success_step=int(solved[0]) if len(solved) else None,
            terminated=False,
            observations=scene.observe(rollout.states, draw_slots(seed)),
            actions=rollout.actions,
            rewards=rollout.reward_terms.sum(axis=1),
            reward_terms=rollout.reward_terms,
            sim_states=rollout.sim_states,
            attributes=scene.attributes,
        )

    def camera(self, task: str, view: str, size: int) -> FrameSource:
        if view != "main":
            raise unknown_name("camera", view, ["main"])
        (driver := find_driver()).activate()  # Before SAPIEN is imported.
        from datagen.maniskill.rendering import shared_renderer

        renderer = shared_renderer(driver, size, self._mesh)

        def frame() -> Frames:
            looks = self._scene.attributes
            return renderer.render(self._physics[task].sim_state, looks["large_color"], looks.get("large_shape"))[0]

        return frame

    def film(self, task: str, act: Controller, seed: int) -> tuple[Frames, bool | None]:
        episode = self.play(task, act, seed)
        steps = len(episode) if episode.success_step is None else episode.success_step + 1
        return self.draw(Segment(episode, self.tasks()[task], 0, steps)), episode.success

    def draw(self, segment: Segment, view: str = "front") -> Frames:
        """With the goal, which the stored videos do not show."""
        episode, steps = segment.episode, slice(segment.start, segment.stop + 1)
        if episode.sim_states is None:
            raise PrefkitError(f"The episodes of {episode.task} have no simulator states to draw clips from.")
        require_maniskill()
        return self._painter.map([Job(f"a clip of {episode.task}", _clip, (find_driver(), episode, steps, view))])[0]

    def view(self, name: str) -> Renderer:
        if name not in VIEWS:
            raise unknown_name("view", name, VIEWS)
        return functools.partial(self.draw, view=name)

    def improves_on_videos(self) -> bool:
        require_maniskill()
        if installed_driver() is None:
            raise PrefkitError("No Vulkan driver works here. Run `pref-gen doctor`.")
        return True

    def close(self) -> None:
        self._painter.close()
        super().close()


def _confound_info(variant: Variant) -> ConfoundInfo:
    if variant.cause == "color":
        description = "the size of the cube that an episode handles"
        return ConfoundInfo(cue="target", description=description, sources=["target"], values={s: s for s in SIZES})
    confound = variant.confound
    handled = {f"{value} {size}": confound.of_cube(value, size) for value in confound.values for size in SIZES}
    sources = [confound.attribute, "target"]
    return ConfoundInfo(cue=confound.cue, description=confound.description, sources=sources, values=handled)


def _clip(driver: Driver, episode: Episode, steps: slice, view: str) -> Frames:
    driver.activate()
    from datagen.maniskill.rendering import shared_goal_renderer

    return shared_goal_renderer(driver, episode.task).clip(episode, steps, view)
