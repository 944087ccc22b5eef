"""Meta-World's own columns of an episode: reward terms, joint positions and the expert's values."""

from typing import Any

import numpy as np

from data_cards.format.records import SECOND_VALUES, Floats
from datagen.metaworld.behavior import expert
from datagen.metaworld.env import MetaWorldEnv
from datagen.metaworld.reward_terms import reward_terms
from datagen.metaworld.values import SOLVED_VALUE, expert_value, jittered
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
