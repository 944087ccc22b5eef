"""Training a reward model on a dataset."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.seeding import random_stream
from data_cards.format.folders import DEFAULT_LABELS, label_config
from data_cards.format.records import Episode, Pair
from data_cards.store.reader import Dataset
from trainer.core.columns import by_first_task, discrete_actions_of, fields_of, report_strays
from trainer.core.devices import Batch, Draw, data_device
from trainer.core.frames import Frames, ResidentFrames, framed_rows, seen_rows
from trainer.core.loop import Phase, save_tensors, seeded
from trainer.core.networks import random_shifts
from trainer.core.pretrained import (
    check_readable,
    embed_sentences,
    encoder_digest,
    frame_features,
    remembering_sentences,
)
from trainer.core.steps import Steps, evened, every_row, held_bytes, sampled_rows
from trainer.rewards import losses
from trainer.rewards.endings import comparisons, ending_worths
from trainer.rewards.losses import RewardBatch, RewardLoss
from trainer.rewards.metrics import accuracy, hits, log_loss, reward_metrics, unscored_tasks
from trainer.rewards.model import RewardModel
from trainer.rewards.network import Encoder, RewardSpec
from trainer.rewards.reasons import known_reasons
from trainer.rewards.settings import (
    ReasonedSettings,
    RewardSettings,
    is_explained,
    joined_size,
    observation_columns,
    reads_out_reasons,
    view_sizes,
)
from trainer.runs.curves import ACCURACY, LOSS, open_loop, validation_pairs
from trainer.runs.folder import WEIGHTS, Run, claim_folder, finish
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
        unit_free=not dataset.manifest.facts.known_units,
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


FrameSource = Callable[[Steps, int | None], Frames | Tensor]
"""From steps and the bytes that a cache may take, the frame of each row."""


def reward_phases(
    model: RewardModel,
    loss: losses.RewardLoss,
    episodes: Sequence[Episode],
    pairs: Sequence[Pair],
    sentences: Sequence[str],
    embeddings: Tensor,
    frames_of: FrameSource,
    settings: RewardSettings,
) -> Iterator[Phase]:
    """``embeddings`` has a row for each of ``sentences``. A phase's data is held only once it is asked for."""

    def phase(encoder: Encoder, task: str) -> Phase:
        spec = model.spec.of(task)
        task_episodes, task_pairs = (
            [e for e in episodes if task in ("", e.task)],
            [p for p in pairs if task in ("", p.task)],
        )
        steps, frames = _hold(task_episodes, task_pairs, spec.frame_size, frames_of, model.task_embeddings.device)
        encoder.standardize(inputs := spec.inputs(steps))
        if spec.unit_free:
            report_strays(inputs.cpu().numpy(), spec.input_names, task or "the training data")
        summed = settings.lengths == "sum"
        sampler = PairSampler(task_pairs, steps, inputs, sentences, embeddings.to(steps.device), frames, summed=summed)
        return Phase(
            f"{settings.method} {task}".strip(),
            encoder,
            partial(sampler.draw, settings.batch_size, settings.segment_samples),
            partial(batch_loss, encoder, loss),
            settings.steps,
            settings.learning_rate,
            settings.weight_decay,
            calls_plugin=bool(settings.plugin),
        )

    return map(phase, model.encoders, model.spec.separate_tasks or [""])  # type: ignore[arg-type]


def _hold(
    episodes: list[Episode],
    pairs: list[Pair],
    size: tuple[int, int] | None,
    frames_of: FrameSource,
    device: torch.device,
) -> tuple[Steps, Frames | ResidentFrames | Tensor | None]:
    """The training steps and their frames: on ``device`` if all of them fit, and otherwise on the host."""
    if size is None:
        return Steps(episodes, data_device(device, held_bytes(episodes))), None
    rows = seen_rows(episodes, pairs)
    steps = Steps(episodes, data_device(device, held_bytes(episodes) + len(rows) * size[0] * size[1] * 3))
    if steps.device.type == "cpu":
        return steps, frames_of(steps, None)
    return steps, ResidentFrames(frames_of(steps, 0), rows, steps.device)


