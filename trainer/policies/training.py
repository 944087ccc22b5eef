"""The training of a policy for each task of a dataset."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from data_cards.base.errors import PrefkitError
from data_cards.base.seeds import random_stream
from data_cards.format.folders import label_config
from data_cards.format.records import Pair
from data_cards.store.reader import Dataset
from data_cards.store.scratch import held_episodes
from trainer.core.inputs import model_fields
from trainer.core.loop import Phase, save_tensors, seeded
from trainer.core.networks import clipped, report_strays
from trainer.core.pretrained import remembering_sentences
from trainer.core.steps import PairSampler
from trainer.policies.actors import PolicySpec, UserActor, looks_trained
from trainer.policies.diagnostics import Validation, diagnose
from trainer.policies.experience import read_experience
from trainer.policies.learner import Learner
from trainer.policies.plan import policy_columns
from trainer.policies.policy import as_policy, trust
from trainer.policies.settings import TRUE_REWARD, PolicySettings
from trainer.rewards.plan import camera_fields, stored_size
from trainer.runs.curves import ACCURACY, LOSS, open_loop, validation_pairs
from trainer.runs.folder import CLONE, WEIGHTS, Run, claim_folder, finish, weights_digest
from trainer.runs.sources import Plan, file_hashes, judge_of

if TYPE_CHECKING:
    from datagen.workers import Pool

_ARRAYS = ["observations", "rewards", "raw_actions", "policy_means", "policy_stds", "log_probs"]
_CURVE_PAIRS = 512
_FITTED_ROWS, _UNTRAINED_ERROR = 512, 0.9
_TRIAL_ROWS = 13
"""Unlike any other axis, so that a shape cannot be right by chance."""


def train_policy(plan: Plan[PolicySettings], folder: Path, device: torch.device) -> Run:
    dataset, settings, spec = plan.dataset, plan.settings, _spec(plan)
    pool = None
    if settings.eval_episodes and spec.simulator:
        from trainer.policies.evaluation import simulator_pool  # Without a simulator, training needs no Gymnasium.

        try:  # Refused now, and not after training. Workers start only once they are needed.
            pool = simulator_pool(spec)
        except PrefkitError as error:
            raise PrefkitError(f"{error}\nOr train without measuring success: add --eval-episodes 0.") from None
    labels = [label_config(settings.labels)] if settings.labels else []
    files = file_hashes(dataset, ["episodes", *labels, *spec.video_configs(dataset)])
    with remembering_sentences(folder) as save_sentences, pool or nullcontext():
        learners, phases = zip(*(_begin(plan, spec, task, device) for task in spec.tasks), strict=True)
        if (reward := settings.given_reward) not in (None, TRUE_REWARD):
            files["reward"] = weights_digest(reward)
        with claim_folder(folder, settings, "policy", spec.model_dump(), files):
            save_sentences()
            loop = open_loop(folder, nn.ModuleList(learners), settings.seed, device)
            for phase in itertools.chain(*phases):
                loop.fit(phase)
            loop.close()
            spec = spec.with_stds([learner.stored_stds(learner.stds()) for learner in learners])
            return _finish(plan, spec, learners, folder, pool)


def _spec(plan: Plan[PolicySettings]) -> PolicySpec:
    dataset, settings = plan.dataset, plan.settings
    tasks, simulator = settings.tasks or (), dataset.manifest.facts.simulator
    columns = {task: {"observation_columns": policy_columns(dataset, task, settings)} for task in tasks}
    return PolicySpec(
        tasks=list(tasks),
        **model_fields(dataset.manifest, columns),
        **camera_fields(dataset, settings),
        camera_sizes={camera: stored_size(dataset, camera) for camera in settings.cameras or ()},
        **settings.model_dump(include={"hidden_size", "chunk"}),
        network=settings.network,
        simulator=simulator.name if simulator else "",
        simulator_settings=simulator.arguments if simulator else {},
    )


def _begin(
    plan: Plan[PolicySettings], spec: PolicySpec, task: str, device: torch.device
) -> tuple[Learner, Iterator[Phase]]:
    dataset, settings = plan.dataset, plan.settings
    split = next(split for split in dataset.splits if task in dataset.tasks(split))
    episodes = held_episodes(dataset.iter_episodes(split, tasks=[task], arrays=_ARRAYS))
    experience = read_experience(dataset, split, episodes, own_spec := spec.of(task), device)
    if spec.unit_free:
        fields = [own_spec.observation_fields[column] for column in own_spec.columns]
        report_strays(experience.observed.cpu().numpy(), fields, task)
    with seeded(settings.seed, device):
        own_network = {"network": settings.network_source, "clones": settings.cloning_steps > 0}
        learner = Learner(
            task, spec, experience, selects=settings.selects(dataset), frozen=settings.freeze, **own_network
        )
        if isinstance(learner.clone, UserActor):
            _check_network(learner.clone, learner, settings, dataset.manifest.facts.frame_stride or 1)
        if pairs := [pair for pair in plan.pairs if pair.task == task]:
            pairs = _shuffled(pairs, settings.seed) if settings.shuffle_labels else pairs
            summed = getattr(settings, "lengths", None) == "sum"
            learner.pairs = PairSampler(pairs, experience.steps, dense=settings.comparisons == "dense", summed=summed)
        own = settings.phases(learner, dataset)
    own = learner.stopping(own, f"{task} {settings.method}", settings.steps, settings.stop_shares)
    return learner.to(device), _watched(learner, own, dataset, settings)


def _check_network(actor: UserActor, learner: Learner, settings: PolicySettings, stride: int) -> None:
    experience = learner.experience
    rows = torch.linspace(0, len(experience.rows) - 1, _TRIAL_ROWS, device=experience.device).long()
    *inputs, samples = (each.to(experience.device) for each in experience.batch(actor, rows))
    actor.check(dict(zip(experience.inputs, inputs, strict=True)), samples)
    if actor.history > 1 and actor.spec.sees_frames and stride > 1:
        raise PrefkitError(
            f"This dataset repeats each frame for {stride} steps, so a history of frames would look different in a "
            "rollout. Give the network a history of 1, or generate the data without --frame-stride."
        )
    if settings._presumed_trained:
        rows = experience.rows[:: len(experience.rows) // _FITTED_ROWS + 1]
        errors = experience.mean_actions(actor, rows) - experience.samples[rows]
        if errors.square().mean() > _UNTRAINED_ERROR * experience.samples[rows].var(0, correction=0).mean():
            raise PrefkitError(
                "The network predicts the dataset's actions no better than their mean does, so it may be untrained. "
                "To clone the dataset first, pass cloning_steps=2000. To start from it as it is, pass cloning_steps=0."
            )
    if "cloning_steps" not in settings.model_fields_set and looks_trained(settings.network_source, actor.spec):
        raise PrefkitError(
            f"{settings.network} seems to be trained, as its weights are the same for every seed. To start from "
            f"them, add --cloning-steps 0. To clone the dataset first, add --cloning-steps {settings.cloning_steps}."
        )


def _shuffled(pairs: Sequence[Pair], seed: int) -> list[Pair]:
    """The same pairs, each with the label and scores of another."""
    sources = (pairs[index] for index in random_stream(seed, "shuffle").permutation(len(pairs)))
    return [
        replace(pair, label=source.label, score_a=source.score_a, score_b=source.score_b)
        for pair, source in zip(pairs, sources, strict=True)
    ]


def _watched(learner: Learner, own: Iterable[Phase], dataset: Dataset, settings: PolicySettings) -> Iterator[Phase]:
    """Cloning, which measures its validation loss; and then the method's ``own``, whose last measures its accuracy."""
    pairs = validation_pairs(dataset, settings.labels, [learner.task], _CURVE_PAIRS) if settings.labels else []
    held = cache(partial(Validation, learner, dataset, pairs))
    for phase in learner.phases(settings.cloning_steps, own, settings.encoder_steps):
        if pairs and phase.module is learner.clone:
            yield replace(phase, measure=lambda: {LOSS: held().cloning_loss()})
        elif phase.name == f"{learner.task} {settings.method}" and any(pair.label != 0.5 for pair in pairs):
            yield replace(phase, measure=lambda: {ACCURACY: held().policy_accuracy()})
        else:
            yield phase


