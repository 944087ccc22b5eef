"""Training a policy for each task from a dataset."""

import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from data_cards.console import notice
from data_cards.errors import PrefkitError
from data_cards.names import DEFAULT_LABELS, known_tasks, label_config
from data_cards.reader import Dataset
from trainer import simulation
from trainer.evaluation import success
from trainer.gpu import data_device
from trainer.loop import Loop, save_tensors, seeded
from trainer.policies.experience import Experience, Preferences, shuffle_labels
from trainer.policies.learners import Learner
from trainer.policies.model import PolicySpec, as_policy
from trainer.policies.settings import CPLSettings, PIQLSettings, PolicySettings, PPLSettings
from trainer.rewards.model import load_reward
from trainer.runs import WEIGHTS, Run, claim_folder, finish
from trainer.sources import choose_dataset, file_hashes, lasting_name, training_pairs, training_tasks
from trainer.steps import held_bytes

_TRUE_REWARD = "true"
_ARRAYS = ["observations", "rewards", "raw_actions", "policy_means", "policy_stds", "log_probs"]
_SIMULATOR_SETTINGS = ("disturbance",)


def train_policy(settings: PolicySettings, folder: Path, device: torch.device) -> Run:
    dataset, settings = _resolve(settings)
    tasks = settings.tasks or ()
    if settings.eval_episodes:
        simulation.require(dataset.manifest.generator.name)
    learners = [_learner(dataset, task, settings, device) for task in tasks]
    info, generator = dataset.manifest.tasks[tasks[0]], dataset.manifest.generator
    for task in tasks:
        other = dataset.manifest.tasks[task]
        if (other.observation_fields, other.action_fields) != (info.observation_fields, info.action_fields):
            raise PrefkitError(f"{tasks[0]} and {task} have different fields. Train them apart, with --tasks.")
    spec = PolicySpec(
        tasks=list(tasks),
        observation_fields=info.observation_fields,
        action_fields=info.action_fields,
        stds=[learner.std for learner in learners],
        simulator=generator.name,
        simulator_settings={key: generator.settings[key] for key in _SIMULATOR_SETTINGS if key in generator.settings},
    )
    files = file_hashes(dataset, ["episodes", *([label_config(settings.labels)] if settings.labels else [])])
    if (reward := _given_reward(settings)) not in (None, _TRUE_REWARD):
        files["reward"] = hashlib.sha256(Path(reward, WEIGHTS).read_bytes()).hexdigest()
    with claim_folder(folder, settings, "policy", spec.model_dump(), files):
        loop = Loop(folder, nn.ModuleList(learners), settings.seed, device)
        for task, learner in zip(tasks, learners, strict=True):
            for phase in learner.phases(task):
                loop.fit(phase)
        loop.close()
        actors = [learner.actor for learner in learners]
        save_tensors(folder / WEIGHTS, nn.ModuleList(actors).state_dict())
        cloned = as_policy(spec, (learner.clone for learner in learners)) if settings.eval_cloning else None
        return finish(folder, success(as_policy(spec, actors), settings.eval_episodes, settings.seed, cloned))


def _given_reward(settings: PolicySettings) -> str | None:
    return settings.reward if isinstance(settings, PIQLSettings) else None


def _has_log_probs(dataset: Dataset, tasks: Collection[str] | None = None) -> bool:
    episodes = dataset.iter_episodes("train", tasks=tasks, arrays=["log_probs"])
    return "train" in dataset.splits and all(episode.log_probs is not None for episode in episodes)


def _resolve(settings: PolicySettings) -> tuple[Dataset, PolicySettings]:
    """Open the dataset, and fill in the settings that depend on it."""
    dataset, source = choose_dataset(settings.data, _has_log_probs, "with log-probs", "pref-gen metaworld")
    chosen: dict[str, Any] = {"data": source}
    if reward := _given_reward(settings):
        if settings.labels or settings.shuffle_labels or settings.comparisons:
            raise PrefkitError("With --reward no preferences are read. Leave out the flags that choose them.")
        chosen["reward"] = reward if reward == _TRUE_REWARD else lasting_name(reward)
        # A given reward needs no preferences, so a held-out task will do.
        chosen["tasks"] = known_tasks(settings.tasks or training_tasks(dataset, None), dataset.tasks())
        return dataset, settings.model_copy(update=chosen)
    chosen["labels"] = dataset.label_set(
        settings.labels or ("regret" if "regret" in dataset.label_sets else DEFAULT_LABELS)
    )
    chosen["tasks"] = training_tasks(dataset, settings.tasks, chosen["labels"])
    dense = dataset.manifest.label_sets[chosen["labels"]].dense
    if settings.comparisons == "dense" and not dense:
        raise PrefkitError(
            f"The label set {chosen['labels']!r} holds for its own pairs only. Use --comparisons sparse."
        )
    chosen["comparisons"] = settings.comparisons or ("dense" if dense else "sparse")
    if isinstance(settings, CPLSettings) and settings.lambda_loser is None:
        chosen["lambda_loser"] = _usual_lambda(dataset)
    if isinstance(settings, PPLSettings) and settings.policy_labels is None:
        chosen["policy_labels"] = "true" if _has_log_probs(dataset, chosen["tasks"]) else "deterministic"
        if chosen["policy_labels"] == "deterministic":
            notice(
                f"{dataset.root} has no log-probs, so PPL uses deterministic pseudo-labels. "
                "--policy-labels estimated would clone each behaviour policy instead."
            )
    return dataset, settings.model_copy(update=chosen)


def _usual_lambda(dataset: Dataset) -> float:
    """A high λ pushes the policy past the winners, away from the losers.

    That helps where even the winners are biased, and harms where they are already experts.
    """
    generator = dataset.manifest.generator
    behavior = generator.settings.get("behavior") or ("own" if generator.settings.get("policy") else "mixed")
    if generator.name != "metaworld" or behavior == "own":
        return 0.5
    return 0.1 if behavior == "mixed" and not generator.settings.get("online") else 0.9


def _learner(dataset: Dataset, task: str, settings: PolicySettings, device: torch.device) -> Learner:
    split = next(split for split in dataset.splits if task in dataset.tasks(split))
    episodes = dataset.episodes(split, tasks=[task], arrays=_ARRAYS)
    experience = Experience(episodes, data_device(device, held_bytes(episodes)))
    preferences, rewards = None, None
    if settings.labels:
        pairs = training_pairs(dataset, settings.labels, [task])
        pairs = shuffle_labels(pairs, settings.seed) if settings.shuffle_labels else pairs
        preferences = Preferences(pairs, experience.steps, dense=settings.comparisons == "dense")
    elif reward := _given_reward(settings):
        rewards = _rewards(reward, dataset, split, task, experience)
    with seeded(settings.seed, device):
        return Learner(experience, preferences, rewards, settings).to(device)


def _rewards(reward: str, dataset: Dataset, split: str, task: str, experience: Experience) -> Tensor:
    if reward == _TRUE_REWARD:
        return experience.steps.column("rewards")
    relabelled = load_reward(reward).step_rewards(dataset, task, split=split)
    return experience.steps.column("rewards", lambda episode: relabelled[episode.episode_id])
