"""Meta-World as a :class:`Simulator`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from annotators.segments import Frames, Renderer, Segment
from annotators.teachers.aspects import Aspect, observed
from annotators.teachers.wordings import CLOSED, OPEN
from data_cards import ActionSpace, Episode, Facts, TaskInfo
from data_cards.format.facts import SimulatorInfo
from datagen.metaworld import tasks
from datagen.metaworld.behavior import expert
from datagen.metaworld.env import MetaWorldEnv, shared_env, succeeds
from datagen.metaworld.rendering import MetaWorldRenderer, open_context
from datagen.metaworld.reward_terms import term_names
from datagen.metaworld.rollout import MetaWorldRecorder, replayed_values
from datagen.policies import Controller
from datagen.rollout import FrameSource
from datagen.simulator import Simulator

_FILM_STRIDE = 4
"""Meta-World runs at 80 steps a second, so every fourth makes a film of 20 frames a second in real time."""


class MetaWorld(Simulator):
    horizon = tasks.HORIZON
    packages = ("metaworld", "mujoco")
    views = MetaWorldRenderer.views

    def __init__(self, disturbance: float = 0.0) -> None:
        self._disturbance, self._renderer = float(disturbance), MetaWorldRenderer()

    def tasks(self) -> Mapping[str, TaskInfo]:
        return {task: task_info(task) for task in tasks.INSTRUCTIONS}

    def make_env(self, task: str) -> MetaWorldEnv:
        return MetaWorldEnv(task, disturbance=self._disturbance)

    def facts(self) -> Facts:
        return Facts(
            simulator=SimulatorInfo(name="metaworld", title="Meta-World", arguments={"disturbance": self._disturbance}),
            fps=tasks.FPS,
            action_space=ActionSpace(kind="box", low=[-1] * 4, high=[1] * 4),
            log_prob_kind="gaussian",
            known_units=True,
            fresh_layouts=True,
            robot_fields=tasks.ROBOT_FIELDS,
            tags=["metaworld"],
            licenses=["Meta-World and its assets are under the MIT licence, and MuJoCo under Apache-2.0."],
            citations=["Simulator: McLean et al., Meta-World+: An Improved, Standardized, RL Benchmark, NeurIPS 2025."],
        )

    def recorder(self, task: str, seed: int) -> MetaWorldRecorder:
        return MetaWorldRecorder(shared_env(task, self._disturbance), seed)

    def successes(self, task: str, act: Controller, seeds: Sequence[int]) -> list[bool]:
        return [succeeds(shared_env(task, self._disturbance), act, seed) for seed in seeds]

    def expert(self, task: str) -> Controller:
        return expert(task)

    def values(self, episode: Episode, steps: Sequence[int]) -> Mapping[int, float]:
        return replayed_values(shared_env(episode.task, self._disturbance), episode, steps)

    def aspects(self) -> Sequence[Aspect]:
        fields = ["gripper_opening"]
        return [Aspect("opening", lambda segment: float(observed(segment, *fields).mean()), OPEN, CLOSED, fields)]

    def camera(self, task: str, view: str, size: int) -> FrameSource:
        return self._renderer.camera(shared_env(task, self._disturbance), view, size)

    def film(self, task: str, act: Controller, seed: int) -> tuple[Frames, bool]:
        episode = self.recorder(task, seed).play(act, self.horizon, until_success=True).episode("learned")
        shown = np.asarray(episode.sim_states)[::-_FILM_STRIDE][::-1]
        frames = self.draw(Segment(replace(episode, sim_states=shown), task_info(task), 0, len(shown) - 1))
        return frames, bool(episode.success)

    def draw(self, segment: Segment) -> Frames:
        return self._renderer(segment)

    def view(self, name: str) -> Renderer:
        return self._renderer.view(name)

    def improves_on_videos(self) -> bool:
        open_context(1, 1).free()
        return True

    def close(self) -> None:
        self._renderer.close()
        super().close()


def task_info(task: str) -> TaskInfo:
    return TaskInfo(
        instruction=tasks.INSTRUCTIONS[task],
        observation_fields=tasks.OBSERVATION_FIELDS,
        action_fields=tasks.ACTION_FIELDS,
        reward_terms=term_names(task),
        max_reward=tasks.MAX_REWARD,
        value_discount=tasks.VALUE_DISCOUNT,
    )
