"""Training a policy for each task from a dataset."""

import itertools
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from data_cards.format.folders import label_config
from data_cards.format.records import Pair
from data_cards.store.reader import Dataset
from data_cards.store.scratch import held_episodes
from trainer import simulation
from trainer.core.columns import by_first_task, clipped, discrete_actions_of, fields_of, report_strays
from trainer.core.devices import data_device
from trainer.core.loop import save_tensors, seeded
from trainer.core.pretrained import remembering_sentences
from trainer.core.steps import held_bytes
from trainer.policies.contrastive import ContrastiveLearner
from trainer.policies.diagnostics import Diagnostics, Validation, diagnose
from trainer.policies.evaluation import success
from trainer.policies.experience import Experience, Preferences, shuffle_labels
from trainer.policies.iql import IQLLearner
from trainer.policies.learner import Learner
from trainer.policies.model import PolicySpec, as_policy
from trainer.policies.settings import TRUE_REWARD, PIQLSettings, PolicySettings
from trainer.policies.sft import SFTLearner
from trainer.policies.validation import validation_experience, watched_phases
from trainer.policies.verdicts import policy_warnings
from trainer.rewards.model import RewardModel, load_reward
from trainer.runs.curves import open_loop
from trainer.runs.folder import CLONE, WEIGHTS, Run, claim_folder, finish, weights_digest
from trainer.runs.labels import judge_of, scored_pairs
from trainer.runs.sources import Plan, file_hashes

LEARNERS: dict[str, type[Learner[Any]]] = {
    "sft": SFTLearner,
    "cpl": ContrastiveLearner,
    "ppl": ContrastiveLearner,
    "piql": IQLLearner,
}
_ARRAYS = ["observations", "rewards", "raw_actions", "policy_means", "policy_stds", "log_probs"]


def train_policy(plan: Plan[PolicySettings], kind: type[Learner[Any]], folder: Path, device: torch.device) -> Run:
    with remembering_sentences(folder) as save_sentences:
        return _train(plan, kind, folder, device, save_sentences)


def _train(
    plan: Plan[PolicySettings],
    kind: type[Learner[Any]],
    folder: Path,
    device: torch.device,
    save_sentences: Callable[[], None],
) -> Run:
    dataset, settings, pairs = plan.dataset, plan.settings, plan.pairs
    tasks, simulator = settings.tasks or (), dataset.manifest.facts.simulator
    if settings.eval_episodes and simulator:
        simulation.require(simulator.name, simulator.arguments)
    spec = PolicySpec(
        tasks=list(tasks),
        **by_first_task({task: fields_of(dataset.manifest.tasks[task]) for task in tasks}),
        unit_free=not dataset.manifest.facts.known_units,
        discrete_actions=discrete_actions_of(dataset.manifest.facts),
        simulator=simulator.name if simulator else "",
        simulator_settings=simulator.arguments if simulator else {},
    )
    model = _reward_model(settings)
    learners = [
        _learner(kind, dataset, task, [p for p in pairs if p.task == task], model, spec, settings, device)
        for task in tasks
    ]
    files = file_hashes(dataset, ["episodes", *([label_config(settings.labels)] if settings.labels else [])])
    if (reward := settings.given_reward) not in (None, TRUE_REWARD):
        files["reward"] = weights_digest(reward)
    with claim_folder(folder, settings, "policy", spec.model_dump(), files):
        save_sentences()
        loop = open_loop(folder, nn.ModuleList(learners), settings.seed, device)
        for task, learner in zip(tasks, learners, strict=True):
            for phase in watched_phases(learner, dataset, task):
                loop.fit(phase)
        loop.close()
        spec = spec.with_stds([learner.stored_stds() for learner in learners])
        by_task = dict(zip(tasks, learners, strict=True))
        found = {task: _diagnose(each, dataset, task) for task, each in by_task.items()}
        fell_back = [
            task for task, each in by_task.items() if each.may_fall_back and _taught_nothing(each, found[task])
        ]
        actors = [each.export(each.clone if task in fell_back else each.actor) for task, each in by_task.items()]
        clones = [each.export(each.clone) for each in learners]
        save_tensors(folder / WEIGHTS, nn.ModuleList(actors).state_dict())
        save_tensors(folder / CLONE, nn.ModuleList(clones).state_dict())
        cloned = as_policy(spec, clones) if settings.eval_cloning else None
        metrics = success(as_policy(spec, actors), settings.eval_episodes, settings.seed, cloned)
        if settings.labels:
            metrics |= {"labels": settings.labels, "judge": judge_of(dataset, settings.labels)}
        metrics["diagnostics"] = {task: asdict(found[task]) | {"fell_back": task in fell_back} for task in tasks}
        strays = (clipped(each.experience.clipped, task) for task, each in by_task.items())
        verdicts = (policy_warnings(task, found[task], metrics, fell_back=task in fell_back) for task in tasks)
        warnings = [*plan.warnings, *itertools.chain(*strays, *verdicts)]
        return finish(folder, metrics | ({"warnings": warnings} if warnings else {}), spec.model_dump())


