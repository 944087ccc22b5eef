"""Rolling a learned policy out, to measure it or to film it."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

import data_cards
from data_cards.base.console import progress
from data_cards.base.errors import PrefkitError
from datagen.policies import Controller
from datagen.registry import load_simulator
from datagen.simulator import Outcome, Simulator
from datagen.workers import Job, Pool, ThisWorker, WorkerPool

_EPISODES_PER_JOB = 10
_FILM_SIDE = 256
"""Small frames are enlarged, up to this."""
_BORDERS = {True: (40, 170, 70), False: (200, 50, 40), None: (128, 128, 128)}


@dataclass(frozen=True)
class Trial:
    """A controller, and the starts of one task on which it is tried.

    One that says it ``has_memory`` has its ``reset`` called with each episode's seed. One that has ``cameras``, each
    with a height and width, is also given a function that draws their present frames.
    """

    simulator: str
    task: str
    act: Callable[..., Any]
    seeds: Sequence[int]
    settings: Mapping[str, Any]


def evaluation_pool(simulator: str, arguments: Mapping[str, Any] | None = None) -> Pool:
    """A worker for each core, or for each thread where ``OMP_NUM_THREADS`` holds a run to fewer."""
    loaded = load_simulator(simulator, arguments)
    with closing(loaded):
        loaded.require()
    if ThisWorker.exists() and loaded.shares_process:
        return ThisWorker()  # A table has hundreds of short runs, and starting a child takes seconds.
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return WorkerPool(int(limit) if limit.isdigit() and int(limit) else None)


def play_trials(trials: Sequence[Trial], pool: Pool, *, quiet: bool = False) -> list[list[Outcome]]:
    """How each trial's episodes go, in the order of its seeds."""
    jobs, places, total = [], {}, sum(len(trial.seeds) for trial in trials)
    jobs_each = max(math.ceil(total / (pool.size * _EPISODES_PER_JOB)), 1)
    even_size = max(math.ceil(total / (pool.size * jobs_each)), 1)  # So that no worker is left idle.
    for index, trial in enumerate(trials):
        # State may survive another simulator's reset, and results would then depend on the number of workers.
        size = even_size if trial.simulator == "metaworld" else _EPISODES_PER_JOB
        for first in range(0, len(trial.seeds), size):
            part = replace(trial, seeds=trial.seeds[first : first + size])
            jobs.append(Job(f"the evaluation of {trial.task}", _outcomes, (part,)))
            places[id(jobs[-1])] = index, first
    found = [[Outcome(None)] * len(trial.seeds) for trial in trials]
    with progress("Evaluating", total, quiet=quiet) as advance:
        for job, outcomes in pool.run(jobs):
            index, first = places[id(job)]
            found[index][first : first + len(outcomes)] = outcomes
            advance(len(outcomes))
    return found


def film(trials: Sequence[Trial], pool: Pool) -> bytes:
    """An MP4 of the trials' episodes, one after another. A border ends each: green for success, red for failure."""
    return pool.map([Job("the video", _film, (trials,))])[0]


def _outcomes(trial: Trial) -> list[Outcome]:
    with closing(load_simulator(trial.simulator, trial.settings)) as simulator:
        act = controller(trial, simulator)
        return [Outcome(*each) for seeds in _afresh(trial) for each in simulator.outcomes(trial.task, act, seeds)]


def controller(trial: Trial, simulator: Simulator) -> Controller:
    """The trial's, as ``simulator`` calls it: with an observation alone. A frame is drawn only when it asks."""
    if not (sizes := getattr(trial.act, "cameras", None)):
        return trial.act
    cameras = {name: simulator.camera(trial.task, name or "main", max(size)) for name, size in sizes.items()}

    def frames() -> dict[str, Any]:
        drawn = {name: camera() for name, camera in cameras.items()}
        for name, frame in drawn.items():
            if frame.shape[:2] != tuple(sizes[name]):
                raise PrefkitError(
                    f"The policy was trained on frames of a height and width of {tuple(sizes[name])}, and "
                    f"{trial.simulator} now draws {frame.shape[:2]}. Use the code that made the dataset."
                )
        return drawn

    return lambda observation: trial.act(observation, frames)


def _afresh(trial: Trial) -> Iterator[Sequence[int]]:
    """The seeds that can be played in one call: all of them, or one after each reset of the controller."""
    act: Any = trial.act
    if not getattr(act, "has_memory", False):
        yield trial.seeds
        return
    for seed in trial.seeds:
        act.reset(seed)
        yield [seed]


def _film(trials: Sequence[Trial]) -> bytes:
    clips = []
    with closing(load_simulator(trials[0].simulator, trials[0].settings)) as simulator:
        for trial in trials:
            act = controller(trial, simulator)
            for seed in chain.from_iterable(_afresh(trial)):
                frames, success = simulator.film(trial.task, act, seed)
                zoom = max(_FILM_SIDE // max(frames.shape[1:3]), 1)
                frames = frames.repeat(zoom, 1).repeat(zoom, 2)
                last = np.full_like(frames[-1], _BORDERS[success if success is None else bool(success)])
                last[6:-6, 6:-6] = frames[-1, 6:-6, 6:-6]
                clips += [frames, np.stack([last] * 10)]
    return data_cards.encode_video(np.concatenate(clips))
