"""The trainer's only door to the simulators. Every import of one is inside a function."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from data_cards.base.errors import PrefkitError
from data_cards.base.files import write_atomically
from data_cards.format.records import Episode, Floats
from data_cards.store.reader import Dataset, open_dataset

if TYPE_CHECKING:
    from annotators.teachers.aspects import Aspect
    from datagen.cluster import Executor
    from datagen.evaluation import Trial
    from datagen.online import OnlineDataset, OnlineTask, RecordedEnv
    from datagen.workers import Job, Pool

Starts = Mapping[str, Sequence[int]]
"""The seeds of each task's episodes."""
Actors = Mapping[str, Callable[[Floats], Floats]]
Outcomes = Mapping[str, Sequence[tuple[bool | None, float | None]]]
"""Each episode's success and return, by task. Either is ``None`` where the simulator does not say."""


class Rollouts:
    """Worker processes for one simulator. Get one from :func:`open_simulator`."""

    def __init__(self, name: str, arguments: Mapping[str, Any], pool: "Pool") -> None:
        self._name, self._arguments, self._pool = name, arguments, pool

    def outcomes(self, actors: Actors, starts: Starts, *, quiet: bool = False) -> Outcomes:
        """For each task, how its actor does from each of its starts."""
        from datagen.evaluation import play_trials

        return dict(zip(starts, play_trials(self._trials(actors, starts), self._pool, quiet=quiet), strict=True))

    def film(self, actors: Actors, starts: Starts, path: Path) -> None:
        from datagen.evaluation import film

        write_atomically(path, film(self._trials(actors, starts), self._pool))

    def online_dataset(
        self, folder: Path, online_task: "OnlineTask", command: str
    ) -> AbstractContextManager["OnlineDataset"]:
        from datagen.online import open_online_dataset

        return open_online_dataset(folder, online_task, command, self._pool)

    def _trials(self, actors: Actors, starts: Starts) -> list["Trial"]:
        from datagen.evaluation import Trial

        return [Trial(self._name, task, actors[task], seeds, self._arguments) for task, seeds in starts.items()]


@contextmanager
def open_simulator(name: str, arguments: Mapping[str, Any]) -> Iterator[Rollouts]:
    from datagen.evaluation import evaluation_pool

    with evaluation_pool(name, arguments) as pool:
        yield Rollouts(name, arguments, pool)


def can_simulate(name: str) -> bool:
    from datagen.simulators import is_simulator

    return is_simulator(name)


def example_command(labels: str | None, *, reasons: bool, videos: bool) -> tuple[str, str] | None:
    from datagen import simulators

    return simulators.example_command(labels, reasons=reasons, videos=videos)


class Cluster:
    """Where many datasets are generated and many runs trained: this machine's cores, or a Ray cluster's."""

    def __init__(self, executor: "Executor", address: str | None, workers: int | None) -> None:
        self._where: dict[str, Any] = {"executor": executor, "address": address, "workers": workers}
        self.is_local = self.open_pool().shares_disk

    def open_pool(self, *, most: int | None = None) -> "Pool":
        """It has at ``most`` so many workers, unless the user has chosen a number."""
        from datagen.cluster import choose_pool
        from datagen.simulators import TABLE_PACKAGES
        from datagen.workers import worker_count

        where = dict(self._where)
        if most and where["workers"] is None:
            where["workers"] = min(most, worker_count(None))
        return choose_pool(**where, packages=("numpy", "torch", "transformers", *TABLE_PACKAGES))

    def generate(self, simulator: str, settings: Mapping[str, Any], folder: Path) -> Dataset:
        from datagen.simulators import BUILT_IN

        kind, generate = map(pkgutil.resolve_name, (BUILT_IN[simulator].settings, BUILT_IN[simulator].generate))
        return generate(kind(**settings), folder, **self._where)


def default_settings(simulator: str) -> dict[str, Any]:
    from datagen.simulators import BUILT_IN

    return pkgutil.resolve_name(BUILT_IN[simulator].settings)().model_dump(mode="json")


