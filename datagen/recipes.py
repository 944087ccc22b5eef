"""The recipes of generators whose policies take turns, and whose pairs an exact teacher labels.

``pref-gen simulate`` is the plainest of them. ``gym`` and ``metaworld`` build on it.
"""

import functools
import os
import traceback
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Unpack

import gymnasium
import numpy as np
import pyarrow.compute as pc

from annotators.pairs import all_segments, possible_pairs, random_queries
from annotators.segments import Segments
from annotators.teachers.reasons import ReasonAnnotator
from annotators.teachers.simulated import EXACT_TEACHERS
from annotators.teachers.teacher import label_queries
from data_cards import Dataset, Episode, Facts, Manifest, Pair, PrefkitError, TaskInfo
from data_cards.base.console import notice
from data_cards.base.plugins import code_digest
from data_cards.base.seeds import derive_seed, random_stream
from data_cards.base.settings import known_tasks
from data_cards.format.facts import SimulatorInfo
from data_cards.format.folders import DEFAULT_LABELS, SPLITS, video_configs
from data_cards.format.manifest import LabelSetInfo, PolicyInfo, numbered_task
from data_cards.format.records import episode_problems
from data_cards.format.schema import Shard, encode_episodes, encode_videos
from data_cards.store.validation import copied_episodes, task_problems
from data_cards.store.video import USUAL_FPS, encode_frames
from data_cards.store.writer import DatasetWriter
from datagen.generate import Options, Recipe, generate, new_manifest
from datagen.policies import BehaviorPolicy, RandomPolicy, UserPolicy
from datagen.registry import load_simulator
from datagen.settings import RANDOM, GymSettings, SimulateSettings
from datagen.workers import Job, Pool

_loaded_digest = functools.cache(code_digest)  # A worker imports a module once, so later edits do not reach it.


def episode_seed(seed: int, split: str, task: str, policy: str, turn: int) -> int:
    """It depends on no count, so a larger dataset holds a smaller one's episodes, each in the same split."""
    return derive_seed(seed, split, task, policy, turn)


@dataclass(frozen=True)
class Turns:
    """The episodes of one shard."""

    seed: int
    split: str
    task: str
    index: int
    numbers: range
    recorded: dict[int, Episode] = field(default_factory=dict)
    """Those that were recorded already, by their seeds."""

    def of(self, policies: Sequence[BehaviorPolicy]) -> Iterator[tuple[BehaviorPolicy, int]]:
        """The policy and the seed of each."""
        for turn, place in (divmod(number, len(policies)) for number in self.numbers):
            yield policies[place], episode_seed(self.seed, self.split, self.task, policies[place].name, turn)


