"""A user's own reward loss."""

from collections.abc import Callable

import torch
from torch import Tensor

from trainer.core.plugins import example, tried
from trainer.rewards.losses import RewardBatch


def load_loss(reference: str) -> Callable[..., Tensor]:
    segments, task, reason = example(4, 2, 512), example(4, 512).detach(), example(4, 512).detach().flip(0)
    batch = RewardBatch(segments, task, reason, torch.arange(4) < 2, torch.tensor([1, 0, 1, 0.5]))
    return tried(reference, (batch,), (), "A reward loss takes a trainer.RewardBatch and returns a scalar tensor")
