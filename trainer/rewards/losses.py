"""Reward losses, each a pure function of a batch (Hwang et al., "Causally Robust Preference Learning with Reasons").

Departures from the printed paper, which follow its authors' code: IC's first term is BT(Δr), and the ratio
term is a fraction. A pair without a reason, or a tie, trains through BT(Δr) alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from data_cards.base.errors import PrefkitError
from data_cards.base.plugins import load_callable

_EPSILON = 1e-8


@dataclass(frozen=True)
class RewardBatch:
    """B pairs, in an embedding space of size E."""

    segments: Tensor
    """(B, 2, E) φ of segments a and b."""
    task: Tensor
    """(B, E) θ"""
    reason: Tensor
    """(B, E) ψ, which is meaningless where ``explained`` is false."""
    explained: Tensor
    """(B,) whether the pair has a winner and a reason."""
    label: Tensor
    """(B,) the probability that a is preferred."""

    def along(self, direction: Tensor) -> Tensor:
        """(B, 2) φ · direction"""
        return (self.segments * direction[:, None]).sum(-1)

    def bradley_terry(self, scores: Tensor) -> Tensor:
        """(B,) the cross-entropy of a's score minus b's against the label."""
        return bradley_terry(scores, self.label)


@dataclass(frozen=True)
class BoundedBatch(RewardBatch):
    """Each step's reward is a sigmoid. A segment then has no one embedding, so ``segments`` is empty."""

    scores: Callable[[Tensor], Tensor]

    def along(self, direction: Tensor) -> Tensor:
        """(B, 2) log S, with S the sum of the steps' rewards, so that BT is :func:`linear_preference`."""
        return self.scores(direction)


RewardLoss = Callable[[RewardBatch], Tensor]


def bradley_terry(scores: Tensor, label: Tensor) -> Tensor:
    """(B,) each pair's cross-entropy in nats, from the ``scores`` (B, 2) of a and b and the probability (B,) of a.

    There may be more leading axes, over which the label is repeated.
    """
    logits = scores[..., 0] - scores[..., 1]
    return binary_cross_entropy_with_logits(logits, label.expand_as(logits), reduction="none")


def linear_preference(scores: Tensor, label: Tensor) -> Tensor:
    """As :func:`bradley_terry`, for positive ``scores``, where P(a wins) = S_a / (S_a + S_b) (Choi et al., 2024)."""
    return bradley_terry((scores + _EPSILON).log(), label)


def bt(batch: RewardBatch) -> Tensor:
    """BT(Δr), as a mean over the batch."""
    return batch.bradley_terry(batch.along(batch.task)).mean()


def rfp(batch: RewardBatch, *, lambda_reason: float) -> Tensor:
    """BT(Δr) + λ BT(Δq), as a mean over the batch."""
    return bt(batch) + lambda_reason * (batch.explained * batch.bradley_terry(batch.along(batch.reason))).mean()


def recouple_ec(batch: RewardBatch, *, alpha: float, lambda_constraint: float, lambda_ratio: float) -> Tensor:
    """BT(Δr∥) + λ (Δr⊥)² + λ_ratio R, as a mean over the batch. R is how far r∥'s share of r is above ``alpha``."""
    reward, aligned, rest = _decompose(batch)
    equality = (rest[:, 0] - rest[:, 1]).square()
    loss = batch.bradley_terry(aligned) + lambda_constraint * equality + lambda_ratio * _ratio(aligned, rest, alpha)
    return torch.where(batch.explained, loss, batch.bradley_terry(reward)).mean()


def recouple_ic(
    batch: RewardBatch, *, alpha: float, lambda_constraint: float, lambda_ratio: float, printed: bool = False
) -> Tensor:
    """BT(Δr) + λ BT(Δr∥ − Δr⊥) + λ_ratio R, as a mean over the batch. The ``printed`` form starts with BT(Δr∥)."""
    reward, aligned, rest = _decompose(batch)
    first = batch.bradley_terry(aligned if printed else reward)
    loss = first + lambda_constraint * batch.bradley_terry(aligned - rest) + lambda_ratio * _ratio(aligned, rest, alpha)
    return torch.where(batch.explained, loss, batch.bradley_terry(reward)).mean()


def _decompose(batch: RewardBatch) -> tuple[Tensor, Tensor, Tensor]:
    """r, r∥ and r⊥, each (B, 2)."""
    overlap = (batch.reason * batch.task).sum(-1) / batch.reason.square().sum(-1)
    reward, aligned = batch.along(batch.task), batch.along(batch.reason) * overlap[:, None]
    return reward, aligned, reward - aligned


def _ratio(aligned: Tensor, rest: Tensor, alpha: float) -> Tensor:
    """R, added over both segments."""
    return (aligned.abs() / (aligned.abs() + rest.abs() + _EPSILON) - alpha).relu().sum(-1)


def load_loss(reference: str) -> Callable[..., Tensor]:
    segments, task, reason = example(4, 2, 512), example(4, 512).detach(), example(4, 512).detach().flip(0)
    batch = RewardBatch(segments, task, reason, torch.arange(4) < 2, torch.tensor([1, 0, 1, 0.5]))
    return tried(reference, (batch,), (), "A reward loss takes a trainer.RewardBatch and returns a scalar tensor")


def example(*shape: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)


def tried(reference: str, arguments: tuple[Any, ...], shape: tuple[int, ...], rule: str) -> Callable[..., Tensor]:
    """A user's function, tried on a small example so that a mistake shows before any training."""
    function = load_callable(reference)
    try:
        result = function(*arguments)
    except (RuntimeError, ValueError, IndexError):  # It may count on its own data's sizes or device.
        return function
    except Exception as error:
        raise PrefkitError(f"{rule}, and {reference} failed on an example: {type(error).__name__}: {error}") from None
    if not isinstance(result, Tensor) or result.shape != shape or not result.requires_grad:
        found = f"tensor of shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        if isinstance(result, Tensor) and not result.requires_grad:
            found += " without a gradient"
        raise PrefkitError(f"{rule}, but {reference} gave a {found}.")
    return function
