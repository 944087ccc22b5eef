"""Training a reward model on a dataset."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from data_cards.base.errors import PrefkitError
from data_cards.format.folders import DEFAULT_LABELS, label_config
from data_cards.format.records import Episode, Pair
from data_cards.store.reader import Dataset
from trainer.core.fields import by_first_task, discrete_actions_of, fields_of
from trainer.core.loop import save_tensors, seeded
from trainer.core.sentences import check_readable, embed_sentences, remembering_sentences
from trainer.rewards.accuracy import accuracy, reward_metrics, unscored_tasks
from trainer.rewards.batches import random_directions
from trainer.rewards.endings import comparisons, ending_worths
from trainer.rewards.features import encoder_digest, frame_features
from trainer.rewards.frames import Frames
from trainer.rewards.inputs import joined_size, observation_columns, view_sizes
from trainer.rewards.losses import RewardLoss
from trainer.rewards.model import RewardModel
from trainer.rewards.phases import reward_phases
from trainer.rewards.plan import is_explained, reads_out_reasons
from trainer.rewards.reading import known_reasons
from trainer.rewards.readouts import measure_spreads, reason_directions
from trainer.rewards.settings import (
    ReasonedSettings,
    RewardSettings,
)
from trainer.rewards.spec import RewardSpec
from trainer.rewards.validation import watched
from trainer.runs.curves import open_loop
from trainer.runs.folder import WEIGHTS, Run, claim_folder, finish, is_unit_free
from trainer.runs.sources import Plan, file_hashes

_PIXEL_EPISODES = 16
"""Those from which the range of a pixel model's rewards is taken."""


def train_reward(plan: Plan[RewardSettings], loss: RewardLoss, folder: Path, device: torch.device) -> Run:
    with remembering_sentences(folder) as save_sentences:
        return _train(plan, loss, folder, device, save_sentences)


