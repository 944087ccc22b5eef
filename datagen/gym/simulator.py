"""A Gymnasium environment as a :class:`Simulator`."""

import copy
import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from data_cards.base import limits
from data_cards.base.errors import PrefkitError, brief
from data_cards.base.files import cache_folder, write_atomically
from data_cards.base.plugins import import_module
from data_cards.base.settings import task_name
from data_cards.base.text import local_folders
from data_cards.exchange.formats.archive import plain_names
from data_cards.format.facts import Facts, SimulatorInfo
from data_cards.format.manifest import TaskInfo
from data_cards.format.records import NO_STATE, OTHER_TERMS, Floats
from data_cards.format.spaces import NUMERIC, ActionColumns, leaves, space_fields
from datagen.gym.images import images_of, parts_of
from datagen.policies import BehaviorPolicy, Controller
from datagen.rollout import FrameSource, Recorder, Step
from datagen.simulator import Outcome, Simulator

_RENDERED = "main"
"""The camera of an environment's ``render``."""
_HEADLESS = {"MUJOCO_GL": "egl", "SDL_VIDEODRIVER": "dummy"}


class FlatEnv(gymnasium.Wrapper[Floats, Floats, Any, Any]):
    """Observations as ``gymnasium.spaces.flatten`` has them, less any images, and actions as they are stored."""

    def __init__(self, env: gymnasium.Env[Any, Any], name: str, *, cameras: bool) -> None:
        super().__init__(env)
        self.images, self._parts = images_of(env) if cameras else {}, dict(leaves(env.observation_space))
        self._state = {key: leaf for key, leaf in self._parts.items() if key not in self.images}
        _refuse_unsupported(self._state, name)
        self.fields = [field for key, leaf in self._state.items() for field in space_fields(leaf, key or "observation")]
        names = plain_names({key: key or "observation" for key in self.images}, taken=[_RENDERED])
        self.cameras = {camera: key for key, camera in names.items()}
        """The key of each camera's image."""
        self._observation: Any = None
        self.actions = ActionColumns(env.action_space)
        self.observation_space: Any = spaces.flatten_space(spaces.Tuple(self._state.values() or [spaces.Box(0, 1)]))
        self.action_space: Any = spaces.Box(self.actions.low.astype(np.float32), self.actions.high.astype(np.float32))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Floats, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._flat(observation), info

    def step(self, action: Floats) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(self.actions.action(action))
        return self._flat(observation), float(reward), bool(terminated), bool(truncated), info

    def nested(self, flat: Floats) -> Any:
        """The environment's own observation, from the latest ``flat`` one."""
        if self.images:
            return copy.deepcopy(self._observation)
        return spaces.unflatten(self.env.observation_space, flat)

    def frame(self, camera: str) -> NDArray[np.uint8]:
        """(H, W, 3) one of the latest observation's images."""
        return self.images[key := self.cameras[camera]].frame(self._values[key])

    def _flat(self, observation: Any) -> Floats:
        self._observation = observation
        self._values = dict(zip(self._parts, parts_of(self.env.observation_space, observation), strict=True))
        columns: list[Any] = [spaces.flatten(leaf, self._values[key]) for key, leaf in self._state.items()]
        return np.concatenate(columns or [np.zeros(1)], dtype=np.float32)


def _refuse_unsupported(state: Mapping[str, spaces.Space[Any]], name: str) -> None:
    for key, leaf in state.items():
        where = f"The observation {key!r} of {name}" if key else f"The observation of {name}"
        if not isinstance(leaf, NUMERIC):
            raise PrefkitError(f"{where} is a {type(leaf).__name__}, which has no columns. Wrap it to give numbers.")
    if (columns := sum(map(spaces.flatdim, state.values()))) > limits.COLUMNS:
        raise PrefkitError(
            f"An observation of {name} has {columns:,} columns, past the limit of {limits.COLUMNS:,}. "
            "If it holds an image, wrap the environment to give that as uint8."
        )


class _GymRecorder(Recorder):
    """It stores choices as whole numbers, and the ``terms`` of the reward that a step's info names."""

    env: FlatEnv

    def __init__(self, env: FlatEnv, task: str, seed: int, terms: Sequence[str]) -> None:
        super().__init__(env, task, seed)
        self._names, self._terms = terms, list[list[float]]()

    def _advance(self, action: Floats) -> Step:
        observation, reward, _, _, info = result = self.env.step(action)
        if not (np.isfinite(observation).all() and np.isfinite(reward)):
            raise PrefkitError(f"{self.task} gave NaN or infinity at step {len(self.rewards)}, from seed {self.seed}.")
        self._terms.append([float(info.get(name, 0)) for name in self._names])
        return result

    def _columns(self) -> dict[str, Any]:
        columns = super()._columns()
        columns["actions"] = self.env.actions.nearest(columns["actions"]).astype(np.float32)
        if self._names:
            columns["reward_terms"] = np.c_[self._terms, self.rewards - np.sum(self._terms, axis=1)].astype(np.float32)
        return columns


