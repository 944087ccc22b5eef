"""Behaviour policies that were learned and stopped early, as in the CPL and PPL papers: checkpoints of SAC."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium
import numpy as np

from data_cards.format.records import Floats
from datagen.metaworld.calibration import Goal
from datagen.metaworld.env import MetaWorldEnv, shared_env
from datagen.metaworld.tasks import MAX_REWARD
from datagen.policies import Gaussian

MOST_STEPS = 200_000
ROUND_STEPS = 500
"""Environment steps between two checkpoints."""
_RANDOM_STEPS = 3000
_UPDATES_PER_STEP = 0.25
_SCALE = 0.1
"""Metres. SAC sees an observation's difference from a first one, in this unit."""

Layer = tuple[list[list[float]], list[float]]
"""A weight matrix and its bias, as JSON holds them."""


@dataclass(frozen=True)
class SACCheckpoint:
    """SAC's deterministic action plus noise. It runs without torch."""

    name: str
    noise: float
    steps: int = 0
    origin: list[float] = field(default_factory=list, repr=False)
    layers: list[Layer] = field(default_factory=list, repr=False)

    @property
    def description(self) -> str:
        return f"SAC's deterministic action after {self.steps:,} steps on the task's reward, with noise {self.noise:g}."

    def start(self, task: str, rng: np.random.Generator) -> Gaussian:
        origin, layers = np.array(self.origin), [(np.array(weight), np.array(bias)) for weight, bias in self.layers]

        def act(observation: Floats) -> tuple[Floats, float]:
            features = (observation - origin) / _SCALE
            for weight, bias in layers[:-1]:
                features = np.maximum(weight @ features + bias, 0)
            return np.tanh(layers[-1][0] @ features + layers[-1][1]), self.noise

        return act


def sac_checkpoints(
    task: str, disturbance: float, goals: Sequence[Goal], length: int, seed: int
) -> list[tuple[SACCheckpoint, float]]:
    """For each goal, the checkpoint of one SAC run whose success came nearest to it, and that success."""
    env = shared_env(task, disturbance)
    best: dict[Goal, tuple[SACCheckpoint, float]] = {}
    for learned in _training(MetaWorldEnv(task, horizon=length, disturbance=disturbance), seed):
        rates = []
        for goal in goals:
            if goal in best and goal.is_met(best[goal][1]):
                continue
            policy = replace(learned, name=goal.name, noise=goal.noise)
            rates.append(rate := goal.measure(env, policy, length))
            if goal not in best or abs(rate - goal.success) < abs(best[goal][1] - goal.success):
                best[goal] = policy, rate
        if all(goal.is_met(best[goal][1]) for goal in goals) or min(rates) == 1:
            break
    return [best[goal] for goal in goals]


def _training(env: MetaWorldEnv, seed: int) -> Iterator[SACCheckpoint]:
    origin = env.reset(seed=seed)[0]
    sac = new_sac(env, origin, seed)
    sac.learn(_RANDOM_STEPS)
    while sac.num_timesteps < MOST_STEPS:
        sac.learn(ROUND_STEPS, reset_num_timesteps=False)
        sac.train(round(_UPDATES_PER_STEP * ROUND_STEPS), sac.batch_size)
        yield checkpoint_of(sac, origin)


def new_sac(env: MetaWorldEnv, origin: Floats, seed: int) -> Any:
    from stable_baselines3 import SAC  # It loads torch, which no other behaviour policy needs.

    seen = gymnasium.wrappers.TransformObservation(env, lambda o: (o - origin) / _SCALE, env.observation_space)
    return SAC(
        "MlpPolicy",
        gymnasium.wrappers.TransformReward(seen, lambda reward: float(reward) / MAX_REWARD),
        learning_rate=1e-3,
        buffer_size=MOST_STEPS + ROUND_STEPS,
        learning_starts=_RANDOM_STEPS,
        gradient_steps=0,
        tau=0.01,
        ent_coef="auto_0.1",
        policy_kwargs={"net_arch": [128, 128], "optimizer_kwargs": {"fused": True}},
        seed=seed % 2**32,
        device="cpu",
    )


def checkpoint_of(sac: Any, origin: Floats) -> SACCheckpoint:
    layers = [(layer.weight.tolist(), layer.bias.tolist()) for layer in (*sac.actor.latent_pi[::2], sac.actor.mu)]
    return SACCheckpoint("", 0.0, sac.num_timesteps, origin.tolist(), layers)
