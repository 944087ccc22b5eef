"""Segment scores and the preference loss of CPL (Hejna et al., 2024) and PPL (Cho et al., 2025).

PPL's slides print the approximation of the contrastive KL with its sign flipped. The sign here is that of their
policy deviation theorem, by which negative regret is α (log π − KL(b ‖ π)).
"""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import softplus

from trainer.rewards.losses import example, tried


class PolicyScore(Protocol):
    def __call__(self, log_policy: Tensor, log_behavior: Tensor) -> Tensor:
        """Each step's share (..., T) of its segment's score over α, from log π and log b (..., T)."""


def cpl_score(log_policy: Tensor, log_behavior: Tensor) -> Tensor:
    """(..., T) each step's share of CPL's score, which is log π (..., T) itself. log b is not read."""
    return log_policy


def ppl_score(log_policy: Tensor, log_behavior: Tensor, *, lookahead: int) -> Tensor:
    """(..., T) each step's share of PPL's score, log π − w (log b − log π), from log π and log b (..., T).

    Step j is in the look-ahead of min(j, L) earlier steps, so w = min(j, L) / L.
    """
    weights = torch.arange(log_policy.shape[-1], device=log_policy.device).clamp(max=lookahead) / lookahead
    return log_policy - weights * (log_behavior - log_policy)


def preference_loss(score_a: Tensor, score_b: Tensor, label: Tensor, lambda_loser: float) -> Tensor:
    """(B,) softplus(−(S_winner − λ S_loser)), from the scores (B,) of a and of b, and the probability (B,) of a.

    A tie takes half of it in each direction.
    """
    return label * softplus(lambda_loser * score_b - score_a) + (1 - label) * softplus(lambda_loser * score_a - score_b)


def centred_terms(
    move: Tensor, residuals: Tensor, weights: Tensor, *, alpha: float, move_penalty: float, score: PolicyScore
) -> tuple[Tensor, Tensor]:
    """The centred objective's scores (B, 2), for ``preference_loss`` at λ = 1, and the scalar to add to that loss.

    ``move`` is μ − μ₀ and ``residuals`` is ρ (a − μ₀), each (B, 2, T, A). ``weights`` (B, 2, T) is 0 in padding.
    """
    gain = 2 * (residuals * move).sum(-1)
    # log b is the same before and after the move, so it drops out of the score's change.
    scores = alpha * (weights * score(gain, torch.zeros_like(gain))).sum(-1)
    return scores, move_penalty * (weights * move.square().sum(-1)).mean() / weights.mean()


def load_score(reference: str) -> PolicyScore:
    """A user's own, which is tried on an example."""
    rule = "A policy score takes log_policy and log_behavior, and returns a tensor of their shape"
    return tried(reference, (-example(4, 2, 64), -example(4, 2, 64).detach()), (4, 2, 64), rule)