def _learner(
    kind: type[Learner[Any]],
    dataset: Dataset,
    task: str,
    pairs: list[Pair],
    model: RewardModel | None,
    spec: PolicySpec,
    settings: PolicySettings,
    device: torch.device,
) -> Learner[Any]:
    split = next(split for split in dataset.splits if task in dataset.tasks(split))
    episodes = held_episodes(dataset.iter_episodes(split, tasks=[task], arrays=_ARRAYS))
    place = data_device(device, held_bytes(episodes))
    experience = Experience(episodes, place, unit_free=spec.unit_free, facts=dataset.manifest.facts)
    if spec.unit_free:
        report_strays(experience.observations.cpu().numpy(), spec.of(task).observation_fields, task)
    preferences, rewards = None, None
    if pairs:
        pairs = shuffle_labels(pairs, settings.seed) if settings.shuffle_labels else pairs
        summed = getattr(settings, "lengths", None) == "sum"
        preferences = Preferences(pairs, experience.steps, dense=settings.comparisons == "dense", summed=summed)
    else:
        rewards = _rewards(model, dataset, split, task, experience)
    with seeded(settings.seed, device):
        learner = kind(experience, preferences, rewards, settings).to(device)
    if isinstance(learner, IQLLearner) and rewards is not None and any(episode.terminated for episode in episodes):
        if model and learner.settings.prefer is not None:
            rewards = _rewards(model._plain(), dataset, split, task, experience)
        learner.value_endings(model.ending_worths(task) if model else {"unflagged": 0}, rewards)
    return learner


def _diagnose(learner: Learner[Any], dataset: Dataset, task: str) -> Diagnostics:
    experience, labels, validation = learner.experience, learner.settings.labels, None
    pairs = scored_pairs(dataset, "validation", labels, [task]) if labels and "validation" in dataset.splits else []
    if pairs := [pair for pair in pairs if pair.label != 0.5]:
        held = validation_experience(learner, dataset, pairs)
        validation = Validation(held, Preferences(pairs, held.steps, dense=False))
    found = diagnose(learner.actor, learner.clone, learner.stds(), experience, learner.preferences, validation)
    return replace(found, relevance=learner.relevance)


def _taught_nothing(learner: Learner[Any], found: Diagnostics) -> bool:
    return bool(found.at_chance or (learner.require_preferences().labels == 0.5).all())


def _reward_model(settings: PolicySettings) -> RewardModel | None:
    if not isinstance(settings, PIQLSettings) or settings.reward is None or settings.reward == TRUE_REWARD:
        return None
    model = load_reward(settings.reward)
    return model if settings.prefer is None else model.preferring(settings.prefer, settings.prefer_weight)


def _rewards(model: RewardModel | None, dataset: Dataset, split: str, task: str, experience: Experience) -> Tensor:
    if model is None:
        return experience.steps.column("rewards")
    relabelled = model.step_rewards(dataset, task, split=split)
    return experience.steps.column("rewards", lambda episode: relabelled[episode.episode_id])
