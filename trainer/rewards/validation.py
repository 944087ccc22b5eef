"""A reward model's accuracy and loss on the validation split, as it trains."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from data_cards.format.records import Pair
from data_cards.store.reader import Dataset
from trainer.core.loop import Phase, seeded
from trainer.core.steps import Steps, evened, every_row, sampled_rows
from trainer.rewards.calibration import hits, log_loss
from trainer.rewards.frames import Frames, framed_rows
from trainer.rewards.model import RewardModel
from trainer.rewards.settings import RewardSettings
from trainer.runs.curves import ACCURACY, LOSS, validation_pairs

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