def job(name: str, function: Callable[..., Any], arguments: tuple[Any, ...], gpus: int) -> "Job[Any]":
    from datagen.workers import Job

    return Job(name, function, arguments, gpus)


def require(name: str, arguments: Mapping[str, Any]) -> None:
    """Refuse, before any training, a simulator that could not run here."""
    try:
        with open_simulator(name, arguments):
            pass
    except PrefkitError as error:
        raise PrefkitError(f"{error}\nOr train without measuring success: add --eval-episodes 0.") from None


def online_task(
    tasks: Sequence[str] | None, teacher: str, segment_length: int, episode_length: int, seed: int
) -> "OnlineTask":
    """The one of ``tasks`` that an online run learns."""
    from datagen.online import OnlineTask, one_task

    return OnlineTask(one_task(tasks), teacher, segment_length, episode_length, seed)


def recorded_env(online_task: "OnlineTask") -> "RecordedEnv":
    from datagen.online import RecordedEnv

    return RecordedEnv(online_task)


def annotate(folder: Path, name: str, settings: Mapping[str, Any]) -> Dataset:
    """Give a dataset the label set ``name``, in place of any that a teacher has made under that name."""
    from annotators import annotation
    from annotators.settings import AnnotateSettings
    from datagen.simulators import aspects_of, experts_of
    from datagen.values import values_of

    dataset = open_dataset(folder)
    return annotation.annotate(
        dataset,
        name,
        AnnotateSettings(**settings),
        overwrite=True,
        experts=experts_of(dataset),
        more_aspects=aspects_of(dataset),
        values=values_of(dataset),
    )


def annotate_defaults() -> dict[str, Any]:
    from annotators.settings import IMPERFECT_TEACHERS, AnnotateSettings

    return AnnotateSettings().model_dump(mode="json") | IMPERFECT_TEACHERS


def aspects(dataset: Dataset, labels: str) -> list["Aspect"]:
    """Those that a label set of the aspects teacher weighs."""
    from annotators.teachers.aspects import choose_aspects
    from datagen.simulators import aspects_of

    names = dataset.manifest.label_sets[labels].settings["aspects"]
    return choose_aspects(dataset, dataset.tasks(), names, aspects_of(dataset))


def amount(aspect: "Aspect", dataset: Dataset, episode: Episode, start: int = 0, length: int | None = None) -> float:
    """How much of it the episode has, or a segment of that."""
    from annotators.segments import Segment

    return aspect(Segment(episode, dataset.manifest.tasks[episode.task], start, length or len(episode)))


def stills(dataset: Dataset, episode: Episode, steps: Sequence[int]) -> NDArray[np.uint8]:
    """The frames of ``steps``, as the dataset's simulator draws them."""
    from annotators.segments import Segment
    from datagen.simulators import redrawing

    if (draw := redrawing(dataset)) is None:
        raise PrefkitError(f"{dataset.root} has no videos, and names no simulator.")
    with closing(draw):
        return np.stack([draw(Segment(episode, dataset.manifest.tasks[episode.task], step, 0))[0] for step in steps])


def play(dataset: Dataset, task: str, act: Callable[[Floats], Floats], seeds: Sequence[int]) -> list[Episode]:
    """Episodes of ``act`` as long as the dataset's, in a simulator whose observations are the stored ones."""
    from datagen.policies import FixedPolicy
    from datagen.rollout import record_episode
    from datagen.simulators import load_simulator

    if (info := dataset.manifest.facts.simulator) is None:
        raise PrefkitError(f"{dataset.root} names no simulator to roll a policy out in.")
    steps = max(map(len, dataset.iter_episodes(tasks=[task], arrays=())))
    with closing(load_simulator(info.name, info.arguments)) as simulator:
        return [record_episode(simulator.env(task), task, FixedPolicy(act), seed, steps) for seed in seeds]
