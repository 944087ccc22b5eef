"""Running policies in the simulator."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from data_cards.format.records import SECOND_VALUES, Episode, Floats
from datagen.metaworld.behavior import expert
from datagen.metaworld.env import MetaWorldEnv
from datagen.metaworld.reward_terms import TERM_NAMES, reward_terms, stages
from datagen.metaworld.tasks import ACTION_FIELDS, HORIZON
from datagen.metaworld.values import SOLVED_VALUE, expert_value, jittered
from datagen.policies import BehaviorPolicy
from datagen.rollout import policy_columns, sampler
from datagen.simulator import Controller


class Recorder:
    """Resets ``env``, and keeps all that happens in it. Values are measured at every ``value_spacing``-th step."""

    def __init__(self, env: MetaWorldEnv, seed: int, value_spacing: int | None) -> None:
        self._env, self._seed, self._spacing = env, seed, value_spacing
        first, self._layout = env.reset(seed=seed)
        self.observations = [first]
        self._actions: list[Floats] = []
        self._rewards: list[float] = []
        self._terms: list[tuple[float, ...]] = []
        self._sim_states = [env.sim.data.qpos.copy()]
        self._success_step: int | None = None
        self._snapshots = {0: env.snapshot()} if value_spacing else {}

    def step(self, action: Floats) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        env = self._env
        observation, reward, info = env.advance(action)
        if info["success"] and self._success_step is None:
            self._success_step = len(self._actions)
        self.observations.append(observation)
        self._actions.append(action)
        self._rewards.append(reward)
        self._sim_states.append(env.sim.data.qpos.copy())
        if env.task in TERM_NAMES:
            self._terms.append(reward_terms(env.task, env.sim, observation, info))
        else:
            self._terms.append(stages(env.task, env.sim, observation, reward, info))
        if self._spacing and len(self._actions) % self._spacing == 0:
            self._snapshots[len(self._actions)] = env.snapshot()
        return observation, reward, False, len(self._actions) >= env.horizon, info

    def finish(self, policy: str, retries: int = 0, *, twice: bool = False) -> Episode:
        """The episode. Measuring its values moves the simulator, so it can take no further step."""
        env = self._env
        values = self._values(expert(env.task), retries)
        second = {SECOND_VALUES: self._values(jittered(expert(env.task), self._seed), retries)} if twice else {}
        return Episode(
            task=env.task,
            policy=policy,
            seed=self._seed,
            success=self._success_step is not None,
            success_step=self._success_step,
            terminated=False,
            observations=np.array(self.observations, dtype=np.float32),
            actions=np.array(self._actions, dtype=np.float32).clip(-1, 1),
            rewards=np.array(self._rewards, dtype=np.float32),
            reward_terms=np.array(self._terms, dtype=np.float32),
            value_steps=np.array(list(self._snapshots), dtype=np.int32) if values else None,
            values=np.array(values, dtype=np.float32) if values else None,
            sim_states=np.array(self._sim_states, dtype=np.float32),
            attributes=self._layout | second,
        )

    def _values(self, act: Controller, retries: int) -> list[float]:
        solved = math.inf if self._success_step is None else self._success_step
        return [
            SOLVED_VALUE if t > solved else expert_value(self._env, snapshot, self.observations[t], act, retries)
            for t, snapshot in self._snapshots.items()
        ]


def record_episode(
    env: MetaWorldEnv,
    policy: BehaviorPolicy,
    seed: int,
    length: int,
    value_spacing: int | None = None,
    retries: int = 0,
    *,
    twice: bool = False,
) -> Episode:
    """Roll ``policy`` out for ``length`` steps, keeping the log-prob of each. ``twice`` adds second values."""
    recorder, sample = Recorder(env, seed, value_spacing), sampler(policy, env.task, seed, len(ACTION_FIELDS))
    draws = []
    for _ in range(length):
        draws.append(sample(recorder.observations[-1]))
        recorder.step(draws[-1][0])
    return replace(recorder.finish(policy.name, retries, twice=twice), **policy_columns(draws))


def succeeds(env: MetaWorldEnv, policy: BehaviorPolicy, seed: int, length: int) -> bool:
    """Whether the episode that :func:`record_episode` would store is a success, without running past it."""
    sample = sampler(policy, env.task, seed, len(ACTION_FIELDS))
    return controller_succeeds(env, lambda observation: sample(observation)[0], seed, length)


def controller_succeeds(env: MetaWorldEnv, act: Controller, seed: int, length: int = HORIZON) -> bool:
    """Whether ``act`` succeeds at any of ``length`` steps."""
    observation, _ = env.reset(seed=seed)
    for _ in range(length):
        observation, _, info = env.advance(act(observation))
        if info["success"]:
            return True
    return False


def record_controller(env: MetaWorldEnv, act: Controller, seed: int) -> Episode:
    """The episode that :func:`controller_succeeds` judges, up to its first success."""
    recorder = Recorder(env, seed, None)
    for _ in range(HORIZON):
        if recorder.step(act(recorder.observations[-1]))[4]["success"]:
            break
    return recorder.finish("learned")
