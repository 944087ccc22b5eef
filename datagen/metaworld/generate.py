"""``pref-gen metaworld``: policies, then episodes, then pairs and their labels."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from annotators.pairs import all_segments, disjoint_queries, random_queries
from annotators.settings import ReasonSettings
from annotators.teachers.reasons import reason_annotator
from annotators.teachers.simulated import EXACT_TEACHERS
from annotators.teachers.teacher import label_queries
from data_cards.base.console import notice
from data_cards.base.seeding import derive_seed, random_stream
from data_cards.format.facts import POLICY_TEACHER
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.manifest import LabelSetInfo, Manifest, PolicyInfo, package_versions
from data_cards.format.records import Pair
from data_cards.store.reader import Dataset
from data_cards.store.shards import Shard, encode_episodes
from data_cards.store.writer import DatasetWriter, check_destination, stored_plan
from datagen.cluster import Executor
from datagen.generate import Recipe, generate, new_manifest
from datagen.metaworld.behavior import BiasedExpert, StyledExpert, mixed_policies
from datagen.metaworld.calibration import Goal, SACCheckpoint, calibrate, sac_checkpoints
from datagen.metaworld.env import shared_env
from datagen.metaworld.frames import VideoPlan, find_device, video_files
from datagen.metaworld.resets import reset_fault, reset_version
from datagen.metaworld.reward_terms import TERM_NAMES
from datagen.metaworld.rollout import record_episode
from datagen.metaworld.settings import DEFAULT_NOISE, SUCCESS_TARGETS, MetaWorldSettings
from datagen.metaworld.simulator import MetaWorld, task_info
from datagen.metaworld.tasks import ACTION_FIELDS
from datagen.policies import BehaviorPolicy, UserPolicy
from datagen.workers import Job, Pool

LOSER_WEIGHTS = {"expert": 0.1, "biased": 0.9}
"""CPL's and PPL's λ, by what the winners are. A high one pushes a policy past them, away from the losers."""
_GRASPING_WEIGHT = 0.5
"""The highest λ for bin-picking, whose grasp fails at 0.9."""
SHARD_EPISODES = 18
_CALIBRATION_EPISODES = 250
_LABEL_SETS = {DEFAULT_LABELS: "oracle", "regret": "regret", "policy-regret": "policy-regret"}
_STAGES_VERSION = "metaworld_stages"
_UNLISTED = ("name", "width", "digest", "origin", "layers")
"""The fields of a policy that are no setting of it."""
_NOTES = [
    "The simulator and its scripted experts are Meta-World's (MIT licence).",
    "Values come from rolling out a scripted expert, which can itself fail, above all after an object is dropped. "
    "Regret is then measured against that failure.",
]


def generate_metaworld(
    settings: MetaWorldSettings,
    out: str | os.PathLike[str] = "data/metaworld",
    *,
    workers: int | None = None,
    overwrite: bool = False,
    executor: Executor = "local",
    address: str | None = None,
) -> Dataset:
    """Generate a Meta-World dataset in ``out``, or finish the one that an interrupted call began."""
    check_destination(root := Path(out).expanduser())
    stored = {} if overwrite else stored_plan(root)
    begun = stored.get("generator") == "metaworld"
    recipe = _Recipe(settings, stages=not begun or _STAGES_VERSION in stored.get("versions", ()))
    return generate(recipe, out, workers=workers, overwrite=overwrite, executor=executor, address=address)


class _Recipe(Recipe):
    def __init__(self, settings: MetaWorldSettings, *, stages: bool) -> None:
        self.simulator, self.plugins, self._settings = MetaWorld(settings.disturbance), settings.policy, settings
        self._tasks = settings.train_tasks + settings.heldout_tasks
        self._stages = stages
        self._videos: VideoPlan | None = None

    def manifest(self, pool: Pool) -> Manifest:
        _try_policies(self._tasks, self.plugins)
        manifest = new_manifest("metaworld", self._settings, self.simulator)
        manifest.versions |= reset_version(self._tasks)
        manifest.notes += _NOTES if self._settings.values else _NOTES[:1]
        manifest.tasks = {task: task_info(task) for task in self._tasks}
        for task in (task for task in self._tasks if task not in TERM_NAMES):
            if self._stages:
                manifest.versions[_STAGES_VERSION] = "1"
            else:
                manifest.tasks[task].reward_terms = None
        if behavior := self._settings.built_in_behavior:
            weight = LOSER_WEIGHTS["biased" if behavior in SUCCESS_TARGETS else "expert"]
            highest = _GRASPING_WEIGHT if "bin-picking" in self._tasks else 1
            manifest.facts.suggested["lambda_loser"] = min(weight, highest)
        if not self._settings.values:
            manifest.facts.suggested[POLICY_TEACHER] = "regret"
        if self._settings.obs == "rgb":
            (device,) = pool.map([Job("the search for an OpenGL driver", find_device, ())])
            notice(f"Rendering with {device}.")
            self._videos = VideoPlan(self._settings.cameras, self._settings.image_size, device)
            manifest.facts.cameras = list(self._settings.cameras)
            manifest.versions |= package_versions(["av"]) | {"opengl_device": device}
        return manifest

    def fault(self, versions: Mapping[str, str]) -> str | None:
        return reset_fault(self._tasks, versions)

    def shard_jobs(self, writer: DatasetWriter, pool: Pool) -> tuple[Iterator[Job[Shard]], int]:
        policies = _policies(self._settings, writer, pool)
        writer.manifest.policies = {each.name: _policy_info(each) for group in policies.values() for each in group}
        return _shard_jobs(self._settings, policies, self._stages, self._videos), _shard_count(self._settings)

    def finish(self, writer: DatasetWriter) -> None:
        settings = self._settings
        for name, teacher in _LABEL_SETS.items() if settings.values else [(DEFAULT_LABELS, "oracle")]:
            flags = settings.model_dump(include=set(ReasonSettings.model_fields)) if name == DEFAULT_LABELS else {}
            info = LabelSetInfo(
                origin="teacher", annotator=teacher, settings=flags, dense=not settings.is_sparse("train")
            )
            writer.add_labels(name, info, _labelled(settings, writer.dataset, teacher))


def _try_policies(names: Sequence[str], references: Sequence[str]) -> None:
    """Have each of the user's policies act once in each task, before anything is written."""
    for task in names:
        for reference in references:
            observation, _ = shared_env(task).reset(seed=0)
            UserPolicy(reference, len(ACTION_FIELDS)).start(task, random_stream(0))(observation)


