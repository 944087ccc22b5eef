"""Training a reward model."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from data_cards.errors import PrefkitError
from data_cards.names import DEFAULT_LABELS, label_config
from data_cards.reader import Dataset
from data_cards.records import Episode, Pair
from trainer.gpu import data_device
from trainer.loop import Loop, Phase, save_tensors, seeded
from trainer.plugins import own_loss
from trainer.rewards import losses
from trainer.rewards.accuracy import accuracy, unscored_tasks
from trainer.rewards.batches import PairSampler, batch_loss, is_explained, random_directions, shuffle_reasons
from trainer.rewards.frames import Frames, ResidentFrames, seen_rows
from trainer.rewards.inputs import choose_inputs, frame_size, observation_columns
from trainer.rewards.model import Encoder, RewardModel, RewardSpec
from trainer.rewards.settings import (
    PIXEL_DEFAULTS,
    BTSettings,
    CustomRewardSettings,
    ReasonedSettings,
    ReCouPLeSettings,
    RewardSettings,
    RFPSettings,
)
from trainer.runs import WEIGHTS, Run, claim_folder, finish
from trainer.sentences import embed_sentences
from trainer.sources import choose_dataset, file_hashes, training_pairs, training_tasks
from trainer.steps import Steps, held_bytes

_MAKE = "pref-gen metaworld --reasons softmax"
_MAKE_PIXELS = "pref-gen maniskill --tasks pick,push --swap-colors"


def train_reward(settings: RewardSettings, folder: Path, device: torch.device) -> Run:
    dataset, settings = _resolve(settings)
    tasks, labels = settings.tasks or (), settings.labels or DEFAULT_LABELS
    loss = _loss(settings)
    pairs = _pairs(dataset, settings)
    seen = settings.inputs or ()
    size = frame_size(dataset) if "pixels" in seen else None

    instructions = {task: info.instruction for task, info in dataset.manifest.tasks.items()}
    # Tasks come first and on their own, so that θ is the same whichever reasons are embedded.
    groups = [list(instructions.values()), sorted({pair.reason or "" for pair in pairs if is_explained(pair)})]
    sentences = groups[0] + groups[1]
    embeddings = torch.cat([embed_sentences(group, settings.language_model) for group in groups if group])
    if isinstance(settings, ReasonedSettings) and settings.random_reasons and groups[1]:
        reasons = embeddings[len(instructions) :]
        reasons.copy_(random_directions(reasons, groups[1], settings.seed))

    info = dataset.manifest.tasks[tasks[0]]
    spec = RewardSpec(
        observation_fields=info.observation_fields,
        action_fields=info.action_fields,
        hidden_size=settings.hidden_size,
        language_model=settings.language_model,
        embedding_size=embeddings.shape[1],
        instructions=instructions,
        separate_tasks=list(tasks) if isinstance(settings, BTSettings) else None,
        observation_columns=observation_columns(dataset, tasks[0], seen),
        sees_actions="actions" in seen,
        frame_size=size,
        pooling=settings.pooling,
    )
    steps, frames = _hold(dataset, dataset.episodes("train", tasks=tasks, arrays=spec.arrays), pairs, size, device)
    inputs, embeddings = spec.inputs(steps), embeddings.to(steps.device)
    with seeded(settings.seed, device):
        model = RewardModel(spec).to(device)
    model.task_embeddings.copy_(embeddings[: len(instructions)])
    for task in tasks:
        model.check_inputs(dataset, task)

    def phase(encoder: Encoder, task: str | None) -> Phase:
        rows = [row for e in steps.episodes if task in (None, e.task) for row in steps.rows[e.episode_id]]
        encoder.standardize(inputs[rows])
        sampler = PairSampler(
            [p for p in pairs if task in (None, p.task)], steps, inputs, sentences, embeddings, frames
        )
        name = f"{settings.method} {task or ''}".strip()
        return Phase(
            name,
            encoder,
            partial(sampler.draw, settings),
            partial(batch_loss, encoder, loss),
            settings.steps,
            settings.learning_rate,
            settings.weight_decay,
        )

    owners: list[str | None] = [*spec.separate_tasks] if spec.separate_tasks else [None]
    phases = list(map(phase, model.encoders, owners))  # type: ignore[arg-type]
    read = ["episodes", label_config(labels), label_config(settings.eval_labels), *["videos"] * (size is not None)]
    files = file_hashes(dataset, read)
    with claim_folder(folder, settings, "reward", spec.model_dump(), files):
        loop = Loop(folder, model, settings.seed, device)
        for each in phases:
            loop.fit(each)
        loop.close()
        save_tensors(folder / WEIGHTS, model.state_dict())
        untrained = unscored_tasks(model, dataset, tasks)
        return finish(folder, accuracy(model.eval(), dataset, settings.eval_labels, skip=untrained))


def _hold(
    dataset: Dataset, episodes: list[Episode], pairs: list[Pair], size: tuple[int, int] | None, device: torch.device
) -> tuple[Steps, Frames | ResidentFrames | None]:
    """The training steps and their frames: on ``device`` if all of them fit, and otherwise on the host."""
    if size is None:
        return Steps(episodes, data_device(device, held_bytes(episodes))), None
    rows = seen_rows(episodes, pairs)
    steps = Steps(episodes, data_device(device, held_bytes(episodes) + len(rows) * size[0] * size[1] * 3))
    if steps.device.type == "cpu":
        return steps, Frames(dataset, "train", steps, size)
    return steps, ResidentFrames(Frames(dataset, "train", steps, size, cache_bytes=0), rows, steps.device)


def _resolve(settings: RewardSettings) -> tuple[Dataset, RewardSettings]:
    """Open the dataset, and fill in the settings that depend on it."""
    labels = settings.labels or DEFAULT_LABELS

    def suits(dataset: Dataset) -> bool:
        if "train" not in dataset.splits or labels.removeprefix("pairs_") not in dataset.label_sets:
            return False
        if "pixels" in (settings.inputs or ()) and not dataset.manifest.shards("videos"):
            return False
        return not _needs_reasons(settings) or any(map(is_explained, dataset.pairs("train", labels)))

    need = f"with the label set {labels!r}" + " and reasons" * _needs_reasons(settings)
    pixels = "pixels" in (settings.inputs or ())
    dataset, source = choose_dataset(
        settings.data, suits, need + " and videos" * pixels, _MAKE_PIXELS if pixels else _MAKE
    )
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


def _needs_reasons(settings: RewardSettings) -> bool:
    return isinstance(settings, ReCouPLeSettings | RFPSettings)


def _pairs(dataset: Dataset, settings: RewardSettings) -> list[Pair]:
    pairs = training_pairs(dataset, settings.labels or DEFAULT_LABELS, settings.tasks or ())
    # θ is the manifest's sentence for the task, in training as in every prediction.
    pairs = [replace(pair, instruction=dataset.manifest.tasks[pair.task].instruction) for pair in pairs]
    if _needs_reasons(settings) and not any(map(is_explained, pairs)):
        raise PrefkitError(
            f"{settings.method} needs reasons, and the label set {settings.labels!r} of {dataset.root} has none. "
            f"Train bt-multi instead, or make data with reasons: {_MAKE}"
        )
    if not isinstance(settings, ReasonedSettings):
        return [replace(pair, reason=None) for pair in pairs]
    if not settings.shuffle_reasons:
        return pairs
    explained = {(pair.task, pair.reason) for pair in pairs if is_explained(pair)}
    if len(explained) == len({task for task, _ in explained}):
        raise PrefkitError("--shuffle-reasons would change nothing, as no task has two reasons. Use --random-reasons.")
    return shuffle_reasons(pairs, settings.seed)


def _loss(settings: RewardSettings) -> losses.RewardLoss:
    match settings:
        case ReCouPLeSettings():
            weights = settings.model_dump(include={"alpha", "lambda_constraint", "lambda_ratio"})
            if settings.variant == "ec":
                return partial(losses.recouple_ec, **weights)
            return partial(losses.recouple_ic, **weights, printed=settings.printed_ic)
        case RFPSettings():
            return partial(losses.rfp, lambda_reason=settings.lambda_reason)
        case CustomRewardSettings():
            return own_loss(settings.loss)
    return losses.bt
