"""A Gymnasium environment as a :class:`Simulator`."""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from annotators.segments import Frames, Segment
from data_cards.base.errors import PrefkitError, brief
from data_cards.base.plugins import import_module
from data_cards.base.settings import task_name
from data_cards.format.facts import Facts, SimulatorInfo
from data_cards.format.manifest import TaskInfo
from data_cards.store.video import scaled
from datagen.gym.paths import with_names, with_paths
from datagen.gym.spaces import FlatEnv
from datagen.simulator import Controller, Outcome, Simulator, clipped

_CLIP_SIZE = 256
_HEADLESS = {"MUJOCO_GL": "egl", "SDL_VIDEODRIVER": "dummy"}


class Gym(Simulator):
    """One task. With an ``image_size``, its environment draws, which on some machines it cannot."""

    packages = ("gymnasium",)

    def __init__(
        self,
        env_id: str,
        env_kwargs: Mapping[str, Any] | None = None,
        episode_length: int | None = None,
        image_size: int | None = None,
    ) -> None:
        self._id, self._kwargs, self._image_size = env_id, with_paths(dict(env_kwargs or {})), image_size
        self._episode_length = episode_length
        self.task = task_name(re.sub(r"-v\d+$", "", re.split("[:/]", env_id)[-1]))

    def tasks(self) -> Mapping[str, TaskInfo]:
        env = self.flat
        fields: dict[str, Any] = {"observation_fields": env.observation_fields(), "action_fields": env.actions.fields}
        return {self.task: TaskInfo(instruction=f"do well in {self._id}", **fields)}

    def make_env(self, task: str) -> FlatEnv:
        module, _, name = self._id.rpartition(":")
        if module:
            import_module(module, self._id)
        drawing: dict[str, Any] = {"render_mode": "rgb_array"} if self._image_size else {}
        blind = PrefkitError(f"{self._id} has no render mode rgb_array, so it has no frames. Use its states alone.")
        try:
            env = gymnasium.make(name, max_episode_steps=self._episode_length, **self._kwargs | drawing)
        except Exception as error:  # An environment may raise anything.
            if "unexpected keyword argument 'render_mode'" in str(error):
                raise blind from None
            fix = "" if module or name in gymnasium.registry else f" If a module registers it, say MODULE:{name}."
            raise PrefkitError(f"Cannot make {self._id}: {type(error).__name__}: {brief(error)}.{fix}") from None
        if drawing and "rgb_array" not in env.metadata.get("render_modes", ()):
            raise blind
        if not (env.spec and env.spec.max_episode_steps):
            env = gymnasium.wrappers.TimeLimit(env, Simulator.horizon)
        self.horizon = (env.spec and env.spec.max_episode_steps) or Simulator.horizon
        return FlatEnv(env, self._id)

    @property
    def flat(self) -> FlatEnv:
        return self.env(self.task)  # type: ignore[return-value]

    def facts(self) -> Facts:
        arguments = {"env_id": self._id, "env_kwargs": with_names(self._kwargs), "episode_length": self._episode_length}
        return Facts(
            simulator=SimulatorInfo(name="gym", title=self._id, arguments=arguments),
            fps=self.flat.metadata.get("render_fps") or None,
            action_space=self.flat.actions.stored,
            suggested={"lengths": "sum"},  # Its labels compare returns.
            tags=["gymnasium"],
            licenses=["Gymnasium is under the MIT licence. An environment from elsewhere has its own."],
            citations=["Towers et al., Gymnasium: A Standard Interface for Reinforcement Learning Environments, 2024."],
        )

    def require(self) -> None:
        self.env(self.task)

    def outcomes(self, task: str, act: Controller, seeds: Sequence[int]) -> list[Outcome]:
        return [self._outcome(act, seed, lambda: None) for seed in seeds]

    def successes(self, task: str, act: Controller, seeds: Sequence[int]) -> list[bool]:
        return [bool(outcome.success) for outcome in self.outcomes(task, act, seeds)]

    def film(self, task: str, act: Controller, seed: int) -> tuple[Frames, bool | None]:
        frames: list[NDArray[np.uint8]] = []
        outcome = self._artist._outcome(act, seed, lambda: frames.append(self._artist.frame()))
        return np.stack(frames), outcome.success

    def draw(self, segment: Segment) -> Frames:
        return Simulator.draw(self._artist, segment)

    def frame(self) -> NDArray[np.uint8]:
        try:
            with _headless():
                return scaled(super()._frame(self.task), self._image_size)
        except PrefkitError:
            raise
        except Exception as error:
            raise PrefkitError(f"{self._id} cannot draw here: {type(error).__name__}: {brief(error)}.") from None

    def close(self) -> None:
        if (artist := vars(self).pop("_artist", self)) is not self:
            artist.close()
        super().close()

    def _frame(self, task: str) -> NDArray[np.uint8]:
        return self.frame()

    @functools.cached_property
    def _artist(self) -> "Gym":
        return self if self._image_size else Gym(self._id, self._kwargs, self._episode_length, _CLIP_SIZE)

    def _outcome(self, act: Controller, seed: int, watch: Callable[[], None]) -> Outcome:
        env, total, reports, over = self.flat, 0.0, [], False
        observation, _ = env.reset(seed=seed)
        watch()
        while not over:
            observation, reward, terminated, truncated, info = env.step(clipped(env, act(observation)))
            watch()
            total, over = total + reward, terminated or truncated
            reports.append(reported_success(info))
        return Outcome(any_success(reports), total)


@contextmanager
def _headless() -> Iterator[None]:
    """Where there is no display, renderers are told so, and only while they draw: other code reads these too."""
    wanted = _HEADLESS if sys.platform == "linux" and not os.environ.get("DISPLAY") else {}
    os.environ.update(added := {name: value for name, value in wanted.items() if name not in os.environ})
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def reported_success(info: Mapping[str, Any]) -> bool | None:
    return next((bool(info[key]) for key in ("success", "is_success") if key in info), None)


def any_success(reports: Sequence[bool | None]) -> bool | None:
    """``None`` where no step said either."""
    return any(reports) if any(report is not None for report in reports) else None