def _policies(settings: MetaWorldSettings, writer: DatasetWriter, pool: Pool) -> dict[str, list[BehaviorPolicy]]:
    """Each task's behaviour policies, which take turns. A built-in one is named ``TASK/KIND``."""
    policies: dict[str, list[BehaviorPolicy]] = {task: [] for _, task in settings.split_tasks()}
    if settings.built_in_behavior == "mixed":
        for task, group in policies.items():
            mixed = mixed_policies(task, derive_seed(settings.seed, task, "field"))
            group += [replace(policy, name=f"{task}/{policy.name}") for policy in mixed]  # type: ignore[type-var]
    elif settings.built_in_behavior == "styles":
        for task, group in policies.items():
            group.append(StyledExpert(f"{task}/styled"))
    elif settings.built_in_behavior:
        kind = SACCheckpoint if settings.behavior == "sac" else BiasedExpert
        for fields in writer.remember("calibration", lambda: [asdict(p) for p in _calibrated(settings, pool)]):
            policies[fields["name"].partition("/")[0]].append(kind(**fields))
    for group in policies.values():
        group += (
            UserPolicy(n, len(ACTION_FIELDS), writer.manifest.versions.get(n)) for n in dict.fromkeys(settings.policy)
        )
    return policies


def _calibrated(settings: MetaWorldSettings, pool: Pool) -> list[BiasedExpert | SACCheckpoint]:
    goals = {task: _goals(settings, split, task) for split, task in settings.split_tasks() if split != "validation"}
    wanted, length = [goal for group in goals.values() for goal in group], settings.episode_length
    jobs: list[Job[Any]] = []
    for task, group in goals.items():
        if settings.behavior == "sac":
            arguments = (task, settings.disturbance, group, length, derive_seed(settings.seed, task, "sac"))
            jobs.append(Job(f"the training of SAC on {task}", sac_checkpoints, arguments))
        else:
            for goal in group:
                biasing = (task, settings.disturbance, goal, length, derive_seed(settings.seed, goal.name, "field"))
                jobs.append(Job(f"the calibration of {goal.name}", calibrate, biasing))
    notice(f"Calibrating {len(wanted)} behaviour {'policy' if len(wanted) == 1 else 'policies'}.")
    found = [each for done in pool.map(jobs) for each in (done if settings.behavior == "sac" else [done])]
    for (policy, rate), goal in zip(found, wanted, strict=True):
        if abs(rate - goal.success) > 0.1:
            notice(f"warning: the nearest that {policy.name} came to its target is {rate:.0%} success.")
    return [policy for policy, _ in found]


