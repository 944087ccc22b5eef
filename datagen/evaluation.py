"""Rolling a learned policy out, on all cores, to count its successes."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from data_cards.console import progress
from data_cards.records import Floats
from datagen.workers import Job, WorkerPool

_EPISODES_PER_JOB = 10


@dataclass(frozen=True)
class Trial:
    """A controller, and the starts of one task on which it is tried."""

    simulator: str
    task: str
    act: Callable[[Floats], Floats]
    seeds: Sequence[int]
    settings: Mapping[str, float]


def count_successes(trials: Sequence[Trial]) -> list[int]:
    """How many of each trial's episodes succeed at any step."""
    jobs = [
        (index, Job(f"the evaluation of {trial.task}", _run, (replace(trial, seeds=trial.seeds[first:last]),)))
        for index, trial in enumerate(trials)
        for first in range(0, len(trial.seeds), _EPISODES_PER_JOB)
        for last in [first + _EPISODES_PER_JOB]
    ]
    owners = {id(job): index for index, job in jobs}
    counts = [0] * len(trials)
    # Whoever limits the trainer's threads, to run several at once, means the same of its workers.
    limit = os.environ.get("OMP_NUM_THREADS", "")
    with (
        WorkerPool(int(limit) or None if limit.isdigit() else None) as pool,
        progress("Evaluating", sum(len(trial.seeds) for trial in trials)) as advance,
    ):
        for job, outcomes in pool.run([job for _, job in jobs]):
            counts[owners[id(job)]] += sum(outcomes)
            advance(len(outcomes))
    return counts


def _run(trial: Trial) -> list[bool]:
    from datagen.metaworld.env import shared_env
    from datagen.metaworld.rollout import controller_succeeds

    env = shared_env(trial.task, trial.settings.get("disturbance", 0.0))
    return [controller_succeeds(env, trial.act, seed) for seed in trial.seeds]
