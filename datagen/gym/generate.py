"""``pref-gen gym``: a dataset from a Gymnasium environment, labelled by its returns."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from annotators.pairs import queries_by_episode, windows
from annotators.segments import Segments
from annotators.teachers.reasons import reason_annotator
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.plugins import code_digest, module_digest
from data_cards.format.facts import Facts
from data_cards.format.manifest import Manifest, PolicyInfo, TaskInfo
from data_cards.format.records import OTHER_TERMS, Episode
from data_cards.store.reader import Dataset
from data_cards.store.shards import Shard, encode_episodes, encode_videos
from data_cards.store.video import USUAL_FPS, encode_frames
from datagen.cluster import Executor
from datagen.generate import generate, new_manifest
from datagen.gym.checkpoints import Checkpoint, read_checkpoints
from datagen.gym.paths import with_names, with_paths
from datagen.gym.policies import Draws, Function, GymPolicy, Random, plain_kind
from datagen.gym.rollout import record, term_names
from datagen.gym.simulator import Gym
from datagen.settings import RANDOM, SB3, GymSettings
from datagen.turns import TRIAL_STEPS, ByReturn, require_sound, turns, users_code
from datagen.workers import Job, Pool


def generate_gym(
    settings: GymSettings,
    out: str | os.PathLike[str] = "data/gym",
    *,
    workers: int | None = None,
    overwrite: bool = False,
    executor: Executor = "local",
    address: str | None = None,
) -> Dataset:
    """Generate a dataset from a Gymnasium environment in ``out``, or finish the one that an interrupted call began."""
    recipe = _GymRecipe(settings)
    with closing(recipe.simulator):
        return generate(recipe, out, workers=workers, overwrite=overwrite, executor=executor, address=address)


class _GymRecipe(ByReturn):
    simulator: Gym

    def __init__(self, settings: GymSettings) -> None:
        super().__init__(settings, reason_annotator(settings))
        size = settings.image_size if settings.obs == "rgb" else None
        arguments = with_paths(settings.arguments)  # Here, since a cluster's nodes do not know what a name stands for.
        self._settings, self._arguments = settings, (settings.env_id, arguments, settings.episode_length, size)
        self.simulator = Gym(*self._arguments)
        self._policies = _policies(settings, self.simulator)
        self.typed = settings.command("pref-gen gym")
        self.plugins = [policy.name for policy in self._policies if isinstance(policy, Function)]
        self.digests = {policy.name: policy.digest for policy in self._policies if isinstance(policy, Checkpoint)}
        if module := settings.env_id.rpartition(":")[0]:
            modules = dict.fromkeys((module, type(self.simulator.flat.unwrapped).__module__))
            self.digests[settings.env_id] = "".join(map(module_digest, modules))

    def manifest(self, pool: Pool) -> Manifest:
        settings, simulator, policies = self._settings, self.simulator, self._policies
        public: dict[str, Any] = {"policy": [policy.name for policy in policies] if settings.policy else []}
        if (named := with_names(settings.arguments)) != settings.arguments:
            public["env_kwargs"] = json.dumps(named)
        manifest = new_manifest("gym", settings.model_copy(update=public), simulator)
        kinds, facts = {policy.kind for policy in policies}, manifest.facts
        facts.log_prob_kind = min(kinds)
        facts.squashed_policies = [policy.name for policy in policies if policy.kind == "squashed" and len(kinds) > 1]
        facts.cameras = ["main"] if settings.obs == "rgb" else []
        manifest.intended = ["length"]  # Only a termination shortens a segment, and the return counts that.
        (info,) = simulator.tasks().values()
        with users_code(settings.env_id):
            info.instruction, info.reward_terms = (
                (settings.instruction or "").strip() or info.instruction,
                self._terms(),
            )
            for policy in policies:
                tries = [record(simulator, policy, 0, info.reward_terms or (), steps=TRIAL_STEPS) for _ in range(2)]
                require_sound(tries, info, settings.env_id, facts)
            if facts.cameras:
                simulator.frame()
        pool.map(
            [Job("a trial of the environment", _make, self._arguments)]
        )  # A worker lacks what a script registered.
        if settings.segment_length > simulator.horizon:
            raise PrefkitError(f"An episode has at most {simulator.horizon} steps. Lower --segment-length.")
        manifest.tasks[simulator.task] = info
        manifest.policies = {policy.name: PolicyInfo(description=policy.description) for policy in policies}
        return manifest

    def shard_work(self, manifest: Manifest, task: str) -> tuple[Callable[..., Shard], tuple[Any, ...]]:
        terms = manifest.tasks[task].reward_terms or ()
        return _shard, (self._arguments, self._policies, terms, manifest.facts, self._settings.seed)

    def queries(self, episodes: list[Episode], info: TaskInfo, count: int, rng: np.random.Generator) -> list[Segments]:
        length = self._settings.segment_length
        groups = [windows(episode, info, length, max(length // 2, 1)) for episode in episodes]
        if short := sum(not group for group in groups):
            notice(f"warning: {short} of {len(groups)} episodes were cut off before they had --segment-length steps.")
        return queries_by_episode([group for group in groups if group], count, rng)

    def _terms(self) -> list[str] | None:
        env = self.simulator.flat
        names = term_names(env.step(Draws(env, self._policies[0], 0)(env.reset(seed=0)[0]))[-1])
        if not names and self._settings.reasons != "none":
            raise PrefkitError(
                f"{self._settings.env_id} reports no terms of its reward, as reward_NAME in a step's info, so "
                "--reasons has none to name. Leave it out: pref-gen annotate --teacher aspects gives reasons later."
            )
        return [*names, OTHER_TERMS] if names else None


def _policies(settings: GymSettings, simulator: Gym) -> list[GymPolicy]:
    env, names = simulator.flat, list(dict.fromkeys(settings.policy or [RANDOM]))
    made: dict[str, GymPolicy] = {**read_checkpoints([n for n in names if n.startswith(SB3)], env, settings.env_id)}
    for name in [name for name in names if name not in (RANDOM, *made)]:
        if ":" not in name:
            raise PrefkitError(f"--policy should be {RANDOM}, module:callable or {SB3}FILE.zip, not {name!r}.")
        made[name] = Function(name, plain_kind(env), code_digest(name))
    made[RANDOM] = Random(plain_kind(env, list(made.values())))
    return list(dict.fromkeys(made[name] for name in names))


def _make(*arguments: Any) -> None:
    with closing(Gym(*arguments)) as simulator:
        simulator.require()


def _shard(
    arguments: tuple[str, Mapping[str, Any], int | None, int | None],
    policies: Sequence[GymPolicy],
    terms: Sequence[str],
    facts: Facts,
    seed: int,
    split: str,
    index: int,
    numbers: range,
) -> Shard:
    episodes, videos, frames = [], {}, list[Any]()
    with closing(Gym(*arguments)) as simulator, users_code(arguments[0]):
        watch = (lambda: frames.append(simulator.frame())) if facts.cameras else (lambda: None)
        for policy, start in turns(policies, numbers, seed, split, simulator.task):
            episodes.append(record(simulator, policy, start, terms, watch))
            if frames:
                videos[episodes[-1].episode_id] = encode_frames(frames, fps=facts.fps or USUAL_FPS)
                frames.clear()
    files = [encode_episodes(split, index, episodes, facts)]
    return Shard([*files, encode_videos(split, index, videos)] if videos else files)