def _goals(settings: MetaWorldSettings, split: str, task: str) -> list[Goal]:
    targets, goals = SUCCESS_TARGETS[settings.behavior or ""], []
    count = min(-(-settings.episode_count(split) // len(targets)), _CALIBRATION_EPISODES)
    for target, noise in zip(targets, (settings.noise or (DEFAULT_NOISE,)) * len(targets), strict=False):
        name = f"{task}/success-{target * 100:.0f}"
        seeds = tuple(_episode_seed(settings, split, task, name, turn) for turn in range(count))
        goals.append(Goal(name, noise, target, seeds))
    return goals


def _policy_info(policy: BehaviorPolicy) -> PolicyInfo:
    settings = {key: value for key, value in vars(policy).items() if key not in _UNLISTED}
    return PolicyInfo(description=policy.description, settings=settings)


def _episode_seed(settings: MetaWorldSettings, split: str, task: str, policy: str, turn: int) -> int:
    return derive_seed(settings.seed, split, task, policy, turn)


def _shard_count(settings: MetaWorldSettings) -> int:
    return sum(-(-settings.episode_count(split) // SHARD_EPISODES) for split, _ in settings.split_tasks())


def _shard_jobs(
    settings: MetaWorldSettings, policies: dict[str, list[BehaviorPolicy]], stages: bool, videos: VideoPlan | None
) -> Iterator[Job[Shard]]:
    shards: Counter[str] = Counter()
    for split, task in settings.split_tasks():
        numbers = range(settings.episode_count(split))
        for first in numbers[::SHARD_EPISODES]:
            arguments = (settings, split, shards[split], task, policies[task], numbers[first : first + SHARD_EPISODES])
            yield Job(f"{split}-{shards[split]:05d}-{task}", _simulate_shard, (*arguments, stages, videos))
            shards[split] += 1


def _simulate_shard(
    settings: MetaWorldSettings,
    split: str,
    index: int,
    task: str,
    group: Sequence[BehaviorPolicy],
    numbers: range,
    stages: bool,
    videos: VideoPlan | None,
) -> Shard:
    env, episodes = shared_env(task, settings.disturbance), []
    length, spacing = settings.episode_length, settings.value_spacing(split) if settings.values else None
    twice = settings.values and split == "validation" and numbers.start == 0 and settings.value_retries > 0
    for turn, i in (divmod(number, len(group)) for number in numbers):
        seed = _episode_seed(settings, split, task, group[i].name, turn)
        episodes.append(record_episode(env, group[i], seed, length, spacing, settings.value_retries, twice=twice))
    if not stages and task not in TERM_NAMES:
        episodes = [replace(episode, reward_terms=None) for episode in episodes]
    files = [encode_episodes(split, index, episodes)]
    return Shard(files + video_files(videos, split, index, episodes) if videos else files)


def _labelled(settings: MetaWorldSettings, dataset: Dataset, teacher: str) -> Iterator[tuple[str, list[Pair]]]:
    """One teacher's pairs. Every teacher is asked the same queries."""
    reasons = reason_annotator(settings) if teacher == "oracle" else None
    for split, task in settings.split_tasks():
        episodes = dataset.episodes(split, tasks=[task], arrays=["rewards", "reward_terms", "value_steps", "values"])
        info, spacing = dataset.manifest.tasks[task], settings.value_spacing(split)
        segments = all_segments(episodes, info, settings.segment_length, spacing)
        choose = disjoint_queries if settings.is_sparse(split) else random_queries
        queries = choose(segments, settings.pair_count(split), random_stream(settings.seed, split, task, "pairs"))
        yield (
            split,
            label_queries(queries, EXACT_TEACHERS[teacher], annotator=teacher, reasons=reasons, seed=settings.seed),
        )
