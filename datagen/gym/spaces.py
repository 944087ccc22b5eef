"""An environment's spaces as the flat columns of a dataset."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from data_cards.base import limits
from data_cards.base.errors import PrefkitError
from data_cards.format.records import Floats
from data_cards.format.spaces import NUMERIC, ActionColumns, leaves, space_fields


class FlatEnv(gymnasium.Wrapper[Floats, Floats, Any, Any]):
    """Observations as ``gymnasium.spaces.flatten`` has them, and actions as a dataset stores them."""

    def __init__(self, env: gymnasium.Env[Any, Any], name: str) -> None:
        super().__init__(env)
        _refuse_unsupported(env, name)
        self.actions = ActionColumns(env.action_space)
        self.observation_space: Any = spaces.flatten_space(env.observation_space)
        self.action_space: Any = spaces.Box(self.actions.low.astype(np.float32), self.actions.high.astype(np.float32))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Floats, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._flat(observation), info

    def step(self, action: Floats) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(self.actions.action(action))
        return self._flat(observation), float(reward), bool(terminated), bool(truncated), info

    def observation_fields(self) -> list[str]:
        return space_fields(self.env.observation_space, "observation")

    def _flat(self, observation: Any) -> Floats:
        return np.array(spaces.flatten(self.env.observation_space, observation), np.float32)


def _refuse_unsupported(env: gymnasium.Env[Any, Any], name: str) -> None:
    for key, leaf in leaves(env.observation_space):
        where = f"The observation {key!r} of {name}" if key else f"The observation of {name}"
        if not isinstance(leaf, NUMERIC):
            raise PrefkitError(f"{where} is a {type(leaf).__name__}, which has no columns. Wrap it to give numbers.")
        if isinstance(leaf, spaces.Box) and leaf.dtype == np.uint8 and len(leaf.shape) == 3:
            raise PrefkitError(
                f"{where} is an image, {leaf.shape}, and policies here act on states. Choose its state observations "
                "by --env-kwargs, and store frames beside them with --obs rgb."
            )
    if (columns := spaces.flatdim(env.observation_space)) > limits.COLUMNS:
        raise PrefkitError(f"An observation of {name} has {columns:,} columns, past the limit of {limits.COLUMNS:,}.")
