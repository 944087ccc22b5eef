"""Episodes and labels made round by round for a learner, and kept as an ordinary dataset."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from annotators.labelling import label_queries
from annotators.pairing import all_segments, neighbour_queries, random_queries
from annotators.teachers import EXACT_TEACHERS
from data_cards import schema
from data_cards.manifest import GeneratorInfo, LabelSetInfo, Manifest, PolicyInfo, package_versions
from data_cards.names import DEFAULT_LABELS
from data_cards.records import Episode, Floats, Pair
from data_cards.seeding import derive_seed, random_stream
from data_cards.shards import Shard, encode_episodes
from data_cards.writer import DatasetWriter, create_dataset
from datagen.jobs import Job, Pool
from datagen.metaworld.behavior import Controller, Gaussian
from datagen.metaworld.env import MetaWorldEnv, shared_env
from datagen.metaworld.generate import task_info
from datagen.metaworld.rollout import Recorder, record_episode
from datagen.metaworld.staleness import code_versions, refuse_stale
from datagen.metaworld.tasks import HAND, OBJECT


@dataclass(frozen=True)
class Classroom:
    """One task, and the teacher that is asked about it."""

    task: str
    teacher: str
    segment_length: int
    episode_length: int
    seed: int

    @property
    def value_spacing(self) -> int | None:
        return None if self.teacher == "oracle" else self.segment_length

    def ask(self, episodes: Sequence[Episode], count: int, number: int, *, alike: bool = False) -> list[Pair]:
        """The teacher's answers to ``count`` queries about round ``number``: random, or of segments ``alike``."""
        segments = all_segments(episodes, task_info(self.task), self.segment_length, self.segment_length)
        if alike:
            queries = neighbour_queries(segments, count, np.r_[HAND, OBJECT].tolist())
        else:
            queries = random_queries(segments, count, random_stream(self.seed, "queries", number))
        return label_queries(queries, EXACT_TEACHERS[self.teacher], annotator=self.teacher, seed=self.seed)


@dataclass(frozen=True)
class _Learner:
    name: str
    act: Controller
    noise: float
    description: str = "The learner as it stood in that round."

    def start(self, task: str, rng: np.random.Generator) -> Gaussian:
        return lambda observation: (self.act(observation), self.noise)


@dataclass
class Logbook:
    """The dataset that an online run gathers, a shard for each round."""

    classroom: Classroom
    writer: DatasetWriter
    pool: Pool
    pairs: list[Pair] = field(default_factory=list)

    def gather(
        self, number: int, act: Controller, noise: float, episodes: int, queries: int
    ) -> tuple[list[Episode], list[Pair]]:
        """The episodes and answers of round ``number``, which is rolled out unless an earlier attempt did that."""
        policy = _Learner(f"round-{number:03d}", act, noise)
        if not (self.writer.complete or self.writer.reuse_shard(policy.name)):
            seeds = [derive_seed(self.classroom.seed, "online", number, index) for index in range(episodes)]
            made = self.pool.map([Job(policy.name, _record, (self.classroom, policy, seed)) for seed in seeds])
            self.writer.add_shard(policy.name, Shard([encode_episodes("train", number, made)]))
        dataset = self.writer.dataset
        stored = schema.table_to_episodes(dataset.read_table(dataset.manifest.shards("episodes")[number]))
        dataset.manifest.policies[policy.name] = PolicyInfo(description=policy.description, settings={"noise": noise})
        answers = self.classroom.ask(stored, queries, number, alike=True)
        self.pairs += answers
        return stored, answers

    def commit(self) -> None:
        if self.writer.complete:
            return
        info = LabelSetInfo(origin="teacher", annotator=self.classroom.teacher)
        self.writer.add_labels(DEFAULT_LABELS, info, [("train", self.pairs)])
        self.writer.commit()


@contextmanager
def open_logbook(folder: Path, classroom: Classroom, command: str, pool: Pool) -> Iterator[Logbook]:
    generator = GeneratorInfo(name="metaworld", command=command, settings={"online": True, **vars(classroom)})
    manifest = Manifest(generator=generator, versions=package_versions(["numpy", "metaworld", "mujoco", "torch"]))
    manifest.tasks[classroom.task] = task_info(classroom.task)
    manifest.versions |= code_versions([classroom.task])
    refuse_stale(folder, manifest, [classroom.task])
    with create_dataset(folder, manifest) as writer:
        yield Logbook(classroom, writer, pool)


def _record(classroom: Classroom, policy: _Learner, seed: int) -> Episode:
    return record_episode(shared_env(classroom.task), policy, seed, classroom.episode_length, classroom.value_spacing)


class RecordedEnv(gymnasium.Wrapper[Floats, Floats, Floats, Floats]):
    """For a learner that steps the environment itself. Each finished episode is added to ``episodes``."""

    def __init__(self, classroom: Classroom) -> None:
        self._simulator = MetaWorldEnv(classroom.task, horizon=classroom.episode_length)
        super().__init__(self._simulator)
        self._classroom, self._resets = classroom, 0
        self.episodes: list[Episode] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Floats, dict[str, Any]]:
        self._resets += 1
        seed = derive_seed(self._classroom.seed, "online", self._resets)
        self._recorder = Recorder(self._simulator, seed, self._classroom.value_spacing)
        return self._recorder.observations[0], {}

    def step(self, action: Floats) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        result = self._recorder.step(action)
        if result[3]:
            self.episodes.append(self._recorder.finish("learner"))
        return result
