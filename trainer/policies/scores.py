"""Segment scores and the preference loss of CPL (Hejna et al., 2024) and PPL (Cho et al., 2025).

PPL's slides print the approximation of the contrastive KL with its sign flipped. The sign here is that of their
policy deviation theorem, by which negative regret is α (log π − KL(b ‖ π)).
"""

import math
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import softplus


class PolicyScore(Protocol):
    def __call__(self, log_policy: Tensor, log_behavior: Tensor) -> Tensor:
        """Each step's share (..., T) of its segment's score over α, from log π and log b (..., T)."""


def cpl_score(log_policy: Tensor, log_behavior: Tensor) -> Tensor:
    """log π"""
    return log_policy


def ppl_score(log_policy: Tensor, log_behavior: Tensor, *, lookahead: int) -> Tensor:
    """log π − w (log b − log π). Step j is in the look-ahead of min(j, L) earlier steps, so w = min(j, L) / L."""
    weights = torch.arange(log_policy.shape[-1], device=log_policy.device).clamp(max=lookahead) / lookahead
    return log_policy - weights * (log_behavior - log_policy)


def preference_loss(score_a: Tensor, score_b: Tensor, label: Tensor, lambda_loser: float) -> Tensor:
    """softplus(−(S_winner − λ S_loser)) for each pair. A tie takes half of it in each direction."""
    return label * softplus(lambda_loser * score_b - score_a) + (1 - label) * softplus(lambda_loser * score_a - score_b)


def log_density(actions: Tensor, means: Tensor, stds: Tensor) -> Tensor:
    return (-0.5 * ((actions - means) / stds).square() - (stds * math.sqrt(2 * math.pi)).log()).sum(-1)


def negative_squared_error(actions: Tensor, means: Tensor) -> Tensor:
    """The stand-in for a log-density in CPL's code."""
    return -(actions - means).square().sum(-1)
