"""Behaviour policies: Gaussians around Meta-World's scripted experts, made worse in different ways."""

import functools
import inspect
import math
from dataclasses import dataclass

import numpy as np
from metaworld.policies import ENV_POLICY_MAP

from data_cards.base.seeds import random_stream
from data_cards.format.records import Floats
from datagen.metaworld.env import in_range
from datagen.metaworld.shortcuts import use_scalar_helpers
from datagen.metaworld.tasks import ACTION_FIELDS, GOAL, HAND, OBJECT, sibling
from datagen.policies import BehaviorPolicy, Controller, Distribution, Env, FixedPolicy

_ARC_FADES = (0.06, 0.16)
"""The distances from the object, in metres and seen from above, between which an arc comes down."""


@functools.cache
def expert(task: str) -> Controller:
    script = ENV_POLICY_MAP[f"{task}-v3"]()
    use_scalar_helpers(script, "get_action", "_desired_pos", "_grab_effort")
    # Without the wrapper that counts the observation's fields at every step.
    script._parse_obs = inspect.getclosurevars(script._parse_obs).nonlocals.get("func", script._parse_obs)
    # Some experts change the observation in place, and their actions reach 7.5.
    return lambda observation: in_range(script.get_action(observation.copy()))


@dataclass(frozen=True)
class BiasedExpert(BehaviorPolicy):
    """clip(expert(s) + bias · g(s)) plus noise, where g is a smooth random field.

    Noise alone makes a useless benchmark, since cloning averages it away. A bias survives cloning.
    """

    noise: float
    bias: float = 0.0
    field_seed: int = 0

    @property
    def description(self) -> str:
        bias = f"a smooth bias of strength {self.bias:.3g} and " if self.bias else ""
        return f"The scripted expert, with {bias}noise {self.noise:g}."

    def start(self, task: str, env: Env, seed: int) -> Distribution:
        act = expert(task)
        if not self.bias:
            return lambda observation: (act(observation), self.noise)
        field = _random_field(self.field_seed)
        return lambda observation: (in_range(act(observation) + self.bias * field(observation)), self.noise)


def _random_field(seed: int) -> Controller:
    """Random Fourier features of the hand's and the object's positions, with unit variance."""
    rng, features, length_scale = random_stream(seed, "field"), 32, 0.1
    frequencies = rng.normal(0, 1 / length_scale, (features, 6))
    phases = rng.uniform(0, 2 * np.pi, features)
    weights = rng.normal(0, np.sqrt(2 / features), (len(ACTION_FIELDS), features))
    positions = np.r_[HAND, OBJECT]
    return lambda observation: weights @ np.cos(frequencies @ observation[positions] + phases)


@dataclass(frozen=True)
class MisledExpert(BehaviorPolicy):
    """The expert, shown a goal and an object that are off by amounts drawn for each episode."""

    noise: float
    goal_error: float = 0.0
    object_error: float = 0.0

    @property
    def description(self) -> str:
        return (
            f"The scripted expert aiming at a wrong layout (goal off by up to {self.goal_error:g} m, "
            f"object by up to {self.object_error:g} m), with noise {self.noise:g}."
        )

    def start(self, task: str, env: Env, seed: int) -> Distribution:
        rng, error = random_stream(seed, "policy"), np.zeros(GOAL.stop)
        error[GOAL][:2] = rng.uniform(-self.goal_error, self.goal_error, 2)
        error[OBJECT][:2] = rng.uniform(-self.object_error, self.object_error, 2)
        return lambda observation: (expert(task)(observation + error), self.noise)


@dataclass(frozen=True)
class StyledExpert(BehaviorPolicy):
    """The expert, with a pace, an arc and a noise drawn for each episode: many ways of doing the task."""

    paces: tuple[float, float] = (0.35, 1.0)
    """Its movements are multiplied by this."""
    arcs: tuple[float, float] = (-0.05, 0.2)
    """How much higher it holds the hand, in metres, while far from the object."""
    noises: tuple[float, float] = (0.05, 0.4)
    description = "The scripted expert, at a pace, a height of approach and a noise that are drawn for each episode."

    def start(self, task: str, env: Env, seed: int) -> Distribution:
        rng = random_stream(seed, "policy")
        pace, arc, noise = (rng.uniform(*limits) for limits in (self.paces, self.arcs, self.noises))

        def act(observation: Floats) -> tuple[Floats, float]:
            shown, apart = observation.copy(), math.dist(observation[HAND][:2], observation[OBJECT][:2])
            shown[HAND][2] -= arc * np.interp(apart, _ARC_FADES, (0, 1))
            return expert(task)(shown) * (pace, pace, pace, 1), noise

        return act


def _scripted(task: str, observation: Floats) -> Floats:
    """Unlike ``expert(task)``, it can be sent to a worker."""
    return expert(task)(observation)


def _still(observation: Floats) -> Floats:
    return np.zeros(len(ACTION_FIELDS))


def mixed_policies(task: str, field_seed: int) -> list[BehaviorPolicy]:
    """Policies of graded quality, from nearly perfect to random."""
    policies: list[BehaviorPolicy] = [
        BiasedExpert("expert-noise-0.1", 0.1),
        MisledExpert("wrong-goal", 0.3, goal_error=0.2),
        BiasedExpert("biased-0.3", 0.3, 0.3, field_seed),
        FixedPolicy("random", _still, 1.0, "Zero-mean noise 1."),
        BiasedExpert("expert-noise-0.3", 0.3),
        MisledExpert("wrong-object", 0.3, goal_error=0.1, object_error=0.03),
        BiasedExpert("biased-0.6", 0.3, 0.6, field_seed + 1),
        BiasedExpert("expert-noise-0.5", 0.5),
    ]
    if other := sibling(task):
        description = "The scripted expert of the same task with or without the wall, with noise 0.3."
        policies.append(FixedPolicy("sibling-expert", functools.partial(_scripted, other), 0.3, description))
    return policies