def _select(learner: Learner, spec: PolicySpec, settings: PolicySettings, pool: "Pool") -> dict[str, Any]:
    """Choose by rollouts. The choice becomes the learner's ``actor``."""
    from trainer.policies.evaluation import THE_CLONE, select

    own = spec.model_copy(update={"tasks": [learner.task]})
    actors = learner.candidates | {THE_CLONE: learner.clone}
    policies = {name: as_policy(own, [learner.export(actor)]) for name, actor in actors.items()}
    found = select(policies, pool, settings.seed, settings.select_episodes)
    learner.actor = actors[found["chosen"]]
    return found


def _finish(
    plan: Plan[PolicySettings], spec: PolicySpec, learners: Sequence[Learner], folder: Path, pool: "Pool | None"
) -> Run:
    dataset, settings, warnings = plan.dataset, plan.settings, list(plan.warnings)
    found, chosen, actors = {}, {}, []
    for learner in learners:
        task, default = learner.task, learner.actor
        found[task] = diagnose(learner, dataset, settings.labels)
        found[task].fell_back = settings.falls_back(found[task].at_chance)
        if pool and learner.selects and not found[task].fell_back:
            chosen[task] = _select(learner, spec, settings, pool)
        if learner.actor is not default:
            found[task] = diagnose(learner, dataset, settings.labels)
        actors.append(learner.export(learner.clone if found[task].fell_back else learner.actor))
    clones = [each.export(each.clone) for each in learners]
    save_tensors(folder / WEIGHTS, nn.ModuleList(actors).state_dict())
    save_tensors(folder / CLONE, nn.ModuleList(clones).state_dict())
    if spec.network in settings.plugins:
        trust(folder, spec)
    metrics: dict[str, Any] = {"success": {}, "interval": {}, "episodes": 0}
    if pool:
        from trainer.policies.evaluation import success

        cloned = as_policy(spec, clones) if settings.eval_cloning else None
        metrics = success(as_policy(spec, actors), settings.eval_episodes, settings.seed, pool, cloned)
    if chosen:
        metrics["selection"] = chosen
    if settings.labels:
        metrics |= {"labels": settings.labels, "judge": judge_of(dataset, settings.labels)}
    metrics["diagnostics"] = {task: asdict(each) for task, each in found.items()}
    for learner in learners:
        warnings += clipped(learner.experience.clipped, learner.task)
        warnings += found[learner.task].warnings(learner.task, metrics)
    return finish(folder, metrics | ({"warnings": warnings} if warnings else {}), spec.model_dump())
