"""Running policies in the simulator."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from data_cards.records import Episode, Floats
from data_cards.seeding import random_stream
from datagen.metaworld.behavior import BehaviorPolicy, Controller, expert
from datagen.metaworld.env import MetaWorldEnv, Snapshot
from datagen.metaworld.reward_terms import TERM_NAMES, reward_terms
from datagen.metaworld.tasks import ACTION_FIELDS, MAX_REWARD, VALUE_DISCOUNT

VALUE_HORIZON = 200
"""The steps that the expert is given to succeed from a restored state."""
_SOLVED_VALUE = MAX_REWARD / (1 - VALUE_DISCOUNT)


@dataclass(frozen=True, slots=True)
class _Step:
    mean: Floats
    std: Floats
    raw_action: Floats
    observation: Floats
    """After the step."""
    reward: float
    info: dict[str, Any]


def _steps(env: MetaWorldEnv, policy: BehaviorPolicy, seed: int, observation: Floats, count: int) -> Iterator[_Step]:
    act = policy.start(env.task, random_stream(seed, "policy"))
    for noise in random_stream(seed, "noise").standard_normal((count, len(ACTION_FIELDS)), dtype=np.float32):
        # Rounded to float32 first, so that the stored numbers are the very ones that were used.
        mean, std = (np.full(noise.shape, part, dtype=np.float32) for part in act(observation))
        raw_action = mean + std * noise
        observation, reward, _, _, info = env.step(raw_action)
        yield _Step(mean, std, raw_action, observation, reward, info)


def succeeds(env: MetaWorldEnv, policy: BehaviorPolicy, seed: int, length: int) -> bool:
    """Whether the episode that :func:`record_episode` would store is a success, without running past it."""
    observation, _ = env.reset(seed=seed)
    return any(step.info["success"] for step in _steps(env, policy, seed, observation, length))


def controller_succeeds(env: MetaWorldEnv, act: Controller, seed: int) -> bool:
    """Whether ``act``, without noise, succeeds at any step within the environment's horizon."""
    observation, _ = env.reset(seed=seed)
    for _ in range(env.horizon):
        observation, _, _, _, info = env.step(act(observation))
        if info["success"]:
            return True
    return False


def record_episode(
    env: MetaWorldEnv, policy: BehaviorPolicy, seed: int, length: int, value_spacing: int | None = None
) -> Episode:
    """Roll ``policy`` out for ``length`` steps, measuring the expert's value at every ``value_spacing``-th."""
    first, layout = env.reset(seed=seed)
    measured = range(0, length + 1, value_spacing) if value_spacing else range(0)
    steps, terms, sim_states, snapshots = [], [], [env.sim.data.qpos.copy()], {0: env.snapshot()}
    for step in _steps(env, policy, seed, first, length):
        steps.append(step)
        sim_states.append(env.sim.data.qpos.copy())
        if env.task in TERM_NAMES:
            terms.append(reward_terms(env.task, env.sim, step.observation, step.info))
        if len(steps) in measured:
            snapshots[len(steps)] = env.snapshot()
    observations = np.array([first, *(step.observation for step in steps)])
    success_step = next((t for t, step in enumerate(steps) if step.info["success"]), None)
    solved = length + 1 if success_step is None else success_step + 1
    values = [
        _SOLVED_VALUE if t >= solved else expert_value(env, snapshots[t], observations[t], expert(env.task))
        for t in measured
    ]
    raw_actions = np.array([step.raw_action for step in steps])
    means, stds = np.array([step.mean for step in steps]), np.array([step.std for step in steps])
    return Episode(
        task=env.task,
        policy=policy.name,
        seed=seed,
        success=success_step is not None,
        success_step=success_step,
        terminated=False,
        observations=observations.astype(np.float32),
        actions=raw_actions.clip(-1, 1),
        rewards=np.array([step.reward for step in steps], dtype=np.float32),
        reward_terms=np.array(terms, dtype=np.float32) if terms else None,
        raw_actions=raw_actions,
        policy_means=means,
        policy_stds=stds,
        log_probs=_log_density(raw_actions, means, stds).astype(np.float32),
        value_steps=np.array(measured, dtype=np.int32) if values else None,
        values=np.array(values, dtype=np.float32) if values else None,
        sim_states=np.array(sim_states, dtype=np.float32),
        attributes=layout,
    )


def expert_value(env: MetaWorldEnv, snapshot: Snapshot, observation: Floats, act: Controller) -> float:
    """The discounted return of ``act`` from a state. Success is absorbing; otherwise the last reward continues."""
    env.restore(snapshot)
    value = reward = 0.0
    for t in range(VALUE_HORIZON):
        observation, reward, _, _, info = env.step(act(observation))
        if info["success"]:
            return value + VALUE_DISCOUNT**t * _SOLVED_VALUE
        value += VALUE_DISCOUNT**t * reward
    return value + VALUE_DISCOUNT**VALUE_HORIZON * reward / (1 - VALUE_DISCOUNT)


def _log_density(samples: Floats, means: Floats, stds: Floats) -> Floats:
    wide = stds.astype(np.float64)
    z = (samples.astype(np.float64) - means) / wide
    return (-0.5 * z**2 - np.log(wide * math.sqrt(2 * math.pi))).sum(axis=1)
