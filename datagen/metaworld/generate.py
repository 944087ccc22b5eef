"""``pref-gen metaworld``: policies, then episodes, then pairs and their labels."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Unpack

import numpy as np

from annotators.pairs import all_segments, disjoint_queries, random_queries
from annotators.segments import Segments
from annotators.settings import ReasonSettings
from annotators.teachers.reasons import reason_annotator
from data_cards import Dataset, Episode, Manifest, PrefkitError, TaskInfo
from data_cards.base.console import notice
from data_cards.base.seeds import derive_seed
from data_cards.format.facts import POLICY_TEACHER
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.manifest import LabelSetInfo, PolicyInfo, package_versions
from data_cards.format.schema import Shard, encode_episodes
from data_cards.store.validation import GRASP_TASK, GRASP_VERSION, RESET_VERSION, STALE_RESET_TASKS
from data_cards.store.writer import DatasetWriter
from datagen.generate import Options, generate, new_manifest
from datagen.metaworld.behavior import StyledExpert, mixed_policies
from datagen.metaworld.calibration import calibrated_policies
from datagen.metaworld.env import shared_env
from datagen.metaworld.rendering import find_device, video_files
from datagen.metaworld.rollout import MetaWorldRecorder
from datagen.metaworld.settings import SUCCESS_TARGETS, MetaWorldSettings
from datagen.metaworld.simulator import MetaWorld, task_info
from datagen.policies import BehaviorPolicy, UserPolicy
from datagen.recipes import TurnRecipe, Turns
from datagen.workers import Job, Pool

LOSER_WEIGHTS = {"expert": 0.1, "biased": 0.9}
"""CPL's and PPL's λ, by what the winners are. A high one pushes a policy past them, away from the losers."""
_GRASPING_WEIGHT = 0.5
"""The highest λ for bin-picking, whose grasp fails at 0.9."""
_LICENSE_NOTE = "The simulator and its scripted experts are Meta-World's (MIT licence)."
_VALUES_NOTE = (
    "Values come from rolling out a scripted expert, which can itself fail, above all after an object is dropped. "
    "Regret is then measured against that failure."
)


def generate_metaworld(
    settings: MetaWorldSettings, out: str | os.PathLike[str] = "data/metaworld", **options: Unpack[Options]
) -> Dataset:
    """Generate a Meta-World dataset in ``out``, or finish the one that an interrupted call began."""
    return generate(_Recipe(settings), out, **options)


def fix_versions(tasks: Collection[str]) -> dict[str, str]:
    """For a manifest's ``versions``: these tell its episodes from those that earlier releases made wrongly."""
    fixed = {RESET_VERSION: STALE_RESET_TASKS, GRASP_VERSION: [GRASP_TASK]}
    return {name: "2" for name, affected in fixed.items() if set(affected) & set(tasks)}


