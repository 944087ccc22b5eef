"""A learned reward, given to a Gymnasium environment."""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, get_args

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.settings import task_name
from data_cards.format.records import Floats
from data_cards.format.spaces import NUMERIC, ActionColumns, flat_numbers, leaves, space_fields
from trainer.core.inputs import InputFields
from trainer.core.networks import IGNORED
from trainer.rewards.endings import Ending, worth_of
from trainer.rewards.model import RewardModel, load_reward
from trainer.rewards.settings import PREFER_WEIGHT

_PROBES, _PROBE_SPREAD = 4096, 1.5
"""The spread is in the training data's. At 1, random inputs fell short of the best and worst rewards of real steps."""


class LearnedReward(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """Gives an environment a learned reward. Its own goes to ``info["true_reward"]``.

    As in training, an action is scored in the observation in which it was taken, after clipping to the action space.
    ``prefer`` is a sentence that says how the task should be done, as in :meth:`RewardModel.preferring`.

    A termination is worth what the labels or success flags say. Where nothing says, the first one is refused: give
    ``ending="good"`` if it is a goal, or ``"bad"`` if it is a failure. Either overrules the data. Where successes and
    failures both terminate, the last step pays for the difference at the agent's ``discount``. With ``discount=0`` the
    model's reward is left as it is.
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
        ending: Ending | None = None,
        discount: float = 0.99,
    ) -> None:
        source = reward if isinstance(reward, RewardModel) else str(Path(reward).expanduser().resolve())
        options = {"instruction": instruction, "prefer": prefer, "prefer_weight": prefer_weight, "discount": discount}
        gymnasium.utils.RecordConstructorArgs.__init__(self, reward=source, task=task, ending=ending, **options)  # type: ignore[arg-type]
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise PrefkitError("LearnedReward wraps one environment. Give it to gymnasium.make_vec among its wrappers.")
        super().__init__(env)
        if ending not in (None, *get_args(Ending)):
            raise unknown_name("ending", str(ending), get_args(Ending))
        if not 0 <= discount < 1:
            raise PrefkitError(f"The discount should be at least 0 and below 1, not {discount}.")
        self._model = load_reward(source) if isinstance(source, str) else source
        if self._model.spec.sees_frames:
            raise PrefkitError(
                "This reward model sees pixels, and the wrapper has only states. Train one with --inputs state,actions."
            )
        if self._model.spec.context:
            raise PrefkitError(
                "This reward model sees earlier steps, and the wrapper has only one. Train one with --context 0."
            )
        if prefer is not None:
            self._model = self._model.preferring(prefer, prefer_weight)
        self._task, self._instruction = task, instruction
        self._observation: Floats | None = None
        # Spaces or a task that do not fit the model are refused here, and not in the middle of someone's training.
        spec = self._model.spec_for(task)
        self._observed = column_reader(env.observation_space, spec.observation_fields, "observation")
        self._acted = action_reader(env.action_space, spec) if spec.sees_actions else None
        self._score(np.zeros(len(spec.observation_fields)), np.zeros(len(spec.action_fields)))
        known, probed = self._model.ending_worths(task), self._probed()
        self._worths = {flag: worth_of(known, flag, ending, *probed) if discount else 0 for flag in (None, True, False)}
        # Rewards count from the worth of the usual ending, which is then right at any discount.
        self._zero = self._worths[False if len(known) > 1 else None] or 0
        self._ever = discount / (1 - discount)
        self._success: bool | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._observation, self._success = self._observed(observation), None
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._observation is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        taken = self._acted(action) if self._acted else None
        reward = self._score(self._observation, taken) - self._zero
        observation, true_reward, terminated, truncated, info = self.env.step(action)
        self._observation = self._observed(observation)
        if (flag := info.get("success", info.get("is_success"))) is not None:
            self._success = self._success or bool(flag)
        if terminated:
            if (worth := self._worths[self._success]) is None:
                raise PrefkitError(
                    'The episode terminated with no info["success"], and the reward model does not know what that is '
                    'worth. Give LearnedReward ending="good" if it is a goal, or ending="bad" if it is a failure.'
                )
            reward += self._ever * (worth - self._zero)
        return observation, reward, terminated, truncated, info | {"true_reward": true_reward}

    def _probed(self) -> tuple[Floats, Floats]:
        """The task's own rewards and the steered ones, of random inputs around those of the training data."""
        model, task, instruction = self._model, self._task, self._instruction
        scaling, widths = model.network(task).standardize, model.spec_for(task).widths
        noise = _PROBE_SPREAD * torch.randn(_PROBES, len(scaling.mean), generator=torch.Generator().manual_seed(0))
        numbers = scaling.mean.cpu() + noise * scaling.scale.where(scaling.scale < IGNORED, 0).cpu()
        inputs = dict(zip(widths, numbers.split(list(widths.values()), -1), strict=True))
        own = None if {task, task_name(task)} & model.spec.instructions.keys() else instruction
        return model.unsteered().input_rewards(inputs, task, own), model.input_rewards(inputs, task, instruction)

    def _score(self, observation: Floats, action: Floats | None) -> float:
        actions = None if action is None else action[None]
        return float(self._model.rewards(observation[None], actions, self._task, instruction=self._instruction)[0])


def column_reader(space: Any, fields: Sequence[str], what: str) -> Callable[[Any], Floats]:
    """An array that has the model's width is taken as it is, and a Dict's parts are matched to ``fields`` by name."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        # An import stores a choice as its number, and a rollout stores it one-hot.
        parts = {name: math.prod(leaf.shape or ()) for name, leaf in leaves(space) if isinstance(leaf, NUMERIC)}
        plain = [f"{name}_{n}" for name, width in parts.items() for n in range(width)]
        if isinstance(space, spaces.Tuple) and len(plain) == len(fields):
            return partial(flat_numbers, space)
    if isinstance(space, spaces.Dict):
        if {name.replace("/", ".") for name in fields} <= {*plain}:
            order = _places(fields, plain, space, what)
            return lambda value: flat_numbers(space, value)[order]
        order = _places(fields, space_fields(space, what), space, what)
        return lambda value: np.asarray(spaces.flatten(space, value))[order]
    flattened = space.shape != (len(fields),) and getattr(space, "is_np_flattenable", False)
    if flattened and spaces.flatdim(space) == len(fields):
        return lambda value: np.array(spaces.flatten(space, value))
    if space.shape is None or math.prod(space.shape) != len(fields):
        raise PrefkitError(f"This reward model takes {what}s of {len(fields)} fields, and the environment has {space}.")
    return lambda value: np.array(value).ravel()


def action_reader(space: Any, spec: InputFields) -> Callable[[Any], Floats]:
    """As :func:`column_reader`, with each number clipped to its bounds, and each choice counted from 0."""
    fields, sizes = spec.action_fields, spec.action_sizes
    if sizes is None and not isinstance(space, spaces.Dict | spaces.Tuple):
        read = column_reader(space, fields, "action")
        return lambda action: read(np.clip(action, space.low, space.high) if isinstance(space, spaces.Box) else action)
    layout = ActionColumns(space)
    by_name = isinstance(space, spaces.Dict)
    order = _places(fields, layout.fields, space, "action") if by_name else list(range(len(layout.fields)))
    if sizes and sizes != (layout.sizes and [layout.sizes[place] for place in order]):
        raise PrefkitError(f"This reward model takes one of {' × '.join(map(str, sizes))} actions, not {space}.")
    if len(order) != len(fields):
        raise PrefkitError(f"This reward model takes actions of {len(fields)} fields, and the environment has {space}.")
    return lambda action: layout.nearest(layout.columns(action))[order]


def _places(fields: Sequence[str], names: list[str], space: spaces.Dict, what: str) -> list[int]:
    places, wanted = {name: place for place, name in enumerate(names)}, [name.replace("/", ".") for name in fields]
    if missing := [name for name in wanted if name not in places]:
        raise PrefkitError(
            f"This reward model reads {missing[0]}, and the environment's {what} has {', '.join(space)}. "
            "Wrap the environment so that it gives a flat array, in the order of the dataset's fields."
        )
    return [places[name] for name in wanted]
