"""A user's own reward loss or policy score, tried on a small example so that a mistake shows before any training."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from data_cards.errors import PrefkitError
from data_cards.plugins import load_callable
from trainer.rewards.losses import RewardBatch


def own_loss(reference: str) -> Callable[..., Tensor]:
    segments, task, reason = _example(4, 2, 512), _example(4, 512).detach(), _example(4, 512).detach().flip(0)
    batch = RewardBatch(segments, task, reason, torch.arange(4) < 2, torch.tensor([1, 0, 1, 0.5]))
    return _tried(reference, (batch,), (), "A reward loss takes a trainer.RewardBatch and returns a scalar tensor")


def own_score(reference: str) -> Callable[..., Tensor]:
    rule = "A policy score takes log_policy and log_behavior, and returns a tensor of their shape"
    return _tried(reference, (-_example(4, 2, 64), -_example(4, 2, 64).detach()), (4, 2, 64), rule)


def _example(*shape: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)


def _tried(reference: str, arguments: tuple[Any, ...], shape: tuple[int, ...], rule: str) -> Callable[..., Tensor]:
    function = load_callable(reference)
    try:
        result = function(*arguments)
    except (RuntimeError, ValueError, IndexError):  # It may count on its own data's sizes or device.
        return function
    except Exception as error:
        raise PrefkitError(f"{rule}, and {reference} failed on an example: {type(error).__name__}: {error}") from None
    if not isinstance(result, Tensor) or result.shape != shape or not result.requires_grad:
        found = type(result).__name__
        if isinstance(result, Tensor):
            found = f"tensor of shape {tuple(result.shape)}" + " without a gradient" * (not result.requires_grad)
        raise PrefkitError(f"{rule}, but {reference} gave a {found}.")
    return function
