"""The expert's values for a dataset that was generated without them."""

import functools
import reprlib
from collections.abc import Collection, Mapping
from contextlib import closing, nullcontext, suppress
from pathlib import Path

import numpy as np

from annotators.teachers.simulated import Values
from data_cards import Dataset, Episode, PrefkitError
from data_cards.base.console import notice, progress
from data_cards.base.files import STATE_FOLDER, write_json
from data_cards.base.plugins import module_digest
from data_cards.format.facts import SimulatorInfo
from data_cards.format.manifest import package_versions
from data_cards.store.task_reader import key_of
from data_cards.store.writer import read_record
from datagen.evaluation import evaluation_pool
from datagen.generate import installed_packages
from datagen.registry import load_simulator
from datagen.simulator import Simulator
from datagen.workers import Job, Pool

_EPISODES_PER_JOB = 6
_LARGEST = float(np.finfo(np.float32).max)
_Found = dict[str, dict[int, float]]


def values_of(dataset: Dataset, pool: Pool | None = None) -> Values:
    """What measures values in the dataset's simulator, for a regret teacher: on every core, or in an open ``pool``.

    They are kept beside the dataset as they arrive, so none is measured twice by the same code. Its episodes stay as
    they are, and so the runs that were trained on them stay current.
    """
    simulator = functools.cache(functools.partial(_measuring_simulator, dataset))

    def measure(split: str, task: str, wanted: Mapping[str, Collection[int]]) -> _Found:
        if not (measuring := simulator()):
            raise PrefkitError(
                f"The episodes of {task} have no expert values, which regret needs, and no simulator to measure them. "
                "Use a teacher of returns, such as oracle, or data that has them."
            )
        info, code = measuring
        folder = dataset.root / STATE_FOLDER / "values" / key_of(split, task, code)
        found = _kept(folder)
        due = {name: left for name, steps in wanted.items() if (left := sorted({*steps} - {*found.get(name, ())}))}
        if not due:
            return found
        stored = dataset.iter_episodes(split, tasks=[task])
        work = [(episode, due[episode.episode_id]) for episode in stored if episode.episode_id in due]
        parts = (work[first : first + _EPISODES_PER_JOB] for first in range(0, len(work), _EPISODES_PER_JOB))
        notice(f"Measuring the expert's values in {len(work)} {split} episodes of {task}.")
        opened = nullcontext(pool) if pool else evaluation_pool(info.name, info.arguments)
        with opened as workers, progress("Episodes", len(work)) as advance:
            for _, values in workers.run([Job(f"the values of {task}", _values, (info, part)) for part in parts]):
                write_json(folder / f"{key_of(values)}.json", values)
                for name, by_step in values.items():
                    found.setdefault(name, {}).update(by_step)
                advance(len(values))
        return found

    return measure


def _measuring_simulator(dataset: Dataset) -> tuple[SimulatorInfo, str] | None:
    """The dataset's simulator, if it measures values, and a hash of all that they rest on beside their episodes."""
    if info := dataset.manifest.facts.simulator:
        with closing(load_simulator(info.name, info.arguments)) as simulator:
            if type(simulator).values is not Simulator.values:
                simulator.require()
                code = module_digest(type(simulator).__module__), package_versions(installed_packages(simulator))
                return info, key_of(info.model_dump_json(), code)
    return None


def _kept(folder: Path) -> _Found:
    found: _Found = {}
    for path in folder.glob("*.json"):
        with suppress(LookupError, AttributeError, TypeError, ValueError):  # What is damaged is measured again.
            for name, by_step in read_record(path).items():
                found.setdefault(name, {}).update({int(step): float(value) for step, value in by_step.items()})
    return found


def _values(info: SimulatorInfo, work: list[tuple[Episode, list[int]]]) -> _Found:
    with closing(load_simulator(info.name, info.arguments)) as simulator:
        return {episode.episode_id: _checked(simulator, info.name, episode, steps) for episode, steps in work}


def _checked(simulator: Simulator, name: str, episode: Episode, steps: list[int]) -> dict[int, float]:
    given = simulator.values(episode, steps)
    with suppress(LookupError, TypeError, ValueError):
        if isinstance(given, Mapping) and all(abs(float(given[step])) <= _LARGEST for step in steps):
            return {step: float(given[step]) for step in steps}
    raise PrefkitError(
        f"{name}.values should map each step to a finite number, but for steps {reprlib.repr(steps)} of episode "
        f"{episode.episode_id} it gave {reprlib.repr(given)}. Correct it, and run this again."
    )
