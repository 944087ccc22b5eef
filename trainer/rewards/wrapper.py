"""A learned reward, given to a Gymnasium environment."""

import os
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.format.records import Floats
from trainer.rewards.columns import column_reader
from trainer.rewards.model import RewardModel, load_reward
from trainer.rewards.settings import PREFER_WEIGHT


class LearnedReward(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """Gives an environment a learned reward. Its own goes to ``info["true_reward"]``.

    As in training, an action is scored in the observation in which it was taken, after clipping to the action space.
    ``prefer`` is a sentence that says how the task should be done, as in :meth:`RewardModel.preferring`.

    Where the labels left the reward's offset open, a step that terminates the episode also earns its own reward for
    ever after, at the agent's ``discount``. No offset then pays it to end an episode, or to prolong one.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        reward: RewardModel | str | os.PathLike[str],
        task: str,
        *,
        instruction: str | None = None,
        prefer: str | None = None,
        prefer_weight: float = PREFER_WEIGHT,
        discount: float = 0.99,
    ) -> None:
        source = reward if isinstance(reward, RewardModel) else str(Path(reward).expanduser().resolve())
        options = {"instruction": instruction, "prefer": prefer, "prefer_weight": prefer_weight, "discount": discount}
        gymnasium.utils.RecordConstructorArgs.__init__(self, reward=source, task=task, **options)  # type: ignore[arg-type]
        super().__init__(env)
        if not 0 <= discount < 1:
            raise PrefkitError(f"The discount should be at least 0 and below 1, not {discount}.")
        self._model = load_reward(source) if isinstance(source, str) else source
        if self._model.spec.sees_frames:
            raise PrefkitError(
                "This reward model sees pixels, and the wrapper has only states. Train one with --inputs state,actions."
            )
        if prefer is not None:
            self._model = self._model.preferring(prefer, prefer_weight)
        self._task, self._instruction = task, instruction
        self._last_weight = 1 if self._model.counts_length(task) else 1 / (1 - discount)
        self._observation: Floats | None = None
        # Spaces or a task that do not fit the model are refused here, and not in the middle of someone's training.
        spec, actions = self._model.spec_for(task), env.action_space
        if spec.discrete_actions and actions != spaces.Discrete(spec.discrete_actions):
            raise PrefkitError(
                f"This reward model takes one of {spec.discrete_actions} actions, from 0, not {actions}."
            )
        self._observed = column_reader(env.observation_space, spec.observation_fields, "observation")
        self._acted = column_reader(actions, spec.action_fields, "action") if spec.sees_actions else None
        self._score(np.zeros(len(spec.observation_fields)), np.zeros(len(spec.action_fields)))
        self._has_ended = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._observation = self._observed(observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._observation is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        taken = self._acted(_clipped(self.action_space, action)) if self._acted else None
        reward = self._score(self._observation, taken)
        observation, true_reward, terminated, truncated, info = self.env.step(action)
        self._observation = self._observed(observation)
        if terminated and self._last_weight != 1:
            reward *= self._last_weight
            if not self._has_ended:
                notice(
                    f"The labels left this reward's offset open, so a terminating step counts {self._last_weight:.4g} "
                    "times. Give LearnedReward your agent's discount=, or 0 for the plain reward."
                )
            self._has_ended = True
        return observation, reward, terminated, truncated, info | {"true_reward": true_reward}

    def _score(self, observation: Floats, action: Floats | None) -> float:
        actions = None if action is None else action[None]
        return float(self._model.rewards(observation[None], actions, self._task, instruction=self._instruction)[0])


def _clipped(space: Any, action: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _clipped(part, action[key]) for key, part in space.items()}
    return np.clip(action, space.low, space.high) if isinstance(space, spaces.Box) else action