def random_directions(embeddings: Tensor, sentences: Sequence[str], seed: int) -> Tensor:
    """For each sentence, a vector of its embedding's length that knows nothing of its meaning."""
    draws = np.array([random_stream(seed, text, "direction").normal(size=embeddings.shape[1]) for text in sentences])
    directions = torch.nn.functional.normalize(torch.from_numpy(draws).to(embeddings), dim=1)
    return directions * embeddings.norm(dim=1, keepdim=True)


class PairSampler:
    """Draws batches of ``pairs``. ``embeddings`` has a row for each of ``sentences``."""

    def __init__(
        self,
        pairs: Sequence[Pair],
        steps: Steps,
        inputs: Tensor,
        sentences: Sequence[str],
        embeddings: Tensor,
        frames: Frames | ResidentFrames | Tensor | None = None,
        *,
        summed: bool = False,
    ) -> None:
        row = {sentence: index for index, sentence in enumerate(sentences)}
        self._inputs, self._embeddings, self._frames = inputs, embeddings, frames
        self._starts, self._lengths = steps.segments(pairs)
        self._evened = not summed and self._lengths.ndim > 1
        self._longest = max(max(pair.lengths) for pair in pairs)
        self._labels = torch.tensor([pair.label for pair in pairs], device=steps.device)
        self._explained = torch.tensor([is_explained(pair) for pair in pairs], device=steps.device)
        # Where there is no reason the task stands in, so that the unused branch of a loss stays finite.
        named = [(row[pair.instruction], row.get(pair.reason or "", row[pair.instruction])) for pair in pairs]
        self._sentences = torch.tensor(named, device=steps.device)

    def draw(self, count: int, samples: int) -> Batch:
        """The last arguments of :func:`batch_loss`, for ``count`` pairs and ``samples`` steps a segment, or all."""
        chosen = torch.randint(len(self._labels), (count,), device=self._labels.device)
        starts, lengths = self._starts[chosen], self._lengths[chosen]
        if self._frames is not None:
            rows, weights = framed_rows(starts, lengths, self._longest, samples)
        elif 0 < samples < self._longest:
            rows, weights = sampled_rows(starts, lengths, samples)
        else:
            rows, weights = every_row(starts, lengths, self._longest)
        if self._evened:
            weights = weights * evened(lengths)[..., None]
        sentences = self._embeddings[self._sentences[chosen]]
        batch = self._inputs[rows], weights, sentences, self._explained[chosen], self._labels[chosen]
        return batch if self._frames is None else (*batch, self._frames[rows])


def batch_loss(
    encoder: Encoder,
    loss: RewardLoss,
    inputs: Tensor,
    weights: Tensor,
    sentences: Tensor,
    explained: Tensor,
    labels: Tensor,
    frames: Tensor | None = None,
) -> Tensor:
    segments = encoder(inputs, weights, None if frames is None else random_shifts(frames))
    return loss(RewardBatch(segments, sentences[:, 0], sentences[:, 1], explained, labels))


_SPREAD_PAIRS = 512


def reason_directions(tasks: Sequence[str], pairs: Sequence[Pair], embedded: Mapping[str, Tensor]) -> Tensor:
    """(tasks, E) the mean ψ of each task's training ``pairs``, or of all of them for a task that has no reasons."""
    counts: dict[str | None, Counter[str]] = {task: Counter() for task in (None, *tasks)}
    for pair in filter(is_explained, pairs):
        counts[None][pair.reason or ""] += 1
        counts[pair.task][pair.reason or ""] += 1
    if bare := [task for task in tasks if not counts[task]]:
        notice(f"With no training reasons of their own, these are scored along all of them: {', '.join(bare)}.")

    def mean(given: Counter[str]) -> Tensor:
        return torch.stack([count * embedded[sentence] for sentence, count in given.items()]).sum(0) / given.total()

    return torch.stack([mean(counts[task] or counts[None]) for task in tasks])


