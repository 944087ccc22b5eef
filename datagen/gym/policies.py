"""Behaviour policies for a Gymnasium environment, and their draws."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from data_cards.base.errors import PrefkitError
from data_cards.base.plugins import load_callable
from data_cards.base.seeding import random_stream
from data_cards.format.invariants import TANH_FLOOR
from data_cards.format.records import Floats
from datagen.gym.spaces import FlatEnv
from datagen.policies import RandomPolicy, checked_gaussian, guarded, require_code
from datagen.rollout import policy_columns
from datagen.settings import RANDOM

_SQUASHED_STD = 0.9
"""Through tanh, such noise is nearly uniform."""
Distribution = Callable[[Floats], Any]
"""From a flat observation, a Gaussian's mean and standard deviation, or the probabilities of each part's choices.

A Gaussian may have a third item, its own noise in standard deviations.
"""


class GymPolicy(Protocol):
    """A description of a policy, which any worker can start."""

    @property
    def name(self) -> str: ...

    @property
    def kind(self) -> str:
        """One of ``LOG_PROB_KINDS``."""

    @property
    def description(self) -> str: ...

    def start(self, env: FlatEnv, rng: np.random.Generator) -> Distribution:
        """The policy for one episode."""


@dataclass(frozen=True)
class Random:
    kind: str
    name: str = RANDOM

    @property
    def description(self) -> str:
        return "Each action is as likely." if self.kind == "categorical" else "Noise around the middle of the actions."

    def start(self, env: FlatEnv, rng: np.random.Generator) -> Distribution:
        if sizes := env.actions.sizes:
            return lambda observation: [np.full(size, 1 / size) for size in sizes]
        box = RandomPolicy.within(self.name, env.action_space.low, env.action_space.high)
        return lambda observation: (0.0, _SQUASHED_STD) if self.kind == "squashed" else (box.means, box.stds)


@dataclass(frozen=True)
class Function:
    """A user's ``callable(observation)``. It is given the environment's own kind of observation."""

    name: str
    kind: str
    digest: str
    description: str = "A policy from the module that its name gives."

    def start(self, env: FlatEnv, rng: np.random.Generator) -> Distribution:
        function = load_callable(self.name)
        require_code(self.name, self.digest)

        def distribution(observation: Floats) -> Any:
            answer = guarded(self.name, function, spaces.unflatten(env.env.observation_space, observation.copy()))
            if env.actions.sizes:
                return self._probabilities(answer, env.actions.sizes)
            return checked_gaussian(self.name, answer, len(env.action_space.low))

        return distribution

    def _probabilities(self, answer: Any, sizes: list[int]) -> list[Floats]:
        try:
            given = np.concatenate([np.asarray(part, dtype=np.float64).ravel() for part in answer])
        except (TypeError, ValueError, RuntimeError):
            given = np.empty(0)
        parts = np.split(given, np.cumsum(sizes)[:-1])
        if len(given) != sum(sizes) or not all((part >= 0).all() and abs(part.sum() - 1) < 1e-3 for part in parts):
            each = ", as a list for each part" if len(sizes) > 1 else ""
            raise PrefkitError(
                f"The policy {self.name} returned {answer!r:.60}. The actions are discrete, so it should return "
                f"{' and '.join(map(str, sizes))} probabilities that sum to 1{each}."
            )
        return parts


class Draws:
    """Draws one episode's actions from ``policy``, and keeps what the dataset stores of each."""

    def __init__(self, env: FlatEnv, policy: GymPolicy, seed: int) -> None:
        self._env, self._kind, self._rng = env, policy.kind, random_stream(seed, "noise")
        self._distribution = policy.start(env, self._rng)
        self._draws: list[Any] = []

    def __call__(self, observation: Floats) -> Floats:
        """The action as the environment receives it."""
        given, space = self._distribution(observation), self._env.action_space
        if self._kind == "categorical":
            choices, log_prob = [], 0.0
            for part in given:
                totals = part.cumsum(dtype=np.float64)
                choices.append(totals.searchsorted(self._rng.random() * totals[-1], side="right"))
                log_prob += math.log(part[choices[-1]] / totals[-1])
            self._draws.append(log_prob)
            return np.array(choices, np.float32)
        # Rounded to float32 first, so that the stored numbers are the very ones that were used.
        mean, std = map(functools.partial(np.full, space.shape, dtype=np.float32), given[:2])
        raw = mean + std * (given[2] if len(given) > 2 else self._rng.standard_normal(space.shape, dtype=np.float32))
        self._draws.append((raw, mean, std))
        if self._kind == "squashed":
            raw = space.low + (_tanh(raw) + 1) / 2 * (space.high - space.low)
        return self._env.actions.nearest(raw).astype(np.float32)

    def columns(self) -> dict[str, Any]:
        if self._kind == "categorical":
            return {"log_probs": np.array(self._draws, np.float32)}
        columns = policy_columns(self._draws)
        if self._kind == "squashed":
            columns["log_probs"] -= np.log(1 - _tanh(columns["raw_actions"]) ** 2 + np.float32(TANH_FLOOR)).sum(1)
        return columns


def plain_kind(env: FlatEnv, others: Sequence[GymPolicy] = ()) -> str:
    """That of a policy that could be of any, so that a dataset has one kind wherever it can."""
    if env.actions.sizes:
        return "categorical"
    return "squashed" if {policy.kind for policy in others} == {"squashed"} else "gaussian"


def _tanh(raw: Floats) -> Floats:
    """torch's, as the checkpoint's is. Where tanh is flat, its last bit moves a log-prob by a thousandth."""
    import torch

    return torch.tensor(raw).tanh().numpy()