class TurnRecipe(Recipe):
    shard_episodes = 20
    seed: int
    label_sets: Mapping[str, LabelSetInfo] = {
        DEFAULT_LABELS: LabelSetInfo(origin="teacher", annotator="oracle", dense=True)
    }
    reasons: ReasonAnnotator | None = None
    """For the default label set."""

    def __init__(self) -> None:
        self.policies: dict[str, list[BehaviorPolicy]] = {}
        """Those that take turns in each task."""
        self.recorded: dict[int, Episode] = {}
        """Episodes that need not be simulated again, by their seeds."""

    @abstractmethod
    def size(self, split: str, task: str) -> tuple[int, int] | None:
        """The number of episodes and of pairs, if the task is in that split."""

    @abstractmethod
    def shard_maker(self, manifest: Manifest, task: str) -> Callable[[Turns], Shard]:
        """It is sent to the workers."""

    @abstractmethod
    def queries(
        self, episodes: list[Episode], info: TaskInfo, split: str, count: int, rng: np.random.Generator
    ) -> list[Segments]:
        """Up to ``count`` pairs of segments, among the episodes of one task and split."""

    def shard_jobs(self, writer: DatasetWriter, pool: Pool) -> tuple[Iterator[Job[Shard]], int]:
        manifest, size = writer.manifest, self.shard_episodes
        code = {name: manifest.versions[name] for name in self.plugins}
        self._sizes = {(s, task): counts for s in SPLITS for task in manifest.tasks if (counts := self.size(s, task))}
        makers = {task: pool.share(self.shard_maker(manifest, task)) for task in manifest.tasks}

        def jobs() -> Iterator[Job[Shard]]:
            shards: Counter[str] = Counter()
            for (split, task), (count, _) in self._sizes.items():
                for first in range(0, count, size):
                    turns = Turns(self.seed, split, task, shards[split], range(count)[first : first + size])
                    for _, seed in turns.of(self.policies[task]):
                        if seed in self.recorded:
                            turns.recorded[seed] = self.recorded.pop(seed)
                    yield Job(f"{split}-{turns.index:05d}-{task}", _make_shard, (code, makers[task], turns))
                    shards[split] += 1

        return jobs(), sum(-(-count // size) for count, _ in self._sizes.values())

    def finish(self, writer: DatasetWriter) -> None:
        _drop_copies(writer)
        dataset = writer.dataset
        places = [(split, task) for split, task in self._sizes if task in dataset.tasks(split)]
        for name, info in self.label_sets.items():
            writer.add_labels(name, info, ((split, self._pairs(dataset, name, split, task)) for split, task in places))

    def _pairs(self, dataset: Dataset, name: str, split: str, task: str) -> list[Pair]:
        """Every teacher is asked the same queries."""
        episodes = dataset.episodes(split, tasks=[task], arrays=["rewards", "reward_terms", "value_steps", "values"])
        rng, count = random_stream(self.seed, split, task, "pairs"), self._sizes[split, task][1]
        queries = self.queries(episodes, dataset.manifest.tasks[task], split, count, rng)
        if not queries and split == "train" and not self.growing:
            raise PrefkitError(
                f"Fewer than two episodes of {task} have a segment: the longest has {max(map(len, episodes))} steps. "
                "Lower --segment-length, and add --overwrite."
            )
        if len(queries) < count:
            notice(f"warning: {len(episodes)} {split} episodes of {task} make only {len(queries)} pairs, not {count}.")
        teacher, reasons = self.label_sets[name].annotator, self.reasons if name == DEFAULT_LABELS else None
        pairs = label_queries(queries, EXACT_TEACHERS[teacher], annotator=teacher, reasons=reasons, seed=self.seed)
        if name == DEFAULT_LABELS and pairs and all(pair.label == 0.5 for pair in pairs):
            notice(f"warning: every {split} pair of {task} is a tie. Use policies that differ more in their returns.")
        return pairs


def _make_shard(code: Mapping[str, str], make: Callable[[Turns], Shard], turns: Turns) -> Shard:
    """A worker's job. ``code`` has the digests that the dataset records."""
    for reference, digest in code.items():
        if _loaded_digest(reference) != digest:
            raise PrefkitError(
                f"A worker found other code for {reference} than this command began with. "
                "Undo the edit, or give every node the same files, and run the command again."
            )
    return make(turns)


def _drop_copies(writer: DatasetWriter) -> None:
    """Take out of ``validation`` each episode that ``train`` has too, as happens where little is left to chance."""
    dataset = writer.dataset
    if not (copies := copied_episodes(dataset)):
        return
    notice(f"{len(copies)} validation episodes repeated training episodes, and were left out.")
    for config in ("episodes", *writer.manifest.camera_configs().values()):
        for path in writer.manifest.shards(config, "validation"):
            kept = dataset.read_table(path).filter(~pc.field("episode_id").isin(copies))
            writer.remove_file(path)
            if len(kept):
                writer.add_table(config, "validation", kept)


_TRIAL_STEPS = 3


def simulate(
    settings: SimulateSettings, out: str | os.PathLike[str] = "data/simulated", **options: Unpack[Options]
) -> Dataset:
    """Generate a dataset from your own simulator in ``out``, or finish the one that an interrupted call began."""
    return generate(_Recipe(settings), out, **options)


class ReturnRecipe(TurnRecipe):
    """The same policies act in every task of the simulator that ``source`` names."""

    def __init__(self, settings: SimulateSettings | GymSettings, source: SimulatorInfo) -> None:
        super().__init__()
        self.settings: SimulateSettings | GymSettings = settings
        self.source, self.seed = source, settings.seed
        self.simulator = load_simulator(source.name, source.arguments)

    def add_task(self, manifest: Manifest, task: str, given: str | TaskInfo, policies: list[BehaviorPolicy]) -> None:
        """Describe a task, once each policy has taken a few sound steps in it, twice over."""
        cameras = {view: self.simulator.camera(task, view, self.settings.image_size) for view in manifest.facts.cameras}
        self.policies[task] = policies
        for policy in policies:
            recorders = (self.simulator.recorder(task, 0).watched_by(cameras) for _ in range(2))
            first, again = (recorder.record(policy, _TRIAL_STEPS) for recorder in recorders)
            info = numbered_task(given, first) if isinstance(given, str) else given
            problems = list(episode_problems(first, manifest.facts)) or list(task_problems(first, info))
            if not np.allclose(first.observations[0], again.observations[0], rtol=1e-3, atol=1e-4):
                problems.append("its start does not follow from reset(seed=...), so it could not be drawn again")
            if problems:
                raise PrefkitError(f"An episode of {task} in {self.source.title} is unsound: {problems[0]}.")
            manifest.tasks[task] = info
            manifest.policies[policy.name] = PolicyInfo(description=policy.description)

    def size(self, split: str, task: str) -> tuple[int, int] | None:
        own = self.settings
        return {"train": (own.episodes, own.pairs), "validation": (own.eval_episodes, own.eval_pairs)}.get(split)

    def shard_maker(self, manifest: Manifest, task: str) -> Callable[[Turns], Shard]:
        return partial(_shard, self.source, self.policies[task], manifest.facts, self.settings.image_size)


class _Recipe(ReturnRecipe):
    settings: SimulateSettings

    def __init__(self, settings: SimulateSettings) -> None:
        super().__init__(settings, SimulatorInfo(name=settings.simulator, title=settings.simulator))
        names = dict.fromkeys(settings.policy or [RANDOM])
        self._policies = list[BehaviorPolicy](RandomPolicy(n) if n == RANDOM else UserPolicy(n) for n in names)
        self.plugins = [settings.simulator, *(name for name in names if name != RANDOM)]

    def manifest(self, pool: Pool) -> Manifest:
        simulator, name = self.simulator, self.source.name
        manifest = new_manifest("simulate", self.settings, simulator)
        manifest.facts.simulator = SimulatorInfo(name=name, title=type(simulator).__name__)
        manifest.facts.cameras = list(simulator.views) if self.settings.obs == "rgb" else []
        manifest.facts = Facts(**manifest.facts.model_dump())  # A view's name must suit a folder.
        with users_code(name):
            if not isinstance(offered := simulator.tasks(), Mapping):
                raise PrefkitError(f"The tasks of {name} should map each task to its instruction.")
            for task in known_tasks(self.settings.tasks or offered, offered):
                space: Any = simulator.env(task).action_space
                if not (isinstance(space, gymnasium.spaces.Box) and len(space.shape) == 1):
                    raise PrefkitError(f"The action space of {task} should be a flat Box, not {space}.")
                self.add_task(manifest, task, offered[task], self._policies)
                recorder = simulator.recorder(task, 0)
                recorder.record(self._policies[0], 1)
                recorder.succeeded()
        return manifest

    def queries(
        self, episodes: list[Episode], info: TaskInfo, split: str, count: int, rng: np.random.Generator
    ) -> list[Segments]:
        length = self.settings.segment_length
        segments = all_segments(episodes, info, length, max(length // 2, 1))
        return random_queries(segments, min(count, possible_pairs(segments)), rng)


@contextmanager
def users_code(name: str) -> Iterator[None]:
    """Names the place of an error in a user's simulator."""
    try:
        yield
    except PrefkitError:
        raise
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        raise PrefkitError(
            f"The simulator {name} failed at {last.filename}, line {last.lineno}: {type(error).__name__}: {error}"
        ) from error


def _shard(source: SimulatorInfo, policies: Sequence[BehaviorPolicy], facts: Facts, size: int, turns: Turns) -> Shard:
    """The simulator is a new one, so that no state survives from another shard."""
    episodes, configs = [], video_configs(facts.cameras)
    videos = {view: dict[str, bytes]() for view in configs}
    with closing(load_simulator(source.name, source.arguments)) as simulator, users_code(source.title):
        cameras = {view: simulator.camera(turns.task, view, size) for view in configs}
        for policy, seed in turns.of(policies):
            recorder = simulator.recorder(turns.task, seed).watched_by(cameras)
            episodes.append(recorder.record(policy, simulator.horizon))
            for view, frames in recorder.frames.items():
                videos[view][episodes[-1].episode_id] = encode_frames(frames, fps=facts.fps or USUAL_FPS)
    files = [encode_videos(turns.split, turns.index, videos[view], config) for view, config in configs.items()]
    return Shard([encode_episodes(turns.split, turns.index, episodes, facts), *files])
