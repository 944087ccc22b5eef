"""What can be said of a trained policy with no simulator: how it left its clone, and whether its labels hold up."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.core.networks import MLP, predict
from trainer.core.steps import segment_sums
from trainer.policies.experience import Experience, Preferences
from trainer.policies.scores import log_density

CLEAR_ERRORS = 2
"""An accuracy is above chance once it is this many standard errors above a half."""
FEWEST_PAIRS, FEWEST_EPISODES = 50, 10
"""With fewer validation pairs that have a winner, or episodes in them, chance cannot be told from skill."""
FAR = 2.0
"""A move of this many times the clone's own error has left the data."""


@dataclass(frozen=True)
class Validation:
    """Pairs that were not trained on. ``experience`` is in the units of the training data."""

    experience: Experience
    preferences: Preferences


@dataclass(frozen=True)
class Diagnostics:
    move: float
    """The root-mean-square distance from the clone's action, over that of the data's actions from the clone's."""
    winner_log_likelihood: float | None = None
    """The mean over the steps of training winners of log π − log π_clone."""
    loser_log_likelihood: float | None = None
    validation_accuracy: float | None = None
    """How often the move points more toward the winner's actions than toward the loser's."""
    validation_error: float | None = None
    """Its standard error, where there are pairs enough."""
    validation_pairs: int = 0

    @property
    def is_at_chance(self) -> bool:
        if self.validation_accuracy is None or self.validation_error is None:
            return False
        return self.validation_accuracy <= 0.5 + CLEAR_ERRORS * self.validation_error

    @property
    def has_drifted(self) -> bool:
        return self.move > FAR


def diagnose(
    actor: MLP,
    clone: MLP,
    stds: Tensor,
    experience: Experience,
    preferences: Preferences | None,
    validation: Validation | None,
) -> Diagnostics:
    after, before = (predict(network, experience.observations) for network in (actor, clone))
    error = (experience.samples - before).double().square().mean().clamp(min=1e-12)
    move = float(((after - before).double().square().mean() / error).sqrt())
    winner = loser = None
    if preferences is not None and (decided := preferences.labels.cpu() != 0.5).any():
        gains = log_density(experience.samples, after, stds) - log_density(experience.samples, before, stds)
        winner, loser = _winner_first(gains, preferences)[decided].mean(0).tolist()
    if validation is None or not (decided := validation.preferences.labels.cpu() != 0.5).any():
        return Diagnostics(move, winner, loser)
    held = validation.experience
    after, before = (predict(network, held.observations) for network in (actor, clone))
    leans = _winner_first(((held.samples - before) * (after - before)).sum(-1), validation.preferences)[decided]
    right = ((leans[:, 0] - leans[:, 1]).sign() + 1) / 2
    episodes = held.steps.episode_numbers(validation.preferences.starts).cpu()[decided]
    enough = len(right) >= FEWEST_PAIRS and len(episodes.unique()) >= FEWEST_EPISODES
    return Diagnostics(
        move, winner, loser, float(right.mean()), standard_error(right, episodes) if enough else None, len(right)
    )


def standard_error(values: Tensor, episodes: Tensor) -> float:
    """Of the mean of ``values`` (N,), where pairs that share one of their ``episodes`` (N, 2) are not independent.

    This is the dyadic estimate of Fafchamps and Gubert (2007), and never less than that of independent pairs.
    """
    errors, (low, high) = values - values.mean(), episodes.sort().values.T
    apart = low != high
    by_episode = torch.cat([low, high[apart]]).bincount(torch.cat([errors, errors[apart]]))
    twice = episodes.sort().values[apart].unique(dim=0, return_inverse=True)[1].bincount(errors[apart])
    variance = max(float(by_episode.square().sum() - twice.square().sum()), float(errors.square().sum()))
    return math.sqrt(variance) / len(values)


def _winner_first(values: Tensor, preferences: Preferences) -> Tensor:
    """(N, 2) the mean of ``values`` over each pair's winner and over its loser."""
    lengths = preferences.lengths.cpu()
    means = segment_sums(values.cpu(), preferences.starts.cpu(), lengths) / lengths[:, None]
    return torch.where(preferences.labels.cpu()[:, None] > 0.5, means, means.flip(1))
