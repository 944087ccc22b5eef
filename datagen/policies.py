"""Behaviour policies: what any simulator asks of one, those that work in all, and the drawing of their actions."""

import functools
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from data_cards.base.errors import PrefkitError
from data_cards.base.plugins import load_callable
from data_cards.base.seeds import random_stream
from data_cards.format.records import TANH_FLOOR, Floats

Env = gymnasium.Env[Floats, Floats]
Controller = Callable[[Floats], Floats]
Distribution = Callable[[Floats], Any]
"""From an observation, a Gaussian's mean and standard deviation, or the probabilities of each column's choices.

A Gaussian may have a third item, its own noise in standard deviations.
"""
_LARGEST = 1e36
"""Samples are drawn and stored as float32, which ends soon after this."""
_SQUASHED_STD = 0.9
"""Through tanh, such noise is nearly uniform."""


@dataclass(frozen=True)
class BehaviorPolicy(ABC):
    """A small description of a policy, which any worker can start."""

    name: str

    @property
    def kind(self) -> str:
        """Its distribution: gaussian, squashed or categorical."""
        return "gaussian"

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def start(self, task: str, env: Env, seed: int) -> Distribution:
        """The policy for one episode. Whatever it draws for that episode follows from ``seed``."""


@dataclass(frozen=True)
class RandomPolicy(BehaviorPolicy):
    kind: str = "gaussian"

    @property
    def description(self) -> str:
        return "Each action is as likely." if self.kind == "categorical" else "Noise around the middle of the actions."

    def start(self, task: str, env: Env, seed: int) -> Distribution:
        """A Gaussian's deviation is half the range. An action without bounds counts as one between -1 and 1."""
        space: Any = env.action_space
        if self.kind == "categorical":
            uniform = [np.full(size, 1 / size) for size in _choices(space)]
            return lambda observation: uniform
        if self.kind == "squashed":
            return lambda observation: (0.0, _SQUASHED_STD)
        bounded = np.isfinite(space.low) & np.isfinite(space.high) & (space.low < space.high)
        low, high = np.where(bounded, space.low, -1.0), np.where(bounded, space.high, 1.0)
        gaussian = (low + high) / 2, (high - low) / 2
        return lambda observation: gaussian


@dataclass(frozen=True)
class FixedPolicy(BehaviorPolicy):
    """A controller with Gaussian noise."""

    act: Controller
    noise: float
    description: str = "A learned policy's mean action, with noise."

    def start(self, task: str, env: Env, seed: int) -> Distribution:
        return lambda observation: (self.act(observation), self.noise)