class _Recipe(TurnRecipe):
    settings: MetaWorldSettings
    shard_episodes = 18

    def __init__(self, settings: MetaWorldSettings) -> None:
        super().__init__()
        self.settings, self._tasks = settings, settings.train_tasks + settings.heldout_tasks
        self.simulator, self.seed = MetaWorld(settings.disturbance), settings.seed
        self.plugins, self.digests = list(dict.fromkeys(settings.policy)), fix_versions(self._tasks)
        self.reasons, flags = reason_annotator(settings), settings.model_dump(include=set(ReasonSettings.model_fields))
        exact = partial(LabelSetInfo, origin="teacher", dense=not settings.is_sparse("train"))
        self.label_sets = {DEFAULT_LABELS: exact(annotator="oracle", settings=flags)}
        if settings.values:
            self.label_sets |= {teacher: exact(annotator=teacher) for teacher in ("regret", "policy-regret")}

    def manifest(self, pool: Pool) -> Manifest:
        settings = self.settings
        manifest = new_manifest("metaworld", settings, self.simulator)
        manifest.notes = [_LICENSE_NOTE, _VALUES_NOTE] if settings.values else [_LICENSE_NOTE]
        for task in self._tasks:
            manifest.tasks[task] = task_info(task)
            if self.growing:
                _check_growth(self.growing, task, heldout=task in settings.heldout_tasks)
            for name in self.plugins:  # A trial step, before anything is written.
                self.simulator.recorder(task, 0).record(UserPolicy(name), 1)
        if behavior := settings.built_in_behavior:
            weight = LOSER_WEIGHTS["biased" if behavior in SUCCESS_TARGETS else "expert"]
            highest = _GRASPING_WEIGHT if "bin-picking" in self._tasks else 1
            manifest.facts.suggested["lambda_loser"] = min(weight, highest)
        if not settings.values:
            manifest.facts.suggested[POLICY_TEACHER] = "regret"
        if settings.obs == "rgb":
            (device,) = pool.map([Job("the search for an OpenGL driver", find_device, ())])
            notice(f"Rendering with {device}.")
            manifest.facts.cameras = list(settings.cameras)
            manifest.facts.frame_stride = settings.frame_stride if settings.frame_stride > 1 else None
            manifest.versions |= package_versions(["av"]) | {"opengl_device": device}
        return manifest

    def size(self, split: str, task: str) -> tuple[int, int] | None:
        if (split, task) not in self.settings.split_tasks():
            return None
        return self.settings.episode_count(split), self.settings.pair_count(split)

    def shard_jobs(self, writer: DatasetWriter, pool: Pool) -> tuple[Iterator[Job[Shard]], int]:
        calibrated = calibrated_policies(self.settings, writer, pool, self.growing, self.recorded)
        self.policies = {task: self._policies(task, calibrated) for task in self._tasks}
        for policy in chain.from_iterable(self.policies.values()):
            listed = {key: value for key, value in vars(policy).items() if isinstance(value, int | float | tuple)}
            writer.manifest.policies[policy.name] = PolicyInfo(description=policy.description, settings=listed)
        return super().shard_jobs(writer, pool)

    def shard_maker(self, manifest: Manifest, task: str) -> Callable[[Turns], Shard]:
        return partial(_shard, self.settings, self.policies[task], manifest.versions.get("opengl_device"))

    def queries(
        self, episodes: list[Episode], info: TaskInfo, split: str, count: int, rng: np.random.Generator
    ) -> list[Segments]:
        segments = all_segments(episodes, info, self.settings.segment_length, self.settings.value_spacing(split))
        if not self.settings.is_sparse(split):
            return random_queries(segments, count, rng)
        if self.growing:  # A segment that is in a stored pair gets no second one.
            used = {span[:2] for pair in self.growing.pairs(split) for span in pair.spans}
            free = [segment for segment in segments if (segment.episode.episode_id, segment.start) not in used]
            segments, count = free, min(count, (len(free) - len(segments) // len(episodes)) // 2)
        return disjoint_queries(segments, count, rng) if count > 0 else []

    def _policies(self, task: str, calibrated: list[BehaviorPolicy]) -> list[BehaviorPolicy]:
        """Those that take turns in ``task``. A built-in one is named ``TASK/KIND``."""
        policies = [each for each in calibrated if each.name.startswith(f"{task}/")]
        if self.settings.built_in_behavior == "mixed":
            mixed = mixed_policies(task, derive_seed(self.seed, task, "field"))
            policies = [replace(policy, name=f"{task}/{policy.name}") for policy in mixed]
        elif self.settings.built_in_behavior == "styles":
            policies = [StyledExpert(f"{task}/styled")]
        return [*policies, *map(UserPolicy, self.plugins)]


def _check_growth(dataset: Dataset, task: str, *, heldout: bool) -> None:
    if task in dataset.tasks("train" if heldout else "test_heldout"):
        raise PrefkitError(f"{task} would be both trained on and held out in {dataset.root}. Leave it out.")
    if task in dataset.manifest.parts[0].tasks and fix_versions([task]).keys() - dataset.manifest.versions.keys():
        raise PrefkitError(
            f"An earlier prefkit made wrong episodes of {task} in {dataset.root}, as pref-gen validate explains. "
            "Sound ones are not mixed with them, so choose another --out."
        )


def _shard(settings: MetaWorldSettings, policies: Sequence[BehaviorPolicy], device: str | None, turns: Turns) -> Shard:
    """With a ``device`` to draw them, it has videos."""
    env, retries = shared_env(turns.task, settings.disturbance), settings.value_retries
    spacing = settings.value_spacing(turns.split) if settings.values else None
    twice = turns.split == "validation" and turns.numbers.start == 0 and retries > 0
    episodes = [
        turns.recorded.get(seed)
        or MetaWorldRecorder(env, seed, spacing, retries, twice=twice).record(policy, settings.episode_length)
        for policy, seed in turns.of(policies)
    ]
    files = [encode_episodes(turns.split, turns.index, episodes)]
    if device:
        drawn = settings.cameras, settings.image_size, device
        files += video_files(*drawn, turns.split, turns.index, episodes, settings.frame_stride)
    return Shard(files)