class Gym(Simulator):
    """One task. Its environment draws only once a camera is asked for, since on some machines it cannot."""

    packages = ("gymnasium",)
    clip_size = 256

    def __init__(
        self,
        env_id: str,
        env_kwargs: Mapping[str, Any] | None = None,
        episode_length: int | None = None,
        terms: Sequence[str] = (),
        cameras: bool = False,
    ) -> None:
        """Without ``cameras`` an observed image is numbers like any others, as in the datasets of release 0.1.0."""
        self._id, self._kwargs, self._draws = env_id, with_paths(dict(env_kwargs or {})), False
        self._episode_length, self.terms, self._cameras = episode_length, terms, cameras
        self.task = task_name(re.sub(r"-v\d+$", "", re.split("[:/]", env_id)[-1]))

    def tasks(self) -> Mapping[str, TaskInfo]:
        info = TaskInfo(
            instruction=f"do well in {self._id}",
            observation_fields=self.flat.fields or [NO_STATE],
            action_fields=self.flat.actions.fields,
            reward_terms=[*self.terms, OTHER_TERMS] if self.terms else None,
        )
        return {self.task: info}

    def find_terms(self, policy: BehaviorPolicy) -> Sequence[str]:
        """Record from now on those that a first step reports as ``reward_NAME``, as Gymnasium's MuJoCo tasks do."""
        first = Recorder(self.flat, self.task, 0)
        first.record(policy, 1)
        self.terms = [key for key, term in first.info.items() if key.startswith("reward_") and isinstance(term, Real)]
        return self.terms

    def make_env(self, task: str) -> FlatEnv:
        module, _, name = self._id.rpartition(":")
        if module:
            import_module(module, self._id)
        drawing: dict[str, Any] = {"render_mode": "rgb_array"} if self._draws else {}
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
        return FlatEnv(env, self._id, cameras=self._cameras)

    @property
    def flat(self) -> FlatEnv:
        return self.env(self.task)  # type: ignore[return-value]

    @property
    def views(self) -> Sequence[str]:  # type: ignore[override]
        return [*self.flat.cameras, _RENDERED]

    def facts(self) -> Facts:
        arguments = {"env_id": self._id, "env_kwargs": with_names(self._kwargs), "episode_length": self._episode_length}
        if self.flat.cameras:
            arguments["cameras"] = True
        return Facts(
            simulator=SimulatorInfo(name="gym", title=self._id, arguments=arguments),
            fps=self.flat.metadata.get("render_fps") or None,
            action_space=self.flat.actions.stored,
            cameras=list(self.flat.cameras),
            robot_fields=None if self.flat.fields else [NO_STATE],
            suggested={"lengths": "sum"},  # Its labels compare returns.
            tags=["gymnasium"],
            licenses=["Gymnasium is under the MIT licence. An environment from elsewhere has its own."],
            citations=["Towers et al., Gymnasium: A Standard Interface for Reinforcement Learning Environments, 2024."],
        )

    def require(self) -> None:
        self.env(self.task)

    def outcomes(self, task: str, act: Controller, seeds: Sequence[int]) -> list[Outcome]:
        played = (self._play(task, act, seed, {}) for seed in seeds)
        return [Outcome(each.success, sum(each.rewards)) for each in played]

    def successes(self, task: str, act: Controller, seeds: Sequence[int]) -> list[bool]:
        return [bool(outcome.success) for outcome in self.outcomes(task, act, seeds)]

    def recorder(self, task: str, seed: int) -> Recorder:
        return _GymRecorder(self.flat, task, seed, self.terms)

    def camera(self, task: str, view: str, size: int) -> FrameSource:
        """An observed image keeps its own size."""
        if view != _RENDERED and view in self.views:
            return lambda: self.flat.frame(view)
        if not self._draws:
            self.close()
            self._draws = True
        return super().camera(task, view, size)

    def frame(self, task: str, view: str) -> NDArray[np.uint8]:
        try:
            with _headless():
                return self.flat.render()  # type: ignore[return-value]
        except Exception as error:
            raise PrefkitError(f"{self._id} cannot draw here: {type(error).__name__}: {brief(error)}.") from None

    def _play(self, task: str, act: Controller, seed: int, cameras: Mapping[str, FrameSource]) -> Recorder:
        """To the end, since the return counts too."""
        return Recorder(self.flat, task, seed).watched_by(cameras).play(act, self.horizon)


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


_STORED = re.compile(r"local-([0-9a-f]{12}):([^/\\]*)")


def with_names(arguments: Any) -> Any:
    """With ``local-KEY:robot.xml`` in place of ``/home/me/robot.xml``."""
    return _with_texts(arguments, _name)


def with_paths(arguments: Any) -> Any:
    """The reverse. Another machine finds each name in its current folder."""
    return _with_texts(arguments, _path)


def _name(text: str) -> str:
    if not any(local_folders(text)):
        return text
    key = hashlib.sha256(text.encode()).hexdigest()[:12]
    write_atomically(cache_folder() / "paths" / key, text.encode())
    last = re.split(r"[/\\]", text.rstrip("/\\"))[-1]
    return f"local-{key}:{'home' if last == Path.home().name else last}"


def _path(text: str) -> str:
    if not (stored := _STORED.fullmatch(text)):
        return text
    key, name = stored.groups()
    if (record := cache_folder() / "paths" / key).is_file():
        remembered = record.read_bytes().decode()
        if Path(remembered).exists() or not Path(name).exists():
            return remembered
    if not Path(name).exists():
        raise PrefkitError(
            f"The environment needs {name}, from the machine that made the dataset. "
            "Put that file or folder, or a link to it, in the current folder."
        )
    return str(Path(name).absolute())


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_with_texts(key, change): _with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
