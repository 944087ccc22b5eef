"""Meta-World's own columns of an episode: reward terms, joint positions, and values.

A state's value V is measured by handing the simulator to the scripted expert. A script can jam where a person would
back off and start again: beside a door's handle, or on top of a puck. Its failure is then no measure of the state, and
the segment that led there would take the blame. So a rollout that fails is tried again after opening the gripper and
lifting the hand. Each try is a return that can be had, and the best one counts.
"""

from collections import deque
from collections.abc import Collection
from typing import Any

import mujoco
import numpy as np

from data_cards.base.errors import PrefkitError
from data_cards.base.seeds import random_stream
from data_cards.format.records import SECOND_VALUES, VALUE_HORIZON, Episode, Floats
from datagen.metaworld.behavior import expert
from datagen.metaworld.env import MetaWorldEnv, Snapshot
from datagen.metaworld.reward_terms import reward_terms
from datagen.metaworld.tasks import MAX_REWARD, OBJECT, VALUE_DISCOUNT
from datagen.policies import Controller
from datagen.rollout import Recorder, Step


class MetaWorldRecorder(Recorder):
    """Values are measured at every ``value_spacing``-th step, and ``twice`` adds a second estimate of each."""

    env: MetaWorldEnv

    def __init__(
        self, env: MetaWorldEnv, seed: int, value_spacing: int | None = None, retries: int = 0, *, twice: bool = False
    ) -> None:
        super().__init__(env, env.task, seed)
        self._attributes, self._spacing, self._retries, self._twice = self.info, value_spacing, retries, twice
        self._terms: list[tuple[float, ...]] = []
        self._sim_states = [env.sim.data.qpos.copy()]
        self._snapshots = {0: env.snapshot()} if value_spacing else {}

    def _advance(self, action: Floats) -> Step:
        env = self.env
        observation, reward, info = env.advance(action)
        self._terms.append(reward_terms(env.task, env.sim, observation, reward, info))
        self._sim_states.append(env.sim.data.qpos.copy())
        if self._spacing and len(self._terms) % self._spacing == 0:
            self._snapshots[len(self._terms)] = env.snapshot()
        return observation, reward, False, len(self._terms) >= env.horizon, info

    def _columns(self) -> dict[str, Any]:
        columns = super()._columns() | {
            "reward_terms": np.array(self._terms, np.float32),
            "sim_states": np.array(self._sim_states, np.float32),
            "attributes": self._attributes,
        }
        if self._snapshots:
            columns["value_steps"] = np.array(list(self._snapshots), np.int32)
            columns["values"] = np.array(self._values(expert(self.task)), np.float32)
            if self._twice:
                self._attributes[SECOND_VALUES] = self._values(jittered(expert(self.task), self.seed))
        return columns

    def _values(self, act: Controller) -> list[float]:
        solved = len(self.actions) if self.success_step is None else self.success_step
        return [
            SOLVED_VALUE if t > solved else expert_value(self.env, snapshot, self.observations[t], act, self._retries)
            for t, snapshot in self._snapshots.items()
        ]


SOLVED_VALUE = MAX_REWARD / (1 - VALUE_DISCOUNT)
RETRY_LIFTS = (25, 45)
"""For how many steps the hand is lifted before each further try."""
JITTER = 0.05
"""The standard deviation of the noise on the expert's actions in a second estimate."""
_LIFT = np.array([0.0, 0.0, 1.0, -1.0])
_JAM_STEPS = 50
_JAM_METRES = 0.01


def expert_value(
    env: MetaWorldEnv, snapshot: Snapshot, observation: Floats, act: Controller, retries: int = 0
) -> float:
    """The discounted return of ``act`` from a state. Success is absorbing; otherwise the last reward continues."""
    returns = []
    for lift in (0, *RETRY_LIFTS[:retries]):
        env.restore(snapshot)
        value, solved = _roll_out(env, observation, act, lift, until_jammed=retries > 0)
        returns.append(value)
        if solved:
            break
    return max(returns)


def jittered(act: Controller, seed: int) -> Controller:
    """An expert of the same skill whose luck is its own, for a second estimate."""
    rng = random_stream(seed, "second estimate")
    return lambda observation: act(observation) + rng.normal(0, JITTER, len(_LIFT))


def _roll_out(
    env: MetaWorldEnv, observation: Floats, act: Controller, lift: int, *, until_jammed: bool
) -> tuple[float, bool]:
    value = reward = 0.0
    recent: deque[Floats] = deque(maxlen=_JAM_STEPS)
    for t in range(VALUE_HORIZON):
        observation, reward, info = env.advance(_LIFT if t < lift else act(observation))
        if info["success"]:
            return value + VALUE_DISCOUNT**t * SOLVED_VALUE, True
        value += VALUE_DISCOUNT**t * reward
        recent.append(observation[: OBJECT.stop])
        if until_jammed and t >= lift + _JAM_STEPS and t % 10 == 0 and np.ptp(recent, axis=0).max() < _JAM_METRES:
            break
    return value + VALUE_DISCOUNT ** (t + 1) * reward / (1 - VALUE_DISCOUNT), False


def replayed_values(env: MetaWorldEnv, episode: Episode, steps: Collection[int]) -> dict[int, float]:
    """V at each of ``steps``, as the generator would have measured it."""
    solved = len(episode) if episode.success_step is None else episode.success_step
    values = dict.fromkeys(steps, SOLVED_VALUE)
    for step, (snapshot, observation) in _states(env, episode, {t for t in steps if t <= solved}).items():
        env.np_random = random_stream(0, episode.episode_id, step)  # A disturbance is the same whatever else is asked.
        values[step] = expert_value(env, snapshot, observation, expert(env.task), len(RETRY_LIFTS))
    return values


def _states(env: MetaWorldEnv, episode: Episode, steps: set[int]) -> dict[int, tuple[Snapshot, Floats]]:
    """Velocities are not stored, so the actions are played again.

    Another processor may round differently, and contacts magnify that. So the replay is held to the stored positions.
    """
    observation, _ = env.reset(seed=episode.seed)
    if episode.sim_states is None or not np.allclose(observation, episode.observations[0], atol=1e-4):
        raise PrefkitError(
            f"Episode {episode.episode_id} does not start where its seed puts {env.task} today, or has no sim_states, "
            "so its values cannot be measured. Generate the dataset again, in another --out."
        )
    model, data, states = env.sim.model, env.sim.data, {}
    for step in range(max(steps, default=-1) + 1):
        if not np.array_equal(data.qpos.astype(np.float32), episode.sim_states[step]):
            data.qpos[:], observation = episode.sim_states[step], episode.observations[step].astype(float)
            mujoco.mj_forward(model, data)
        if step in steps:
            states[step] = env.snapshot(), observation
        if step < len(episode):
            observation = env.step(episode.actions[step])[0]
    return states