@torch.no_grad()
def measure_spreads(model: RewardModel, draw: Draw, tasks: Sequence[str], embedded: Mapping[str, Tensor]) -> None:
    """Fill in the ``spread`` of each of the model's reasons, on training batches from ``draw``."""
    device, blocks = model.task_embeddings.device, list[Tensor]()
    with seeded(0, device):
        while sum(map(len, blocks)) < _SPREAD_PAIRS:
            inputs, weights, _, _, _, *frames = (tensor.to(device) for tensor in draw())
            segments = model.encoders[0].eval()(inputs, weights, *frames)
            blocks.append((segments[:, 0] - segments[:, 1]).cpu().double())
    differences = torch.cat(blocks)

    def spread(directions: Tensor) -> float:
        return max(float((differences @ directions.cpu().double().T).square().mean().sqrt()), 1e-30)

    unit = spread(model.task_embeddings[[list(model.spec.instructions).index(task) for task in tasks]])
    for reason in (model.spec.reasons or {}).values():
        reason.spread = spread(torch.stack([embedded[text] for text in reason.sentences]).mean(0, keepdim=True)) / unit


_PAIRS, _STEPS = 512, 16
_PIXEL_PAIRS, _FRAMES = 64, 8
_BLOCK_PAIRS = 8
"""Of a pixel model, whose activations are large."""


def watched(phase: Phase, model: RewardModel, dataset: Dataset, settings: RewardSettings, directions: Tensor) -> Phase:
    """``phase``, measuring BT(Δr) and accuracy along ``directions``, which has a row for each of the model's tasks.

    The pairs and their steps are a sample that is the same at every measurement, and in every run.
    """
    separate = model.spec.separate_tasks
    tasks = [separate[list(model.encoders).index(phase.module)]] if separate else list(settings.tasks or ())
    pairs = validation_pairs(dataset, settings.eval_labels, tasks, _PIXEL_PAIRS if model.spec.frame_size else _PAIRS)
    if not pairs:
        return phase
    labels, known = np.array([pair.label for pair in pairs]), list(model.spec.instructions)
    held = functools.cache(lambda: _sample(model, dataset, pairs))

    def measure() -> dict[str, float]:
        device = model.task_embeddings.device
        blocks = zip(*(each.split(_BLOCK_PAIRS if model.spec.frame_size else _PAIRS) for each in held()), strict=True)
        segments = torch.cat([phase.module(*(each.to(device) for each in block)) for block in blocks]).cpu()
        along = directions.cpu()[[known.index(pair.task) for pair in pairs]]
        logits = ((segments[:, 0] - segments[:, 1]) * along).sum(-1).double().numpy()
        right = hits(logits, labels)
        return {LOSS: log_loss(logits, labels)} | ({ACCURACY: float(right.mean())} if len(right) else {})

    return replace(phase, measure=measure)


def _sample(model: RewardModel, dataset: Dataset, pairs: Sequence[Pair]) -> tuple[Tensor, ...]:
    """The arguments of an encoder, on the host. Lengths count as in ``RewardModel.logits``."""
    spec, host = model.spec.of(pairs[0].task), torch.device("cpu")
    named = {episode for pair in pairs for episode, _, _ in pair.spans}
    tasks = {pair.task for pair in pairs}
    steps = Steps(spec.episodes(dataset, "validation", tasks, model.task_embeddings.device, named), host)
    starts, lengths = steps.segments(pairs)
    with seeded(0, host):
        if spec.frame_size:
            rows, weights = framed_rows(starts, lengths, int(lengths.max()), _FRAMES)
        elif (longest := int(lengths.max())) > _STEPS:
            rows, weights = sampled_rows(starts, lengths, _STEPS)
        else:
            rows, weights = every_row(starts, lengths, longest)
    counted = torch.tensor([model.counts_length(pair.task) for pair in pairs])
    batch = spec.inputs(steps)[rows], weights * torch.where(counted[:, None], 1, evened(lengths))[..., None]
    if spec.frame_size is None:
        return batch
    return *batch, Frames(dataset, "validation", steps, spec.frame_size, 0, spec.views, spec.view_sizes)[rows]
