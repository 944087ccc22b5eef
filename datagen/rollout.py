"""Running a behaviour policy, and keeping the log-prob of each action."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from data_cards.base.errors import PrefkitError
from data_cards.base.seeding import random_stream
from data_cards.format.records import Episode, Floats
from datagen.policies import BehaviorPolicy
from datagen.simulator import Env, clipped

Draw = tuple[Floats, Floats, Floats]
"""A raw action, and the mean and standard deviation that it was drawn with."""


def sampler(policy: BehaviorPolicy, task: str, seed: int, width: int) -> Callable[[Floats], Draw]:
    act, noise = policy.start(task, random_stream(seed, "policy")), random_stream(seed, "noise")

    def sample(observation: Floats) -> Draw:
        # Rounded to float32 first, so that the stored numbers are the very ones that were used.
        mean, std = (np.full(width, part, dtype=np.float32) for part in act(observation))
        return mean + std * noise.standard_normal(width, dtype=np.float32), mean, std

    return sample


def policy_columns(draws: Sequence[Draw]) -> dict[str, Any]:
    """The columns of an episode that describe its behaviour policy."""
    raw, means, stds = np.array(draws).transpose(1, 0, 2)
    wide = stds.astype(np.float64)
    z = (raw.astype(np.float64) - means) / wide
    log_probs = (-0.5 * z**2 - np.log(wide * math.sqrt(2 * math.pi))).sum(axis=1).astype(np.float32)
    return {"raw_actions": raw, "policy_means": means, "policy_stds": stds, "log_probs": log_probs}


def record_episode(env: Env, task: str, policy: BehaviorPolicy, seed: int, horizon: int) -> Episode:
    """Roll ``policy`` out in any environment, until that ends the episode or for ``horizon`` steps."""
    sample = sampler(policy, task, seed, math.prod(env.action_space.shape or ()))
    observations, draws, rewards, successes = [np.array(env.reset(seed=seed)[0], np.float32)], [], [], []
    for _ in range(horizon):
        draws.append(sample(observations[-1]))
        observation, reward, terminated, truncated, info = env.step(clipped(env, draws[-1][0]))
        if "success" not in info:
            raise PrefkitError(f"The environment of {task} lacks success. Put it in the info of every step.")
        observations.append(np.array(observation, np.float32))  # A copy, since many environments reuse their array.
        rewards.append(float(reward))
        successes.append(bool(info["success"]))
        if terminated or truncated:
            break
    columns = policy_columns(draws)
    return Episode(
        task=task,
        policy=policy.name,
        seed=seed,
        success=any(successes),
        success_step=successes.index(True) if any(successes) else None,
        terminated=bool(terminated),
        observations=np.array(observations),
        actions=clipped(env, columns["raw_actions"]),
        rewards=np.array(rewards, np.float32),
        **columns,
    )
