"""What generators share whose policies take turns in a user's environment, and whose labels compare returns."""

import traceback
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import numpy as np

from annotators.segments import Segments
from annotators.teachers.reasons import ReasonAnnotator
from annotators.teachers.simulated import EXACT_TEACHERS
from annotators.teachers.teacher import label_queries
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.seeding import derive_seed, random_stream
from data_cards.format.facts import Facts
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.invariants import episode_problems
from data_cards.format.manifest import LabelSetInfo, Manifest, TaskInfo
from data_cards.format.records import Episode, Pair
from data_cards.format.schema import table_to_episodes
from data_cards.store.faults import copied_episodes
from data_cards.store.reader import Dataset
from data_cards.store.shards import Shard, encode_episodes, encode_videos
from data_cards.store.validation import task_problems
from data_cards.store.writer import DatasetWriter
from datagen.generate import Recipe
from datagen.workers import Job, Pool

SHARD_EPISODES = 20
TRIAL_STEPS = 3
_Policy = TypeVar("_Policy")


class Sizes(Protocol):
    episodes: int
    eval_episodes: int
    pairs: int
    eval_pairs: int
    seed: int


class ByReturn(Recipe):
    def __init__(self, sizes: Sizes, reasons: ReasonAnnotator | None = None) -> None:
        self._seed, self._reasons = sizes.seed, reasons
        self._sizes = {"train": (sizes.episodes, sizes.pairs), "validation": (sizes.eval_episodes, sizes.eval_pairs)}

    @abstractmethod
    def shard_work(self, manifest: Manifest, task: str) -> tuple[Callable[..., Shard], tuple[Any, ...]]:
        """A function and its first arguments. Its last are a shard's split, its index and its episodes' numbers."""

    @abstractmethod
    def queries(self, episodes: list[Episode], info: TaskInfo, count: int, rng: np.random.Generator) -> list[Segments]:
        """Up to ``count`` pairs of segments, among the episodes of one task and split."""

    def shard_jobs(self, writer: DatasetWriter, pool: Pool) -> tuple[Iterator[Job[Shard]], int]:
        manifest = writer.manifest

        def jobs() -> Iterator[Job[Shard]]:
            shards: Counter[str] = Counter()
            for task in manifest.tasks:
                function, arguments = self.shard_work(manifest, task)
                work = tuple(map(pool.share, arguments))
                for split, (count, _) in self._sizes.items():
                    for first in range(0, count, SHARD_EPISODES):
                        place = split, shards[split], range(count)[first : first + SHARD_EPISODES]
                        yield Job(f"{split}-{shards[split]:05d}", function, (*work, *place))
                        shards[split] += 1

        return jobs(), len(manifest.tasks) * sum(-(-count // SHARD_EPISODES) for count, _ in self._sizes.values())

    def finish(self, writer: DatasetWriter) -> None:
        _drop_copies(writer)
        info = LabelSetInfo(origin="teacher", annotator="oracle", dense=True)
        places = [(split, task) for split in self._sizes for task in writer.dataset.tasks(split)]
        writer.add_labels(DEFAULT_LABELS, info, ((s, self._labelled(writer.dataset, s, task)) for s, task in places))

    def _labelled(self, dataset: Dataset, split: str, task: str) -> list[Pair]:
        episodes = dataset.episodes(split, tasks=[task], arrays=["rewards", "reward_terms"])
        rng, count = random_stream(self._seed, split, task, "pairs"), self._sizes[split][1]
        queries = self.queries(episodes, dataset.manifest.tasks[task], count, rng)
        if not queries and split == "train":
            raise PrefkitError(
                f"Fewer than two episodes of {task} have a segment: the longest has {max(map(len, episodes))} steps. "
                "Lower --segment-length, and add --overwrite."
            )
        if len(queries) < count:
            notice(f"warning: {len(episodes)} {split} episodes of {task} make only {len(queries)} pairs, not {count}.")
        oracle = EXACT_TEACHERS["oracle"]
        pairs = label_queries(queries, oracle, annotator="oracle", reasons=self._reasons, seed=self._seed)
        if pairs and all(pair.label == 0.5 for pair in pairs):
            notice(f"warning: every {split} pair of {task} is a tie. Use policies that differ more in their returns.")
        return pairs


def _drop_copies(writer: DatasetWriter) -> None:
    """Take out of ``validation`` each episode that ``train`` has too, as happens where little is left to chance."""
    dataset, shards = writer.dataset, writer.manifest.shards
    if not (copies := copied_episodes(dataset)):
        return
    notice(f"{len(copies)} validation episodes repeated training episodes, and were left out.")
    films = shards("videos", "validation")
    for index, path in enumerate(shards("episodes", "validation")):
        if kept := [e for e in table_to_episodes(dataset.read_table(path)) if e.episode_id not in copies]:
            writer.add_file(encode_episodes("validation", index, kept, writer.manifest.facts))
        else:
            writer.remove_file(path)
        if films and kept:
            rows = dataset.read_table(films[index]).to_pylist()
            videos = {row["episode_id"]: row["video"]["bytes"] for row in rows if row["episode_id"] not in copies}
            writer.add_file(encode_videos("validation", index, videos))
        elif films:
            writer.remove_file(films[index])


def turns(policies: Sequence[_Policy], numbers: range, *keys: str | int) -> Iterator[tuple[_Policy, int]]:
    """The policy and the seed of each of the episodes ``numbers``."""
    for number in numbers:
        policy: Any = policies[number % len(policies)]
        yield policy, derive_seed(*keys, policy.name, number // len(policies))


@contextmanager
def users_code(name: str) -> Iterator[None]:
    try:
        yield
    except PrefkitError:
        raise
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        raise PrefkitError(
            f"The simulator {name} failed at {last.filename}, line {last.lineno}: {type(error).__name__}: {error}"
        ) from error


def require_sound(tries: Sequence[Episode], info: TaskInfo | None, simulator: str, facts: Facts | None = None) -> None:
    """``tries`` are the first steps of one policy from one seed, twice over."""
    first, again = tries
    problems = list(episode_problems(first, facts)) or list(task_problems(first, info) if info else ())
    if not (problems or np.allclose(first.observations[0], again.observations[0], rtol=1e-3, atol=1e-4)):
        problems = ["its start does not follow from reset(seed=...), so it could not be made or drawn again"]
    if problems:
        raise PrefkitError(f"An episode of {first.task} in {simulator} is unsound: {problems[0]}.")
