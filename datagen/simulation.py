"""``pref-gen simulate``: a dataset from a user's environments, labelled by returns. ``pref-gen gym`` builds on it."""

import os
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Unpack

import gymnasium
import numpy as np

from annotators.pairs import all_segments, possible_pairs, random_queries
from annotators.segments import Segments
from data_cards import Dataset, Episode, Facts, Manifest, PrefkitError, TaskInfo
from data_cards.base.settings import known_tasks
from data_cards.format.facts import SimulatorInfo
from data_cards.format.invariants import episode_problems
from data_cards.format.manifest import PolicyInfo, numbered_task
from data_cards.store.shards import Shard, encode_episodes, encode_videos
from data_cards.store.validation import task_problems
from data_cards.store.video import USUAL_FPS, encode_frames
from datagen.generate import Options, generate, new_manifest
from datagen.policies import BehaviorPolicy, RandomPolicy, UserPolicy
from datagen.settings import RANDOM, GymSettings, SimulateSettings
from datagen.simulators import load_simulator
from datagen.turns import TurnRecipe, Turns
from datagen.workers import Pool

_TRIAL_STEPS = 3


def simulate(
    settings: SimulateSettings, out: str | os.PathLike[str] = "data/simulated", **options: Unpack[Options]
) -> Dataset:
    """Generate a dataset from your own simulator in ``out``, or finish the one that an interrupted call began."""
    return generate(_Recipe(settings), out, **options)


class ReturnRecipe(TurnRecipe):
    """The same policies act in every task of the simulator that ``source`` names."""

    def __init__(self, settings: SimulateSettings | GymSettings, source: SimulatorInfo) -> None:
        self.settings: SimulateSettings | GymSettings = settings
        self.source, self.seed = source, settings.seed
        self.simulator = load_simulator(source.name, source.arguments)
        self.policies: list[BehaviorPolicy] = []

    def add_task(self, manifest: Manifest, task: str, given: str | TaskInfo) -> None:
        """Describe a task, once each policy has taken a few sound steps in it, twice over."""
        for policy in self.policies:
            first, again = (self.simulator.recorder(task, 0).record(policy, _TRIAL_STEPS) for _ in range(2))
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
        return partial(_shard, self.source, self.policies, manifest.facts)


class _Recipe(ReturnRecipe):
    settings: SimulateSettings

    def __init__(self, settings: SimulateSettings) -> None:
        super().__init__(settings, SimulatorInfo(name=settings.simulator, title=settings.simulator))
        names = dict.fromkeys(settings.policy or [RANDOM])
        self.policies = [RandomPolicy(name) if name == RANDOM else UserPolicy(name) for name in names]
        self.plugins = [settings.simulator, *(name for name in names if name != RANDOM)]

    def manifest(self, pool: Pool) -> Manifest:
        simulator, name = self.simulator, self.source.name
        manifest = new_manifest("simulate", self.settings, simulator)
        manifest.facts.simulator = SimulatorInfo(name=name, title=type(simulator).__name__)
        with users_code(name):
            if not isinstance(offered := simulator.tasks(), Mapping):
                raise PrefkitError(f"The tasks of {name} should map each task to its instruction.")
            for task in known_tasks(self.settings.tasks or offered, offered):
                space: Any = simulator.env(task).action_space
                if not (isinstance(space, gymnasium.spaces.Box) and len(space.shape) == 1):
                    raise PrefkitError(f"The action space of {task} should be a flat Box, not {space}.")
                self.add_task(manifest, task, offered[task])
                recorder = simulator.recorder(task, 0)
                recorder.record(self.policies[0], 1)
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


def _shard(source: SimulatorInfo, policies: Sequence[BehaviorPolicy], facts: Facts, turns: Turns) -> Shard:
    """The simulator is a new one, so that no state survives from another shard."""
    episodes, videos = [], {}
    with closing(load_simulator(source.name, source.arguments)) as simulator, users_code(source.title):
        for policy, seed in turns.of(policies):
            recorder = simulator.recorder(turns.task, seed)
            episodes.append(recorder.record(policy, simulator.horizon))
            if recorder.frames:
                videos[episodes[-1].episode_id] = encode_frames(recorder.frames, fps=facts.fps or USUAL_FPS)
    files = [encode_episodes(turns.split, turns.index, episodes, facts)]
    return Shard([*files, encode_videos(turns.split, turns.index, videos)] if videos else files)
