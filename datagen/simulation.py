"""``pref-gen simulate``: a dataset from a user's own simulator, labelled by its returns."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from annotators.pairs import all_segments, possible_pairs, random_queries
from annotators.segments import Segments
from data_cards.base.errors import PrefkitError
from data_cards.base.plugins import code_digest
from data_cards.base.settings import known_tasks
from data_cards.format.facts import SimulatorInfo
from data_cards.format.manifest import Manifest, PolicyInfo, TaskInfo, numbered_task
from data_cards.format.records import Episode
from data_cards.store.reader import Dataset
from data_cards.store.shards import Shard, encode_episodes
from datagen.cluster import Executor
from datagen.generate import generate, new_manifest
from datagen.policies import BehaviorPolicy, RandomPolicy, UserPolicy, require_code
from datagen.rollout import record_episode
from datagen.settings import RANDOM, SimulateSettings
from datagen.simulator import Simulator
from datagen.simulators import load_simulator
from datagen.turns import TRIAL_STEPS, ByReturn, require_sound, turns, users_code
from datagen.workers import Pool


def simulate(
    settings: SimulateSettings,
    out: str | os.PathLike[str] = "data/simulated",
    *,
    workers: int | None = None,
    overwrite: bool = False,
    executor: Executor = "local",
    address: str | None = None,
) -> Dataset:
    """Generate a dataset from your own simulator in ``out``, or finish the one that an interrupted call began."""
    return generate(_Rollouts(settings), out, workers=workers, overwrite=overwrite, executor=executor, address=address)


class _Rollouts(ByReturn):
    def __init__(self, settings: SimulateSettings) -> None:
        super().__init__(settings)
        self.simulator, self._settings = load_simulator(settings.simulator), settings
        self._policy_names = list(dict.fromkeys(settings.policy or [RANDOM]))
        self.plugins = [settings.simulator, *(name for name in self._policy_names if name != RANDOM)]

    def manifest(self, pool: Pool) -> Manifest:
        settings, simulator = self._settings, self.simulator
        manifest = new_manifest("simulate", settings, simulator)
        manifest.facts.simulator = SimulatorInfo(name=settings.simulator, title=type(simulator).__name__)
        with users_code(settings.simulator):
            if not isinstance(offered := simulator.tasks(), Mapping):
                raise PrefkitError(f"The tasks of {settings.simulator} should map each task to its instruction.")
            for task in known_tasks(settings.tasks or offered, offered):
                policies = self._policies(task)
                manifest.tasks[task] = _tried(simulator, task, offered[task], policies)
                manifest.policies |= {policy.name: PolicyInfo(description=policy.description) for policy in policies}
        return manifest

    def shard_work(self, manifest: Manifest, task: str) -> tuple[Callable[..., Shard], tuple[Any, ...]]:
        name = self._settings.simulator
        return _simulate_shard, (name, manifest.versions[name], task, self._policies(task), self._settings.seed)

    def queries(self, episodes: list[Episode], info: TaskInfo, count: int, rng: np.random.Generator) -> list[Segments]:
        length = self._settings.segment_length
        segments = all_segments(episodes, info, length, max(length // 2, 1))
        return random_queries(segments, min(count, possible_pairs(segments)), rng)

    def _policies(self, task: str) -> list[BehaviorPolicy]:
        space: Any = self.simulator.env(task).action_space
        if not (isinstance(space, gymnasium.spaces.Box) and len(space.shape) == 1):
            raise PrefkitError(f"The action space of {task} should be a flat Box, not {space}.")
        return [
            RandomPolicy.within(name, space.low, space.high)
            if name == RANDOM
            else UserPolicy(name, len(space.low), code_digest(name))
            for name in self._policy_names
        ]


def _tried(simulator: Simulator, task: str, given: str | TaskInfo, policies: Sequence[BehaviorPolicy]) -> TaskInfo:
    """The task's entry in the manifest, once each policy has taken a few steps in it, twice over."""
    for policy in policies:
        tries = [record_episode(simulator.env(task), task, policy, 0, TRIAL_STEPS) for _ in range(2)]
        require_sound(tries, None if isinstance(given, str) else given, type(simulator).__name__)
    return numbered_task(given, tries[0]) if isinstance(given, str) else given


def _simulate_shard(
    name: str,
    digest: str,
    task: str,
    policies: Sequence[BehaviorPolicy],
    seed: int,
    split: str,
    index: int,
    numbers: range,
) -> Shard:
    require_code(name, digest)
    simulator = load_simulator(name)  # A new one, so that no state survives from another shard.
    episodes: list[Episode] = []
    for policy, start in turns(policies, numbers, seed, split, task):
        with users_code(name):
            episodes.append(record_episode(simulator.env(task), task, policy, start, simulator.horizon))
    simulator.close()
    return Shard([encode_episodes(split, index, episodes)])
