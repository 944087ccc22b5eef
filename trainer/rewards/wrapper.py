"""A learned reward, given to a Gymnasium environment."""

import os
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from data_cards.base.errors import PrefkitError
from data_cards.format.records import Floats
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
        self._discrete = isinstance(env.action_space, spaces.Discrete)
        choices, learned = getattr(env.action_space, "n", None), self._model.spec.discrete_actions
        if learned and (choices != learned or getattr(env.action_space, "start", 0)):
            raise PrefkitError(f"This reward model takes one of {learned} actions, from 0, and not {env.action_space}.")
        width = 1 if self._discrete else spaces.flatdim(env.action_space)
        self._score(np.zeros(spaces.flatdim(env.observation_space)), np.zeros(width))
        self._bounds: Any = spaces.flatten_space(env.action_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._remember(observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._observation is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        if self._discrete:
            taken = np.reshape(action, 1)
        else:
            taken = np.clip(np.asarray(spaces.flatten(self.action_space, action)), self._bounds.low, self._bounds.high)
        reward = self._score(self._observation, taken)
        observation, true_reward, terminated, truncated, info = self.env.step(action)
        self._remember(observation)
        reward *= self._last_weight if terminated else 1
        return observation, reward, terminated, truncated, info | {"true_reward": true_reward}

    def _remember(self, observation: Any) -> None:
        self._observation = np.array(spaces.flatten(self.observation_space, observation))

    def _score(self, observation: Floats, action: Floats) -> float:
        unseen = not self._model.spec.sees_actions
        actions = None if unseen else action[None]
        return float(self._model.rewards(observation[None], actions, self._task, instruction=self._instruction)[0])
