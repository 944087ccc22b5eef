"""An environment's spaces as the flat columns of a dataset."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from data_cards.base import limits
from data_cards.base.errors import PrefkitError
from data_cards.format.facts import ActionSpace
from data_cards.format.records import Floats
from data_cards.format.spaces import leaves, space_fields

_NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class FlatEnv(gymnasium.Wrapper[Floats, Floats, Any, Any]):
    """Observations and actions as ``gymnasium.spaces.flatten`` has them, except that a discrete action is (1,)."""

    def __init__(self, env: gymnasium.Env[Any, Any], name: str) -> None:
        super().__init__(env)
        _refuse_unsupported(env, name)
        own = env.action_space
        self.choices = int(own.n) if isinstance(own, spaces.Discrete) else None
        self.observation_space: Any = spaces.flatten_space(env.observation_space)
        self.action_space: Any = spaces.Box(0, self.choices - 1, (1,)) if self.choices else spaces.flatten_space(own)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Floats, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._flat(observation), info

    def step(self, action: Floats) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        own: Any = int(action[0]) if self.choices else spaces.unflatten(self.env.action_space, self._within(action))
        observation, reward, terminated, truncated, info = self.env.step(own)
        return self._flat(observation), float(reward), bool(terminated), bool(truncated), info

    def observation_fields(self) -> list[str]:
        return space_fields(self.env.observation_space, "observation")

    def action_fields(self) -> list[str]:
        return ["action"] if self.choices else space_fields(self.env.action_space, "action")

    def stored_action_space(self) -> ActionSpace:
        if self.choices:
            return ActionSpace(kind="discrete", n=self.choices)
        return ActionSpace(kind="box", low=self.action_space.low.tolist(), high=self.action_space.high.tolist())

    def _within(self, action: Floats) -> Floats:
        """A bound in float64 may lie just inside its float32."""
        return np.clip(action.astype(self.action_space.dtype), self.action_space.low, self.action_space.high)

    def _flat(self, observation: Any) -> Floats:
        return np.array(spaces.flatten(self.env.observation_space, observation), np.float32)


def _refuse_unsupported(env: gymnasium.Env[Any, Any], name: str) -> None:
    for key, leaf in leaves(env.observation_space):
        where = f"The observation{f' {key!r}' * bool(key)} of {name}"
        if not isinstance(leaf, _NUMERIC):
            raise PrefkitError(f"{where} is a {type(leaf).__name__}, which has no columns. Wrap it to give numbers.")
        if isinstance(leaf, spaces.Box) and leaf.dtype == np.uint8 and len(leaf.shape) == 3:
            raise PrefkitError(
                f"{where} is an image, {leaf.shape}, and policies here act on states. Choose its state observations "
                "by --env-kwargs, and store frames beside them with --obs rgb."
            )
    if (columns := spaces.flatdim(env.observation_space)) > limits.COLUMNS:
        raise PrefkitError(f"An observation of {name} has {columns:,} columns, past the limit of {limits.COLUMNS:,}.")
    actions = env.action_space
    if isinstance(actions, spaces.Discrete) and actions.start == 0 and 1 < actions.n <= limits.DISCRETE_ACTIONS:
        return
    if not all(isinstance(leaf, spaces.Box) and np.dtype(leaf.dtype).kind == "f" for _, leaf in leaves(actions)):
        raise PrefkitError(
            f"The action space of {name}, {actions}, is not supported. Wrap it as a Box of floats, a Dict of those, "
            f"or a Discrete of 2 to {limits.DISCRETE_ACTIONS:,} actions from 0."
        )
