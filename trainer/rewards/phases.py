"""A reward model's training, from arrays: one phase, or for single-task BT one for each task."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from data_cards.format.records import Episode, Pair
from trainer.core.gpu import data_device
from trainer.core.loop import Phase
from trainer.core.scaling import report_strays
from trainer.core.steps import Steps, held_bytes
from trainer.rewards import losses
from trainer.rewards.batches import PairSampler, batch_loss
from trainer.rewards.encoder import Encoder
from trainer.rewards.frames import Frames, ResidentFrames, seen_rows
from trainer.rewards.model import RewardModel
from trainer.rewards.settings import RewardSettings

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
