"""``pref-gen gym``: a dataset from a Gymnasium environment, labelled by its returns."""

import json
import os
from typing import Any, Unpack

import numpy as np

from annotators.pairs import queries_by_episode, windows
from annotators.segments import Segments
from annotators.teachers.reasons import reason_annotator
from data_cards import Dataset, Episode, Manifest, PrefkitError, TaskInfo
from data_cards.base.console import notice
from data_cards.base.plugins import module_digest
from data_cards.format.facts import SimulatorInfo
from datagen.generate import Options, generate, new_manifest
from datagen.gym.checkpoints import Checkpoint, read_checkpoints
from datagen.gym.simulator import FlatEnv, Gym, with_names, with_paths
from datagen.policies import BehaviorPolicy, RandomPolicy, UserPolicy
from datagen.recipes import ReturnRecipe, users_code
from datagen.settings import RANDOM, SB3, GymSettings
from datagen.workers import Job, Pool


def generate_gym(
    settings: GymSettings, out: str | os.PathLike[str] = "data/gym", **options: Unpack[Options]
) -> Dataset:
    """Generate a dataset from a Gymnasium environment in ``out``, or finish the one that an interrupted call began."""
    return generate(_Recipe(settings), out, **options)


class _Recipe(ReturnRecipe):
    settings: GymSettings
    simulator: Gym

    def __init__(self, settings: GymSettings) -> None:
        arguments = {
            "env_id": settings.env_id,
            "env_kwargs": with_paths(settings.arguments),  # A cluster's nodes do not know what a name stands for.
            "episode_length": settings.episode_length,
            "cameras": True,
        }
        super().__init__(settings, SimulatorInfo(name="gym", title=settings.env_id, arguments=arguments))
        self._policies, self.reasons = _policies(settings, self.simulator.flat), reason_annotator(settings)
        self.typed = settings.command("pref-gen gym")
        self.plugins = [policy.name for policy in self._policies if isinstance(policy, UserPolicy)]
        self.digests = {policy.name: policy.digest for policy in self._policies if isinstance(policy, Checkpoint)}
        if module := settings.env_id.rpartition(":")[0]:
            self.digests[settings.env_id] = module_digest(module, type(self.simulator.flat.unwrapped).__module__)

    def manifest(self, pool: Pool) -> Manifest:
        settings, simulator, policies = self.settings, self.simulator, self._policies
        public: dict[str, Any] = {"policy": [policy.name for policy in policies] if settings.policy else []}
        if (named := with_names(settings.arguments)) != settings.arguments:
            public["env_kwargs"] = json.dumps(named)
        manifest = new_manifest("gym", settings.model_copy(update=public), simulator)
        kinds, facts = {policy.kind for policy in policies}, manifest.facts
        facts.log_prob_kind = min(kinds)
        facts.squashed_policies = [policy.name for policy in policies if policy.kind == "squashed" and len(kinds) > 1]
        facts.cameras = ["main", *facts.cameras] if settings.obs == "rgb" else facts.cameras
        manifest.intended = ["length"]  # Only a termination shortens a segment, and the return counts that.
        with users_code(settings.env_id):
            self.source.arguments["terms"] = simulator.find_terms(policies[0])
            if settings.reasons != "none" and not simulator.terms:
                raise PrefkitError(
                    f"{settings.env_id} reports no terms of its reward, as reward_NAME in a step's info, so "
                    "--reasons has none to name. Leave it out: pref-gen annotate --teacher aspects gives reasons later."
                )
            info = simulator.tasks()[simulator.task]
            info.instruction = (settings.instruction or "").strip() or info.instruction
            self.add_task(manifest, simulator.task, info, policies)
        if settings.segment_length > simulator.horizon:
            raise PrefkitError(f"An episode has at most {simulator.horizon} steps. Lower --segment-length.")
        pool.map([Job("a trial of the environment", _make, (self.source,))])  # Workers lack what a script registered.
        return manifest

    def queries(
        self, episodes: list[Episode], info: TaskInfo, split: str, count: int, rng: np.random.Generator
    ) -> list[Segments]:
        length = self.settings.segment_length
        groups = [windows(episode, info, length, max(length // 2, 1)) for episode in episodes]
        if short := sum(not group for group in groups):
            notice(f"warning: {short} of {len(groups)} episodes were cut off before they had --segment-length steps.")
        return queries_by_episode([group for group in groups if group], count, rng)


def _policies(settings: GymSettings, env: FlatEnv) -> list[BehaviorPolicy]:
    names, kind = settings.policy or [RANDOM], "categorical" if env.actions.sizes else "gaussian"
    made: dict[str, BehaviorPolicy] = {}
    made |= read_checkpoints([name for name in names if name.startswith(SB3)], env, settings.env_id)
    for name in [name for name in names if name not in (RANDOM, *made)]:
        if ":" not in name:
            raise PrefkitError(f"--policy should be {RANDOM}, module:callable or {SB3}FILE.zip, not {name!r}.")
        made[name] = UserPolicy(name, kind, nested=True)
    all_squashed = {policy.kind for policy in made.values()} == {"squashed"}  # A dataset has one kind where it can.
    made[RANDOM] = RandomPolicy(RANDOM, "squashed" if all_squashed else kind)
    return list(dict.fromkeys(made[name] for name in names))


def _make(source: SimulatorInfo) -> None:
    Gym(**source.arguments).flat.close()
