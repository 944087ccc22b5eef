"""The one recorder of episodes, to which a simulator adds its own columns."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from data_cards.base.errors import PrefkitError
from data_cards.format.records import Episode, Floats
from datagen.policies import BehaviorPolicy, Controller, Draws, Env

Step = tuple[Floats, float, bool, bool, dict[str, Any]]
"""What a Gymnasium environment's ``step`` returns."""
FrameSource = Callable[[], NDArray[np.uint8]]


class Recorder:
    """Resets ``env``, and keeps all that happens in it."""

    def __init__(self, env: Env, task: str, seed: int) -> None:
        self.env, self.task, self.seed = env, task, seed
        first, self.info = env.reset(seed=seed)
        self.observations = [np.array(first)]  # A copy, since many environments reuse their array.
        self.actions: list[Floats] = []
        self.rewards: list[float] = []
        self._cameras: Mapping[str, FrameSource] = {}
        self.frames: dict[str, list[NDArray[np.uint8]]] = {}
        self.success: bool | None = None
        """``None`` until a step reports ``success`` or ``is_success``."""
        self.success_step: int | None = None
        self.terminated = False

    def watched_by(self, cameras: Mapping[str, FrameSource]) -> Self:
        """From the present one on, each observation also has a frame of each camera."""
        self._cameras, self.frames = cameras, {name: [camera()] for name, camera in cameras.items()}
        return self

    def step(self, action: Floats) -> Step:
        """The action is clipped to the environment's bounds."""
        space: Any = self.env.action_space
        action = np.minimum(np.maximum(action, space.low), space.high).astype(np.float32)
        observation, reward, terminated, _, self.info = result = self._advance(action.copy())
        reported = self.info.get("success", self.info.get("is_success"))
        if reported is not None and not self.success:
            self.success = bool(reported)
            self.success_step = len(self.actions) if reported else None
        self.observations.append(np.array(observation))
        self.actions.append(action)
        self.rewards.append(float(reward))
        self.terminated = bool(terminated)
        for name, camera in self._cameras.items():
            self.frames[name].append(camera())
        return result

    def play(self, act: Controller, steps: int, *, until_success: bool = False) -> Self:
        """Take ``steps`` steps, unless the environment ends the episode sooner."""
        for _ in range(steps):
            _, _, terminated, truncated, _ = self.step(act(self.observations[-1]))
            if terminated or truncated or (until_success and self.success):
                break
        return self

    def record(self, policy: BehaviorPolicy, steps: int) -> Episode:
        """Play ``policy``, and give the episode with the log-prob of each action."""
        draws = Draws(policy, self.task, self.env, self.seed)
        return self.play(draws, steps).episode(policy.name, **draws.columns())

    def episode(self, policy: str, **columns: Any) -> Episode:
        """All that has happened. No step may follow."""
        return Episode(
            task=self.task,
            policy=policy,
            seed=self.seed,
            success=self.success,
            success_step=self.success_step,
            terminated=self.terminated,
            **self._columns() | columns,
        )

    def succeeded(self) -> bool:
        """``success``, of an environment that has to report it."""
        if self.success is None:
            raise PrefkitError(f"The environment of {self.task} lacks success. Put it in the info of every step.")
        return self.success

    def _advance(self, action: Floats) -> Step:
        """A subclass also notes here what its own columns need."""
        return self.env.step(action)  # type: ignore[return-value]

    def _columns(self) -> dict[str, Any]:
        return {name: np.array(getattr(self, name), np.float32) for name in ("observations", "actions", "rewards")}
