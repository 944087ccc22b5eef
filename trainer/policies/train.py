"""Training a policy for each task from a dataset."""

import itertools
from pathlib import Path

import torch
from torch import Tensor, nn

from data_cards.names import label_config
from data_cards.reader import Dataset
from data_cards.records import Pair
from trainer import simulation
from trainer.evaluation import success
from trainer.fields import by_first_task, fields_of
from trainer.gpu import data_device
from trainer.loop import Loop, save_tensors, seeded
from trainer.policies.experience import Experience, Preferences, shuffle_labels
from trainer.policies.learners import Learner
from trainer.policies.model import PolicySpec, as_policy
from trainer.policies.plan import TRUE_REWARD, given_reward
from trainer.policies.settings import PolicySettings
from trainer.rewards.model import load_reward
from trainer.runs import WEIGHTS, Run, claim_folder, finish, is_unit_free, weights_digest
from trainer.scaling import clipped, report_strays
from trainer.sources import Plan, file_hashes
from trainer.steps import held_bytes

_ARRAYS = ["observations", "rewards", "raw_actions", "policy_means", "policy_stds", "log_probs"]
_SIMULATOR_SETTINGS = ("disturbance",)


def train_policy(plan: Plan[PolicySettings], folder: Path, device: torch.device) -> Run:
    dataset, settings, pairs = plan.dataset, plan.settings, plan.pairs
    tasks, generator = settings.tasks or (), dataset.manifest.generator
    if settings.eval_episodes:
        simulation.require(generator.name)
    spec = PolicySpec(
        tasks=list(tasks),
        **by_first_task({task: fields_of(dataset.manifest.tasks[task]) for task in tasks}),
        unit_free=is_unit_free(folder, dataset),
        simulator=generator.name,
        simulator_settings={key: generator.settings[key] for key in _SIMULATOR_SETTINGS if key in generator.settings},
    )
    learners = [_learner(dataset, task, [p for p in pairs if p.task == task], spec, settings, device) for task in tasks]
    files = file_hashes(dataset, ["episodes", *([label_config(settings.labels)] if settings.labels else [])])
    if (reward := given_reward(settings)) not in (None, TRUE_REWARD):
        files["reward"] = weights_digest(reward)
    with claim_folder(folder, settings, "policy", spec.model_dump(), files):
        loop = Loop(folder, nn.ModuleList(learners), settings.seed, device)
        for task, learner in zip(tasks, learners, strict=True):
            for phase in learner.phases(task):
                loop.fit(phase)
        loop.close()
        spec = spec.with_stds([learner.stored_stds() for learner in learners])
        actors = [learner.export(learner.actor) for learner in learners]
        save_tensors(folder / WEIGHTS, nn.ModuleList(actors).state_dict())
        cloned = as_policy(spec, (each.export(each.clone) for each in learners)) if settings.eval_cloning else None
        metrics = success(as_policy(spec, actors), settings.eval_episodes, settings.seed, cloned)
        strays = (clipped(each.experience.clipped, task) for task, each in zip(tasks, learners, strict=True))
        warnings = [*plan.warnings, *itertools.chain(*strays)]
        return finish(folder, metrics | ({"warnings": warnings} if warnings else {}), spec.model_dump())


def _learner(
    dataset: Dataset, task: str, pairs: list[Pair], spec: PolicySpec, settings: PolicySettings, device: torch.device
) -> Learner:
    split = next(split for split in dataset.splits if task in dataset.tasks(split))
    episodes = dataset.episodes(split, tasks=[task], arrays=_ARRAYS)
    experience = Experience(episodes, data_device(device, held_bytes(episodes)), unit_free=spec.unit_free)
    if spec.unit_free:
        report_strays(experience.observations.cpu().numpy(), spec.of(task).observation_fields, task)
    preferences, rewards = None, None
    if pairs:
        pairs = shuffle_labels(pairs, settings.seed) if settings.shuffle_labels else pairs
        preferences = Preferences(pairs, experience.steps, dense=settings.comparisons == "dense")
    elif reward := given_reward(settings):
        rewards = _rewards(reward, dataset, split, task, experience)
    with seeded(settings.seed, device):
        return Learner(experience, preferences, rewards, settings).to(device)


def _rewards(reward: str, dataset: Dataset, split: str, task: str, experience: Experience) -> Tensor:
    if reward == TRUE_REWARD:
        return experience.steps.column("rewards")
    relabelled = load_reward(reward).step_rewards(dataset, task, split=split)
    return experience.steps.column("rewards", lambda episode: relabelled[episode.episode_id])