@dataclass(frozen=True)
class UserPolicy(BehaviorPolicy):
    """The ``module:callable`` that ``name`` gives."""

    kind: str = "gaussian"
    nested: bool = False
    """Whether it is given the environment's own observations. If not, ``task`` goes to a parameter so named."""
    description: str = "A policy from the module that its name gives."

    def start(self, task: str, env: Env, seed: int) -> Distribution:
        function = load_callable(self.name)
        if not self.nested and "task" in inspect.signature(function).parameters:
            function = functools.partial(function, task=task)
        checked = self._probabilities if self.kind == "categorical" else self._gaussian

        def distribution(observation: Floats) -> Any:
            seen = observation.astype(np.float32)
            try:
                answer = function(env.get_wrapper_attr("nested")(seen) if self.nested else seen)
            except Exception as error:
                raise PrefkitError(f"The policy {self.name} raised {type(error).__name__}: {error}") from None
            return checked(answer, env.action_space)

        return distribution

    def _gaussian(self, answer: Any, space: Any) -> tuple[Floats, Floats]:
        wanted = f"It should return (mean, std), with mean of shape {space.shape} and std a positive number or as many."
        try:
            mean, std = (np.asarray(part, dtype=np.float64) for part in answer)
        except (TypeError, ValueError, RuntimeError):
            raise PrefkitError(f"The policy {self.name} did not return two arrays. {wanted}") from None
        if mean.shape != space.shape or std.shape not in ((), space.shape):
            raise PrefkitError(f"The policy {self.name} returned shapes {mean.shape} and {std.shape}. {wanted}")
        if not (np.abs(mean).max() < _LARGEST and np.abs(std).max() < _LARGEST):
            raise PrefkitError(f"The policy {self.name} returned NaN, or a number past {_LARGEST:g}. {wanted}")
        if (std < 1 / _LARGEST).any():
            raise PrefkitError(f"The policy {self.name} returned a std of {std.min():g}. {wanted}")
        return mean, std

    def _probabilities(self, answer: Any, space: Any) -> list[Floats]:
        try:
            given = np.concatenate([np.asarray(part, dtype=np.float64).ravel() for part in answer])
        except (TypeError, ValueError, RuntimeError):
            given = np.empty(0)
        sizes = _choices(space)
        parts = np.split(given, np.cumsum(sizes)[:-1])
        if len(given) != sum(sizes) or not all((part >= 0).all() and abs(part.sum() - 1) < 1e-3 for part in parts):
            each = ", as a list for each part" if len(sizes) > 1 else ""
            raise PrefkitError(
                f"The policy {self.name} returned {answer!r:.60}. The actions are discrete, so it should return "
                f"{' and '.join(map(str, sizes))} probabilities that sum to 1{each}."
            )
        return parts


class Draws:
    """A controller that draws one episode's actions from ``policy``, and keeps what a dataset stores of each."""

    def __init__(self, policy: BehaviorPolicy, task: str, env: Env, seed: int) -> None:
        self._kind, self._distribution = policy.kind, policy.start(task, env, seed)
        self._space: Any = env.action_space
        self._rng = random_stream(seed, "noise")
        self._draws: list[Any] = []

    def __call__(self, observation: Floats) -> Floats:
        """An action, not yet clipped."""
        given, space = self._distribution(observation), self._space
        if self._kind == "categorical":
            choices, log_prob = [], 0.0
            for part in given:
                totals = part.cumsum(dtype=np.float64)
                choices.append(totals.searchsorted(self._rng.random() * totals[-1], side="right"))
                log_prob += math.log(part[choices[-1]] / totals[-1])
            self._draws.append(log_prob)
            return np.array(choices, np.float32)
        # Rounded to float32 first, so that the stored numbers are the very ones that were used.
        mean, std = (np.full(space.shape, part, np.float32) for part in given[:2])
        raw = mean + std * (given[2] if len(given) > 2 else self._rng.standard_normal(space.shape, dtype=np.float32))
        self._draws.append((raw, mean, std))
        return space.low + (_tanh(raw) + 1) / 2 * (space.high - space.low) if self._kind == "squashed" else raw

    def columns(self) -> dict[str, Any]:
        """Those of an episode that describe its behaviour policy."""
        if self._kind == "categorical":
            return {"log_probs": np.array(self._draws, np.float32)}
        raw, means, stds = np.array(self._draws).transpose(1, 0, 2)
        wide = stds.astype(np.float64)
        z = (raw.astype(np.float64) - means) / wide
        log_probs = (-0.5 * z**2 - np.log(wide * math.sqrt(2 * math.pi))).sum(axis=1).astype(np.float32)
        if self._kind == "squashed":
            log_probs -= np.log(1 - _tanh(raw) ** 2 + np.float32(TANH_FLOOR)).sum(1)
        return {"raw_actions": raw, "policy_means": means, "policy_stds": stds, "log_probs": log_probs}


def _choices(space: Any) -> list[int]:
    """How many each column of a discrete action has. They are counted from 0."""
    return [int(last) + 1 for last in space.high]


def _tanh(raw: Floats) -> Floats:
    """torch's, as a checkpoint's is. Where tanh is flat, its last bit moves a log-prob by a thousandth."""
    import torch

    return torch.tensor(raw).tanh().numpy()