def _train(
    plan: Plan[RewardSettings], loss: RewardLoss, folder: Path, device: torch.device, save_sentences: Callable[[], None]
) -> Run:
    dataset, settings, pairs = plan.dataset, plan.settings, plan.pairs
    tasks, labels, inputs = settings.tasks or (), settings.labels or DEFAULT_LABELS, settings.inputs or ()
    separate = settings.model_for_each_task
    cameras, encoder = settings.cameras or (None,), settings.image_encoder
    sizes = view_sizes(dataset, cameras, settings.image_size) if "pixels" in inputs and not encoder else None
    size = joined_size(sizes) if sizes else None
    blank = np.zeros((1, 8, 8, 3), np.uint8)

    instructions = {task: info.instruction for task, info in dataset.manifest.tasks.items()}
    reasons = sorted({pair.reason or "" for pair in pairs if is_explained(pair)})
    if not separate:  # A task that has a model of its own needs no sentence to tell it from the others.
        scored = set(dataset.tasks()) - set(dataset.tasks("train")) | set(tasks)
        check_readable([*(instructions[task] for task in sorted(scored)), *reasons], settings.language_model)
    embeddings = _embeddings(list(instructions.values()), reasons, settings)
    fields = {
        task: fields_of(dataset.manifest.tasks[task])
        | {"observation_columns": observation_columns(dataset, task, inputs)}
        for task in (tasks if separate else tasks[:1])
    }
    spec = RewardSpec(
        **by_first_task(fields),
        unit_free=is_unit_free(folder, dataset),
        hidden_size=settings.hidden_size,
        language_model=settings.language_model,
        embedding_size=embeddings.shape[1],
        instructions=instructions,
        separate_tasks=list(tasks) if separate else None,
        sees_actions="actions" in inputs,
        discrete_actions=discrete_actions_of(dataset.manifest.facts),
        frame_size=size,
        view_sizes=sizes,
        cameras=list(settings.cameras) if settings.cameras else None,
        image_encoder=encoder,
        image_encoder_digest=encoder and encoder_digest(encoder),
        image_features=len(cameras) * frame_features(blank, encoder).size if encoder else 0,
        counted_tasks=sorted({pair.task for pair in pairs if pair.length_b and settings.lengths == "sum"}),
        pooling=settings.pooling,
        readout="reasons" if reads_out_reasons(settings) else "task",
        reasons={} if getattr(settings, "random_reasons", False) else known_reasons(pairs),
        loss_read_reasons=isinstance(settings, ReasonedSettings) and getattr(settings, "lambda_reason", 1) > 0,
        reasons_shuffled=getattr(settings, "shuffle_reasons", False),
    )
    for task in tasks:
        if not separate and fields_of(dataset.manifest.tasks[task]) != fields_of(dataset.manifest.tasks[tasks[0]]):
            raise PrefkitError(
                f"{tasks[0]} and {task} have different fields, and {settings.method} fits one model to all tasks. "
                "Choose tasks that agree with --tasks, or train bt."
            )
    with seeded(settings.seed, device):
        model = RewardModel(spec).to(device)
    model.task_embeddings.copy_(embeddings[: len(instructions)])
    phases = reward_phases(
        model,
        loss,
        episodes := spec.episodes(dataset, "train", tasks, device),
        pairs,
        [*instructions.values(), *reasons],
        embeddings,
        lambda steps, cache_bytes: Frames(dataset, "train", steps, size or (0, 0), cache_bytes, cameras, sizes, pairs),
        settings,
    )
    phases = itertools.chain([next(phases)], phases)  # Damaged data is refused before the folder is made.
    folders = [dataset.manifest.camera_configs().get(name or "", "videos") for name in cameras if spec.sees_frames]
    read = ["episodes", label_config(labels), label_config(settings.eval_labels), *folders]
    with claim_folder(folder, settings, "reward", spec.model_dump(), file_hashes(dataset, read)):
        save_sentences()
        embedded = dict(zip(reasons, embeddings[len(instructions) :], strict=True))
        directions = model.task_embeddings
        if reads_out_reasons(settings):
            directions = reason_directions(list(instructions), pairs, embedded)
        loop = open_loop(folder, model, settings.seed, device)
        for phase in phases:
            loop.fit(watched(phase, model, dataset, settings, directions))
        loop.close()
        untrained, control = unscored_tasks(model.eval(), dataset, tasks), {}
        if reads_out_reasons(settings):
            control["task_readout_accuracy"] = accuracy(model, dataset, settings.eval_labels, untrained)["accuracy"]
            model.task_embeddings.copy_(directions)
        if spec.reasons:
            measure_spreads(model, phase.draw, tasks, embedded)
        spec.ending_worths = {task: _settle_endings(model, dataset, task, episodes, pairs) for task in tasks}
        save_tensors(folder / WEIGHTS, model.state_dict())
        metrics = reward_metrics(model, dataset, labels, settings.eval_labels, untrained, plan.warnings)
        return finish(folder, metrics | control, spec.model_dump())


def _settle_endings(
    model: RewardModel, dataset: Dataset, task: str, episodes: Sequence[Episode], pairs: Sequence[Pair]
) -> dict[str, float]:
    """What the task's endings are worth. Where there is one kind, the reward is offset so that it is worth 0."""
    episodes, summed = [episode for episode in episodes if episode.task == task], model.counts_length(task)
    if not (summed or any(episode.terminated for episode in episodes)):
        return {}
    pairs, scored = comparisons([pair for pair in pairs if pair.task == task], episodes, summed=summed), None
    if model.spec.frame_size:
        scored = {episode.episode_id for episode in episodes[:: max(len(episodes) // _PIXEL_EPISODES, 1)]}
        scored |= {name for pair in pairs for name, _, _ in pair.spans}
    worths = ending_worths(pairs, episodes, model.step_rewards(dataset, task, episodes=scored), summed=summed)
    if len(worths) != 1:
        return worths
    model.spec.offsets[task] = -sum(worths.values())
    return dict.fromkeys(worths, 0)


def _embeddings(instructions: list[str], reasons: list[str], settings: RewardSettings) -> Tensor:
    """Tasks come first and on their own, so that θ is the same whichever reasons are embedded."""
    blocks = [embed_sentences(group, settings.language_model) for group in (instructions, reasons) if group]
    if isinstance(settings, ReasonedSettings) and settings.random_reasons and reasons:
        blocks[1] = random_directions(blocks[1], reasons, settings.seed)
    return torch.cat(blocks)
