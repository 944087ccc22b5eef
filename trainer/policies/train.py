"""Training a policy for each task from a dataset."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from data_cards.console import notice
from data_cards.errors import PrefkitError
from data_cards.names import DEFAULT_LABELS, known_tasks, label_config
from data_cards.reader import Dataset
from data_cards.records import Pair
from trainer import simulation
from trainer.evaluation import success
from trainer.fields import by_first_task, fields_of
from trainer.gpu import data_device
from trainer.loop import Loop, save_tensors, seeded
from trainer.memory import require_room
from trainer.needs import Needs, choose_dataset, has_column
from trainer.policies.experience import Experience, Preferences, shuffle_labels
from trainer.policies.learners import Learner
from trainer.policies.model import PolicySpec, as_policy
from trainer.policies.settings import CPLSettings, PIQLSettings, PolicySettings, PPLSettings
from trainer.rewards.model import load_reward
from trainer.runs import WEIGHTS, Run, claim_folder, finish, is_unit_free, weights_digest
from trainer.scaling import report_strays
from trainer.sources import file_hashes, lasting_name, tie_warnings, training_pairs, training_tasks
from trainer.steps import held_bytes

_TRUE_REWARD = "true"
_ARRAYS = ["observations", "rewards", "raw_actions", "policy_means", "policy_stds", "log_probs"]
_SIMULATOR_SETTINGS = ("disturbance",)


def train_policy(settings: PolicySettings, folder: Path, device: torch.device) -> Run:
    dataset, settings = _resolve(settings)
    tasks, generator = settings.tasks or (), dataset.manifest.generator
    pairs = training_pairs(dataset, settings.labels, tasks) if settings.labels else []
    _require_room(settings, pairs, device)
    for warning in (warnings := tie_warnings(pairs, settings.labels or "")):
        notice(f"warning: {warning}")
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
    if (reward := _given_reward(settings)) not in (None, _TRUE_REWARD):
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
        return finish(folder, metrics | ({"warnings": warnings} if warnings else {}), spec.model_dump())


def _given_reward(settings: PolicySettings) -> str | None:
    return settings.reward if isinstance(settings, PIQLSettings) else None


def _needs(settings: PolicySettings) -> Needs:
    if reward := _given_reward(settings):
        return Needs(rewards=reward == _TRUE_REWARD)
    labels = (settings.labels,) if settings.labels else ("regret", DEFAULT_LABELS)
    # PPL takes a named dataset that has no log-probs, but does not choose one.
    wanted = ("true",) if settings.data else ("true", None)
    return Needs(labels, log_probs=isinstance(settings, PPLSettings) and settings.policy_labels in wanted)


def _resolve(settings: PolicySettings) -> tuple[Dataset, PolicySettings]:
    """Open the dataset, and fill in the settings that depend on it."""
    needs = _needs(settings)
    dataset, source = choose_dataset(settings.data, needs, settings.tasks)
    chosen: dict[str, Any] = {"data": source}
    if reward := _given_reward(settings):
        if settings.labels or settings.shuffle_labels or settings.comparisons:
            raise PrefkitError("With --reward no preferences are read. Leave out the flags that choose them.")
        chosen["reward"] = reward if reward == _TRUE_REWARD else lasting_name(reward)
        # A given reward needs no preferences, so a held-out task will do.
        chosen["tasks"] = known_tasks(settings.tasks or training_tasks(dataset, None), dataset.tasks())
        return dataset, settings.model_copy(update=chosen)
    chosen["labels"] = needs.label_set(dataset)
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
        chosen["policy_labels"] = "true" if has_column(dataset, "log_probs", chosen["tasks"]) else "deterministic"
        if chosen["policy_labels"] == "deterministic":
            notice(
                f"{dataset.root} has no log-probs, so PPL uses deterministic pseudo-labels. "
                "--policy-labels estimated would clone each behaviour policy instead."
            )
    return dataset, settings.model_copy(update=chosen)


def _require_room(settings: PolicySettings, pairs: list[Pair], device: torch.device) -> None:
    rows, comparisons = getattr(settings, "batch_size", 0), 0
    if isinstance(settings, CPLSettings):
        comparisons = 2 * rows**2 if settings.comparisons == "dense" else 0
        rows *= 2 * max(pair.length for pair in pairs)
    networks = len(settings.tasks or ()) * (8 if isinstance(settings, PIQLSettings) else 2)
    require_room(device, networks, settings.hidden_size, rows, comparisons)


def _usual_lambda(dataset: Dataset) -> float:
    """A high λ pushes the policy past the winners, away from the losers.

    That helps where even the winners are biased, and harms where they are already experts.
    """
    generator = dataset.manifest.generator
    behavior = generator.settings.get("behavior") or ("own" if generator.settings.get("policy") else "mixed")
    if generator.name != "metaworld" or behavior == "own":
        return 0.5
    return 0.1 if behavior == "mixed" and not generator.settings.get("online") else 0.9


def _learner(
    dataset: Dataset, task: str, pairs: list[Pair], spec: PolicySpec, settings: PolicySettings, device: torch.device
) -> Learner:
    split = next(split for split in dataset.splits if task in dataset.tasks(split))
    episodes = dataset.episodes(split, tasks=[task], arrays=_ARRAYS)
    experience = Experience(episodes, data_device(device, held_bytes(episodes)), unit_free=spec.unit_free)
    if spec.unit_free:
        stored = torch.cat([experience.observations, experience.steps.column("actions")], dim=1)
        report_strays(stored.cpu().numpy(), spec.of(task).observation_fields + spec.of(task).action_fields, task)
    preferences, rewards = None, None
    if pairs:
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
