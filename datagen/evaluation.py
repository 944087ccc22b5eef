"""Rolling a learned policy out, to count its successes or to film it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from data_cards.console import progress
from data_cards.errors import PrefkitError
from data_cards.records import Floats
from datagen.jobs import Job, Pool
from datagen.workers import ThisWorker, WorkerPool

_EPISODES_PER_JOB = 10
_FILM_STRIDE = 4
"""Meta-World runs at 80 steps a second, so every fourth makes a film of 20 frames a second in real time."""


@dataclass(frozen=True)
class Trial:
    """A controller, and the starts of one task on which it is tried."""

    simulator: str
    task: str
    act: Callable[[Floats], Floats]
    seeds: Sequence[int]
    settings: Mapping[str, float]


def evaluation_pool(simulator: str) -> Pool:
    """A worker for each core, or for each thread where ``OMP_NUM_THREADS`` holds a run to fewer."""
    if simulator == "maniskill":
        from datagen.maniskill.requirements import require_maniskill

        require_maniskill()
    elif ThisWorker.exists():  # A table has hundreds of short runs, and starting a child takes seconds.
        return ThisWorker()
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return WorkerPool(int(limit) if limit.isdigit() and int(limit) else None)


def count_successes(trials: Sequence[Trial], pool: Pool, *, quiet: bool = False) -> list[int]:
    """How many of each trial's episodes succeed at any step."""
    jobs, owners = [], {}
    for index, trial in enumerate(trials):
        for first in range(0, len(trial.seeds), _EPISODES_PER_JOB):
            part = replace(trial, seeds=trial.seeds[first : first + _EPISODES_PER_JOB])
            jobs.append(Job(f"the evaluation of {trial.task}", _outcomes, (part,)))
            owners[id(jobs[-1])] = index
    counts = [0] * len(trials)
    with progress("Evaluating", sum(len(trial.seeds) for trial in trials), quiet=quiet) as advance:
        for job, outcomes in pool.run(jobs):
            counts[owners[id(job)]] += sum(outcomes)
            advance(len(outcomes))
    return counts


def film(trials: Sequence[Trial], pool: Pool) -> bytes:
    """An MP4 of the trials' episodes, one after another. A green or red border shows how each ends."""
    if any(trial.simulator != "metaworld" for trial in trials):
        raise PrefkitError("Only Meta-World policies can be filmed. Leave out --video.")
    return pool.map([Job("the video", _film, (trials,))])[0]


def _outcomes(trial: Trial) -> list[bool]:
    if trial.simulator == "maniskill":
        from datagen.maniskill.evaluation import controller_successes

        return controller_successes(trial.task, trial.act, trial.seeds)
    from datagen.metaworld.env import shared_env
    from datagen.metaworld.rollout import controller_succeeds

    env = shared_env(trial.task, trial.settings.get("disturbance", 0.0))
    return [controller_succeeds(env, trial.act, seed) for seed in trial.seeds]


def _film(trials: Sequence[Trial]) -> bytes:
    from annotators.segments import Segment
    from data_cards.video import encode_video
    from datagen.metaworld.clips import MetaWorldRenderer
    from datagen.metaworld.env import shared_env
    from datagen.metaworld.generate import task_info
    from datagen.metaworld.rollout import record_controller

    render, clips = MetaWorldRenderer(), []
    for trial in trials:
        for seed in trial.seeds:
            episode = record_controller(shared_env(trial.task, trial.settings.get("disturbance", 0.0)), trial.act, seed)
            shown = np.asarray(episode.sim_states)[::-_FILM_STRIDE][::-1]
            frames = render(Segment(replace(episode, sim_states=shown), task_info(trial.task), 0, len(shown) - 1))
            last = np.full_like(frames[-1], (40, 170, 70) if episode.success else (200, 50, 40))
            last[6:-6, 6:-6] = frames[-1, 6:-6, 6:-6]
            clips += [frames, np.stack([last] * 10)]
    render.close()
    return encode_video(np.concatenate(clips))
