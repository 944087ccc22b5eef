"""``pref-gen simulate``: a dataset from a user's own simulator, labelled by its returns."""

import os
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np

from annotators.proposing import all_segments, random_queries
from annotators.teachers.exact import EXACT_TEACHERS
from annotators.teachers.labelling import label_queries
from data_cards.base.errors import PrefkitError
from data_cards.base.names import known_tasks
from data_cards.base.plugins import code_digest
from data_cards.base.seeding import derive_seed, random_stream
from data_cards.exchange.storing import numbered_task
from data_cards.format.facts import SimulatorInfo
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.invariants import episode_problems
from data_cards.format.manifest import LabelSetInfo, Manifest, PolicyInfo, TaskInfo
from data_cards.format.records import Episode, Pair
from data_cards.store.reader import Dataset
from data_cards.store.shards import Shard, encode_episodes
from data_cards.store.validation import task_problems
from data_cards.store.writer import DatasetWriter
from datagen.execution.executors import Executor
from datagen.execution.jobs import Job, Pool
from datagen.generate import Recipe, generate, new_manifest
from datagen.policies import BehaviorPolicy, RandomPolicy, UserPolicy, require_code
from datagen.rollout import record_episode
from datagen.settings import RANDOM, SimulateSettings
from datagen.simulator import Simulator
from datagen.simulators import load_simulator

SHARD_EPISODES = 20
_TRIAL_STEPS = 3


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


class _Rollouts(Recipe):
    def __init__(self, settings: SimulateSettings) -> None:
        self.simulator, self._settings = load_simulator(settings.simulator), settings
        self._policy_names = list(dict.fromkeys(settings.policy or [RANDOM]))
        self.plugins = [settings.simulator, *(name for name in self._policy_names if name != RANDOM)]
        self._sizes = {
            "train": (settings.episodes, settings.pairs),
            "validation": (settings.eval_episodes, settings.eval_pairs),
        }

    def manifest(self, pool: Pool) -> Manifest:
        settings, simulator = self._settings, self.simulator
        manifest = new_manifest("simulate", settings, simulator)
        manifest.facts.simulator = SimulatorInfo(name=settings.simulator, title=type(simulator).__name__)
        with _users_code(settings.simulator):
            if not isinstance(offered := simulator.tasks(), Mapping):
                raise PrefkitError(f"The tasks of {settings.simulator} should map each task to its instruction.")
            for task in known_tasks(settings.tasks or offered, offered):
                policies = self._policies(task)
                manifest.tasks[task] = _tried(simulator, task, offered[task], policies)
                manifest.policies |= {policy.name: PolicyInfo(description=policy.description) for policy in policies}
        return manifest

    def shard_jobs(self, writer: DatasetWriter, pool: Pool) -> tuple[Iterator[Job[Shard]], int]:
        manifest, name = writer.manifest, self._settings.simulator

        def jobs() -> Iterator[Job[Shard]]:
            shards: Counter[str] = Counter()
            for task in manifest.tasks:
                work = name, manifest.versions[name], task, self._policies(task), self._settings.seed
                for split, (count, _) in self._sizes.items():
                    for first in range(0, count, SHARD_EPISODES):
                        place = split, shards[split], range(count)[first : first + SHARD_EPISODES]
                        yield Job(f"{split}-{shards[split]:05d}", _simulate_shard, (*work, *place))
                        shards[split] += 1

        return jobs(), len(manifest.tasks) * sum(-(-count // SHARD_EPISODES) for count, _ in self._sizes.values())

    def finish(self, writer: DatasetWriter) -> None:
        info = LabelSetInfo(origin="teacher", annotator="oracle", dense=True)
        places = [(split, task) for split in self._sizes for task in writer.manifest.tasks]
        writer.add_labels(DEFAULT_LABELS, info, ((s, self._labelled(writer.dataset, s, task)) for s, task in places))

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

    def _labelled(self, dataset: Dataset, split: str, task: str) -> list[Pair]:
        length, seed = self._settings.segment_length, self._settings.seed
        episodes = dataset.episodes(split, tasks=[task], arrays=["rewards"])
        if not (segments := all_segments(episodes, dataset.manifest.tasks[task], length, max(length // 2, 1))):
            longest = max(map(len, episodes))
            raise PrefkitError(f"No {split} episode of {task} has more than {longest} steps. Lower --segment-length.")
        queries = random_queries(segments, self._sizes[split][1], random_stream(seed, split, task, "pairs"))
        return label_queries(queries, EXACT_TEACHERS["oracle"], annotator="oracle", seed=seed)


@contextmanager
def _users_code(name: str) -> Iterator[None]:
    try:
        yield
    except PrefkitError:
        raise
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        raise PrefkitError(
            f"The simulator {name} failed at {last.filename}, line {last.lineno}: {type(error).__name__}: {error}"
        ) from error


def _tried(simulator: Simulator, task: str, given: str | TaskInfo, policies: Sequence[BehaviorPolicy]) -> TaskInfo:
    """The task's entry in the manifest, once each policy has taken a few steps in it, twice over."""
    for policy in policies:
        first, again = (record_episode(simulator.env(task), task, policy, 0, _TRIAL_STEPS) for _ in range(2))
        problems = list(episode_problems(first))
        if not problems:
            info = numbered_task(given, first) if isinstance(given, str) else given
            problems = list(task_problems(first, info))
        if not (problems or np.allclose(first.observations[0], again.observations[0], rtol=1e-3, atol=1e-4)):
            problems = ["its start does not follow from reset(seed=...), so it could not be made or drawn again"]
        if problems:
            raise PrefkitError(f"An episode of {task} in {type(simulator).__name__} is unsound: {problems[0]}.")
    return info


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
    for turn, policy in ((number // len(policies), policies[number % len(policies)]) for number in numbers):
        start = derive_seed(seed, split, task, policy.name, turn)
        with _users_code(name):
            episodes.append(record_episode(simulator.env(task), task, policy, start, simulator.horizon))
    simulator.close()
    return Shard([encode_episodes(split, index, episodes)])
