"""What can be said of a trained policy with no simulator: how it left its clone, and whether its labels hold up."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.core.networks import MLP, predict
from trainer.core.steps import by_side, segment_sums
from trainer.policies.experience import Experience, Preferences
from trainer.policies.probe import probe_margins

CLEAR_ERRORS = 2
"""An accuracy is above chance once it is this many standard errors above a half."""
FEWEST_PAIRS, FEWEST_EPISODES = 50, 10
"""With fewer validation pairs that have a winner, or episodes in them, chance cannot be told from skill."""
FAR = 1.0
"""A move larger than the clone's own error has left the data."""
LEAST_RELEVANCE = 0.05
"""Below this mean ρ, the centred objective has set nearly every step aside."""


@dataclass(frozen=True)
class Validation:
    """Pairs that were not trained on, each with a winner. ``experience`` is in the units of the training data."""

    experience: Experience
    preferences: Preferences


@dataclass(frozen=True)
class Diagnostics:
    move: float
    """The root-mean-square distance from the clone's action, over that of the data's actions from the clone's."""
    winner_log_likelihood: float | None = None
    """The mean over the steps of training winners of log π − log π_clone."""
    loser_log_likelihood: float | None = None
    validation_pairs: int = 0
    validation_accuracy: float | None = None
    """How often the move points more toward the winner's actions than toward the loser's."""
    probe_accuracy: float | None = None
    """How often a linear model of the training labels picks the winner."""
    at_chance: bool | None = None
    """Whether neither accuracy is clearly above a half, where there are pairs enough to tell."""
    relevance: float | None = None
    """The centred objective's mean ρ."""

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
    family, outputs = experience.family, [predict(network, experience.observations) for network in (actor, clone)]
    after, before = map(family.mean, outputs)
    error = (experience.samples - before).double().square().mean().clamp(min=1e-12)
    move = float(((after - before).double().square().mean() / error).sqrt())
    if preferences is None or not (decided := preferences.labels.cpu() != 0.5).any():
        return Diagnostics(move)
    gains = torch.sub(*(family.log_density(experience.samples, each, stds) for each in outputs))
    means = _segment_means(gains, preferences)
    winner, loser = torch.where(preferences.labels.cpu()[:, None] > 0.5, means, means.flip(1))[decided].mean(0).tolist()
    if validation is None:
        return Diagnostics(move, winner, loser)
    held, pairs = validation.experience, validation.preferences
    after, before = (family.mean(predict(network, held.observations)) for network in (actor, clone))
    leans = _segment_means(((held.samples - before) * (after - before)).sum(-1), pairs)
    margins = leans[:, 0] - leans[:, 1], probe_margins(clone, experience, preferences, held, pairs)
    right = [((margin * (pairs.labels.cpu() - 0.5)).sign() + 1) / 2 for margin in margins]
    episodes, at_chance = held.steps.episode_numbers(pairs.starts).cpu(), None
    if len(episodes) >= FEWEST_PAIRS and len(episodes.unique()) >= FEWEST_EPISODES:
        at_chance = all(each.mean() <= 0.5 + CLEAR_ERRORS * standard_error(each, episodes) for each in right)
    return Diagnostics(move, winner, loser, len(episodes), float(right[0].mean()), float(right[1].mean()), at_chance)


def standard_error(values: Tensor, episodes: Tensor) -> float:
    """Of the mean of ``values`` (N,), where pairs that share one of their ``episodes`` (N, 2) are not independent.

    This is the dyadic estimate of Fafchamps and Gubert (2007), and never less than that of independent pairs.
    """
    errors, (low, high) = values - values.mean(), episodes.sort().values.T
    apart = low != high
    by_episode = torch.cat([low, high[apart]]).bincount(torch.cat([errors, errors[apart]]))
    twice = (low * (episodes.max() + 1) + high)[apart].unique(return_inverse=True)[1].bincount(errors[apart])
    variance = max(float(by_episode.square().sum() - twice.square().sum()), float(errors.square().sum()))
    return math.sqrt(variance) / len(values)


def _segment_means(values: Tensor, preferences: Preferences) -> Tensor:
    """(N, 2)"""
    lengths = preferences.lengths.cpu()
    return segment_sums(values.cpu(), preferences.starts.cpu(), lengths) / by_side(lengths)
