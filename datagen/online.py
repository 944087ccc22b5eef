"""A run's own dataset, which grows by a round of episodes and queries at a time."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from data_cards.base.errors import PrefkitError
from data_cards.base.files import write_json, writing
from data_cards.base.settings import known_tasks
from data_cards.card.dataset import edit_dataset
from data_cards.format import schema
from data_cards.format.facts import Facts, GeneratorInfo, SimulatorInfo
from data_cards.format.folders import QUERIES
from data_cards.format.manifest import MANIFEST, Addition, Manifest, PolicyInfo, TaskInfo, package_versions
from data_cards.format.records import Episode, Floats, Query, episode_problems
from data_cards.store.append import merge_descriptions
from data_cards.store.reader import Dataset
from data_cards.store.validation import task_problems
from data_cards.store.writer import GROWING
from datagen.policies import BehaviorPolicy, Distribution, Env
from datagen.recipes import users_code
from datagen.registry import load_simulator
from datagen.workers import Job, Pool

_EPISODES_PER_JOB = 6
_UNIFORM_SHARE = 0.1
_OF_ONE_ROUND = ("command", "order", "extend")


@dataclass(frozen=True)
class ExploringPolicy(BehaviorPolicy):
    """A learned controller with Gaussian noise. Without ``stds`` it is discrete, and sometimes chooses at random."""

    act: Any
    stds: Sequence[float] | None
    description: str = "The learner as it stood in that round."

    @property
    def kind(self) -> str:
        return "gaussian" if self.stds else "categorical"

    def start(self, task: str, env: Env, seed: int) -> Distribution:
        self.act.reset()
        return (lambda observation: (self.act(observation), self.stds)) if self.stds else self._probabilities

    def _probabilities(self, observation: Floats) -> list[Floats]:
        own = (np.exp(logits - np.logaddexp.reduce(logits)) for logits in self.act.logits(observation))
        return [(1 - _UNIFORM_SHARE) * part + _UNIFORM_SHARE / len(part) for part in own]


def roll_out(
    source: SimulatorInfo, task: str, policy: BehaviorPolicy, seeds: Sequence[int], steps: int | None, pool: Pool
) -> list[Episode]:
    """An episode from each of ``seeds``, of up to ``steps`` steps or else of the simulator's horizon."""
    parts = (seeds[first : first + _EPISODES_PER_JOB] for first in range(0, len(seeds), _EPISODES_PER_JOB))
    jobs = [Job(f"the rollouts of {policy.name}", _record, (source, task, policy, part, steps)) for part in parts]
    return [episode for made in pool.map(jobs) for episode in made]


def _record(
    source: SimulatorInfo, task: str, policy: BehaviorPolicy, seeds: Sequence[int], steps: int | None
) -> list[Episode]:
    with closing(load_simulator(source.name, source.arguments)) as simulator, users_code(source.title):
        return [simulator.record(task, policy, seed, steps) for seed in seeds]


def recording_simulator(source: SimulatorInfo, task: TaskInfo) -> SimulatorInfo:
    """The dataset's simulator, told to record the reward terms that the dataset has."""
    if source.name == "gym" and (terms := task.reward_terms):
        return source.model_copy(update={"arguments": source.arguments | {"terms": terms[:-1]}})
    return source


def scratch_manifest(name: str, generator: GeneratorInfo) -> Manifest:
    """That of a Meta-World task with no episodes yet."""
    from datagen.metaworld.generate import LOSER_WEIGHTS, fix_versions
    from datagen.metaworld.simulator import MetaWorld

    tasks = (simulator := MetaWorld()).tasks()
    (task,) = known_tasks([name], tasks)
    versions = package_versions(["numpy", *simulator.packages, "torch"]) | fix_versions([task])
    manifest = Manifest(generator=generator, facts=simulator.facts(), versions=versions, tasks={task: tasks[task]})
    manifest.facts.suggested["lambda_loser"] = LOSER_WEIGHTS["biased"]
    return manifest


@contextmanager
def growing(root: Path, source: Dataset, method: str, labels: str) -> Iterator[None]:
    """Make ``root`` a copy of ``source`` unless it is one already, and write its full card once the block has ended.

    Files are linked where the disk allows, since none is ever changed in place. Videos are left out: the simulator
    draws any segment. The set ``labels`` is asked round by round, so its card gives no command that would make it.
    """
    write_json(root / GROWING, True)
    if not (root / MANIFEST).exists():
        manifest = source.manifest.model_copy(deep=True)
        videos = manifest.camera_configs().values()
        manifest.files = {path: file for path, file in manifest.files.items() if path.partition("/")[0] not in videos}
        for path in manifest.files:
            _link(source.root / path, root / path)
        if manifest.files:
            made_by = GeneratorInfo(name=f"pref-train {method}")
            manifest.appended.append(Addition(generator=made_by, versions=package_versions(["torch"]), episodes=0))
        # Rollouts fail as they will, and are compared with any other episode.
        update = {"cameras": [], "failures_redrawn": False, "matched_pairs": False}
        manifest.facts = manifest.facts.model_copy(update=update)
        manifest.save(root)
    yield
    (root / GROWING).unlink()
    with edit_dataset(root) as draft:
        if info := draft.manifest.label_sets.get(labels):
            info.settings = {key: value for key, value in info.settings.items() if key not in _OF_ONE_ROUND}


def _link(source: Path, target: Path) -> None:
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        try:
            os.link(source.resolve(), target)
        except OSError:
            shutil.copyfile(source, target)


def add_round(root: Path, policy: ExploringPolicy, episodes: Sequence[Episode], queries: Sequence[Query]) -> None:
    """Add both to ``train``, in one commit."""
    with edit_dataset(root) as draft:
        manifest = draft.manifest
        info = PolicyInfo(description=policy.description, settings={"noise": policy.stds} if policy.stds else {})
        new = Manifest(generator=manifest.generator, facts=Facts(log_prob_kind=policy.kind))
        new.policies[policy.name] = info
        merge_descriptions(manifest, new)
        if manifest.appended:
            addition = manifest.appended[-1]
            addition.episodes = (addition.episodes or 0) + len(episodes)
            addition.policies[policy.name] = policy.name
        if not (task := manifest.tasks[episodes[0].task]).reward_terms:  # The simulator may know some by now.
            episodes = [replace(episode, reward_terms=None) for episode in episodes]
        for episode in episodes:
            if problem := next(chain(episode_problems(episode, manifest.facts), task_problems(episode, task)), None):
                raise PrefkitError(f"A new episode of {episode.task} cannot join the dataset: {problem}.")
        draft.add_table("episodes", "train", schema.episodes_to_table(episodes))
        if queries:
            draft.add_table(QUERIES, "train", schema.pairs_to_table(queries, schema.QUERIES))
