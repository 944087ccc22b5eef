"""The trainer's only door to the simulators. Every import of one is inside a function."""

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
    from datagen.evaluation import Trial
    from datagen.online import OnlineDataset, OnlineTask, RecordedEnv
    from datagen.workers import Pool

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


def stills(dataset: Dataset, episode: Episode, steps: Sequence[int]) -> NDArray[np.uint8]:
    """The frames of ``steps``, as the dataset's simulator draws them."""
    from annotators.segments import Segment
    from datagen.simulators import redrawing

    if (draw := redrawing(dataset)) is None:
        raise PrefkitError(f"{dataset.root} has no videos, and names no simulator.")
    with closing(draw):
        return np.stack([draw(Segment(episode, dataset.manifest.tasks[episode.task], step, 0))[0] for step in steps])
