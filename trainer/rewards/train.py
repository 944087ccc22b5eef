"""Training a reward model on a dataset."""

import itertools
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from data_cards.console import notice
from data_cards.errors import PrefkitError
from data_cards.names import DEFAULT_LABELS, label_config
from data_cards.reader import Dataset
from data_cards.records import Pair
from trainer.fields import by_first_task, fields_of
from trainer.loop import Loop, save_tensors, seeded
from trainer.memory import require_room
from trainer.needs import Needs, choose_dataset
from trainer.rewards.accuracy import accuracy, require_decided, unscored_tasks
from trainer.rewards.batches import is_explained, random_directions, shuffle_reasons
from trainer.rewards.frames import Frames
from trainer.rewards.inputs import choose_inputs, frame_size, observation_columns
from trainer.rewards.model import RewardModel, RewardSpec
from trainer.rewards.phases import reward_loss, reward_phases
from trainer.rewards.settings import (
    PIXEL_DEFAULTS,
    BTSettings,
    ReasonedSettings,
    ReCouPLeSettings,
    RewardSettings,
    RFPSettings,
)
from trainer.runs import WEIGHTS, Run, claim_folder, finish, is_unit_free
from trainer.sentences import check_readable, embed_sentences
from trainer.sources import file_hashes, tie_warnings, training_pairs, training_tasks


def train_reward(settings: RewardSettings, folder: Path, device: torch.device) -> Run:
    dataset, settings = _resolve(settings)
    tasks, labels, inputs = settings.tasks or (), settings.labels or DEFAULT_LABELS, settings.inputs or ()
    loss, pairs, separate = reward_loss(settings), _pairs(dataset, settings), isinstance(settings, BTSettings)
    for warning in (warnings := tie_warnings(pairs, labels)):
        if all(pair.label == 0.5 for pair in pairs):
            raise PrefkitError(f"{warning} Choose other --labels, or add a label set that has winners.")
        notice(f"warning: {warning}")
    require_decided(dataset, settings.eval_labels, set(dataset.tasks("train")) - set(tasks))
    longest = max(pair.length for pair in pairs)
    rows = 2 * settings.batch_size * (1 if "pixels" in inputs else min(settings.segment_samples or longest, longest))
    require_room(device, len(tasks) if separate else 1, settings.hidden_size, rows)
    size = frame_size(dataset) if "pixels" in inputs else None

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
        frame_size=size,
        pooling=settings.pooling,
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
        dataset.episodes("train", tasks=tasks, arrays=spec.arrays),
        pairs,
        [*instructions.values(), *reasons],
        embeddings,
        lambda steps, cache_bytes: Frames(dataset, "train", steps, size or (0, 0), cache_bytes),
        settings,
    )
    phases = itertools.chain([next(phases)], phases)  # Damaged data is refused before the folder is made.
    read = ["episodes", label_config(labels), label_config(settings.eval_labels), *["videos"] * (size is not None)]
    with claim_folder(folder, settings, "reward", spec.model_dump(), file_hashes(dataset, read)):
        loop = Loop(folder, model, settings.seed, device)
        for phase in phases:
            loop.fit(phase)
        loop.close()
        save_tensors(folder / WEIGHTS, model.state_dict())
        untrained = unscored_tasks(model, dataset, tasks)
        return finish(folder, accuracy(model.eval(), dataset, settings.eval_labels, untrained, warnings))


def _embeddings(instructions: list[str], reasons: list[str], settings: RewardSettings) -> Tensor:
    """Tasks come first and on their own, so that θ is the same whichever reasons are embedded."""
    blocks = [embed_sentences(group, settings.language_model) for group in (instructions, reasons) if group]
    if isinstance(settings, ReasonedSettings) and settings.random_reasons and reasons:
        blocks[1] = random_directions(blocks[1], reasons, settings.seed)
    return torch.cat(blocks)


def _resolve(settings: RewardSettings) -> tuple[Dataset, RewardSettings]:
    """Open the dataset, and fill in the settings that depend on it."""
    labels = settings.labels or DEFAULT_LABELS
    needs = Needs(
        (labels,),
        reasons=isinstance(settings, ReCouPLeSettings | RFPSettings),
        videos="pixels" in (settings.inputs or ()),
    )
    dataset, source = choose_dataset(settings.data, needs, settings.tasks)
    inputs = choose_inputs(dataset, settings.inputs)
    chosen: dict[str, object] = {
        "inputs": inputs,
        "data": source,
        "labels": dataset.label_set(labels),
        "eval_labels": dataset.label_set(settings.eval_labels),
        "tasks": training_tasks(dataset, settings.tasks, labels),
    }
    if "pixels" in inputs:
        chosen |= {name: value for name, value in PIXEL_DEFAULTS.items() if name not in settings.model_fields_set}
    elif settings.pooling != "max":
        raise PrefkitError("--pooling has no effect without pixels. Leave it out, or add pixels to --inputs.")
    if isinstance(settings, ReCouPLeSettings):
        chosen["variant"] = settings.variant or ("ec" if dataset.manifest.generator.name == "maniskill" else "ic")
        if settings.printed_ic and chosen["variant"] != "ic":
            raise PrefkitError("--printed-ic has no effect on the ec variant. Add --variant ic.")
    return dataset, settings.model_copy(update=chosen)


def _pairs(dataset: Dataset, settings: RewardSettings) -> list[Pair]:
    pairs = training_pairs(dataset, settings.labels or DEFAULT_LABELS, settings.tasks or ())
    # θ is the manifest's sentence for the task, in training as in every prediction.
    pairs = [replace(pair, instruction=dataset.manifest.tasks[pair.task].instruction) for pair in pairs]
    if not isinstance(settings, ReasonedSettings):
        return [replace(pair, reason=None) for pair in pairs]
    if not settings.shuffle_reasons:
        return pairs
    explained = {(pair.task, pair.reason) for pair in pairs if is_explained(pair)}
    if len(explained) == len({task for task, _ in explained}):
        raise PrefkitError(
            "--shuffle-reasons would change nothing, as no task has two reasons. In its place, use --random-reasons."
        )
    return shuffle_reasons(pairs, settings.seed)
