"""Episodes and labels made round by round for a learner, and kept as an ordinary dataset."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from annotators.pairs import all_segments, neighbour_queries, random_queries
from annotators.teachers.simulated import EXACT_TEACHERS
from annotators.teachers.teacher import label_queries
from data_cards.base.errors import PrefkitError
from data_cards.base.seeds import derive_seed, random_stream
from data_cards.base.settings import known_tasks
from data_cards.card.dataset import create_dataset
from data_cards.format import schema
from data_cards.format.facts import GeneratorInfo
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.manifest import LabelSetInfo, Manifest, PolicyInfo, TaskInfo, package_versions
from data_cards.format.records import Episode, Floats, Pair
from data_cards.store.shards import Shard, encode_episodes
from data_cards.store.writer import DatasetWriter
from datagen.metaworld.env import MetaWorldEnv, shared_env
from datagen.metaworld.generate import LOSER_WEIGHTS, fix_versions
from datagen.metaworld.rollout import MetaWorldRecorder
from datagen.metaworld.simulator import MetaWorld, task_info
from datagen.metaworld.tasks import HAND, INSTRUCTIONS, OBJECT
from datagen.policies import Controller, FixedPolicy
from datagen.workers import Job, Pool

SIMULATOR = "metaworld"


def one_task(names: Sequence[str] | None) -> str:
    if names is None or len(names) != 1:
        raise PrefkitError("Online learning takes one Meta-World task. Name it, as in --tasks drawer-open.")
    return known_tasks(names, INSTRUCTIONS)[0]


@dataclass(frozen=True)
class OnlineTask:
    """One task, and the teacher that is asked about it."""

    task: str
    teacher: str
    segment_length: int
    episode_length: int
    seed: int

    @property
    def info(self) -> TaskInfo:
        return task_info(self.task)

    @property
    def value_spacing(self) -> int | None:
        return None if self.teacher == "oracle" else self.segment_length

    def ask(self, episodes: Sequence[Episode], count: int, number: int, alike: bool) -> list[Pair]:
        """The teacher's answers to ``count`` queries about round ``number``: random, or of segments ``alike``."""
        segments = all_segments(episodes, self.info, self.segment_length, self.segment_length)
        if alike:
            queries = neighbour_queries(segments, count, np.r_[HAND, OBJECT].tolist())
        else:
            queries = random_queries(segments, count, random_stream(self.seed, "queries", number))
        return label_queries(queries, EXACT_TEACHERS[self.teacher], annotator=self.teacher, seed=self.seed)


@dataclass
class OnlineDataset:
    """The dataset that an online run gathers, a shard for each round."""

    online_task: OnlineTask
    writer: DatasetWriter
    pool: Pool

    def roll_out(self, number: int, act: Controller, noise: float, episodes: int) -> list[Episode]:
        """The episodes of round ``number``, which is rolled out unless an earlier attempt did that."""
        policy = FixedPolicy(f"round-{number:03d}", act, noise, "The learner as it stood in that round.")
        if not (self.writer.complete or self.writer.reuse_shard(policy.name)):
            seeds = [derive_seed(self.online_task.seed, "online", number, index) for index in range(episodes)]
            made = self.pool.map([Job(policy.name, _record, (self.online_task, policy, seed)) for seed in seeds])
            self.writer.add_shard(policy.name, Shard([encode_episodes("train", number, made)]))
        dataset = self.writer.dataset
        dataset.manifest.policies[policy.name] = PolicyInfo(description=policy.description, settings={"noise": noise})
        return schema.table_to_episodes(dataset.read_table(dataset.manifest.shards("episodes")[number]))

    def commit(self, pairs: list[Pair]) -> None:
        if self.writer.complete:
            return
        info = LabelSetInfo(origin="teacher", annotator=self.online_task.teacher)
        self.writer.add_labels(DEFAULT_LABELS, info, [("train", pairs)])
        self.writer.commit()


@contextmanager
def open_online_dataset(folder: Path, online_task: OnlineTask, command: str, pool: Pool) -> Iterator[OnlineDataset]:
    generator = GeneratorInfo(name=SIMULATOR, command=command, settings={"online": True, **vars(online_task)})
    manifest = Manifest(generator=generator, versions=package_versions(["numpy", "metaworld", "mujoco", "torch"]))
    manifest.tasks[online_task.task] = task_info(online_task.task)
    manifest.versions |= fix_versions([online_task.task])
    manifest.facts = MetaWorld().facts()
    manifest.facts.suggested["lambda_loser"] = LOSER_WEIGHTS["biased"]
    with create_dataset(folder, manifest) as writer:
        yield OnlineDataset(online_task, writer, pool)


def _record(online_task: OnlineTask, policy: FixedPolicy, seed: int) -> Episode:
    recorder = MetaWorldRecorder(shared_env(online_task.task), seed, online_task.value_spacing)
    return recorder.record(policy, online_task.episode_length)


class RecordedEnv(gymnasium.Wrapper[Floats, Floats, Floats, Floats]):
    """For a learner that steps the environment itself. Each finished episode is added to ``episodes``."""

    def __init__(self, online_task: OnlineTask) -> None:
        self._simulator = MetaWorldEnv(online_task.task, horizon=online_task.episode_length)
        super().__init__(self._simulator)
        self._online_task, self._resets = online_task, 0
        self.episodes: list[Episode] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Floats, dict[str, Any]]:
        self._resets += 1
        seed = derive_seed(self._online_task.seed, "online", self._resets)
        self._recorder = MetaWorldRecorder(self._simulator, seed, self._online_task.value_spacing)
        return self._recorder.observations[0], {}

    def step(self, action: Floats) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        result = self._recorder.step(action)
        if result[3]:
            self.episodes.append(self._recorder.episode("learner"))
        return result
