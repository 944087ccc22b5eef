"""What a trained model keeps of its training reasons: a direction for each task, and the scale of each reason."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from data_cards.base.console import notice
from data_cards.format.records import Pair
from trainer.core.gpu import Draw
from trainer.core.loop import seeded
from trainer.rewards.model import RewardModel
from trainer.rewards.plan import is_explained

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
