"""What a policy's outputs mean: a Gaussian's mean for continuous actions, or logits for discrete ones."""

from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from data_cards.format.facts import Facts
from data_cards.format.records import Episode
from trainer.policies import scores

NOMINAL_STD = 0.3
"""α and β were chosen for Gaussians of this spread. A categorical policy's log-probs and moves are scaled to match."""


class Family(Protocol):
    move_unit: float
    """What a change of 1 in an output counts as, in the centred objective."""

    def mean(self, outputs: Tensor) -> Tensor:
        """(..., A) the expected sample."""

    def error(self, outputs: Tensor, samples: Tensor) -> Tensor:
        """(...) what cloning minimises."""

    def log_density(self, samples: Tensor, outputs: Tensor, stds: Tensor) -> Tensor: ...


class Gaussian:
    move_unit = 1.0

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs

    def error(self, outputs: Tensor, samples: Tensor) -> Tensor:
        return (outputs - samples).square().sum(-1)

    def log_density(self, samples: Tensor, outputs: Tensor, stds: Tensor) -> Tensor:
        return scores.log_density(samples, outputs, stds)


class Categorical:
    """Independent choices in parts of these ``sizes``. Samples are one-hot in each, and ``stds`` are not used."""

    move_unit = NOMINAL_STD

    def __init__(self, sizes: list[int]) -> None:
        self._sizes = sizes

    def mean(self, outputs: Tensor) -> Tensor:
        return torch.cat([part.softmax(-1) for part in outputs.split(self._sizes, -1)], -1)

    def error(self, outputs: Tensor, samples: Tensor) -> Tensor:
        log_probs = torch.cat([part.log_softmax(-1) for part in outputs.split(self._sizes, -1)], -1)
        return -(samples * log_probs).sum(-1)

    def log_density(self, samples: Tensor, outputs: Tensor, stds: Tensor) -> Tensor:
        return -self.error(outputs, samples)


def unsquashed(episode: Episode, facts: Facts) -> Episode:
    """With the density of the stored action itself, where that of tanh(``raw_actions``) was stored.

    The Gaussian before tanh is dropped: it is not in the space in which a policy is learned.
    """
    if facts.distribution_of(episode.policy) != "squashed":
        return episode
    space, log_probs = facts.action_space, episode.log_probs
    if log_probs is not None and space and space.low and space.high:
        halves = [1 if a is None or b is None else (b - a) / 2 for a, b in zip(space.low, space.high, strict=True)]
        log_probs = log_probs - np.log([half or 1 for half in halves]).sum(dtype=np.float32)
    return replace(episode, raw_actions=None, policy_means=None, policy_stds=None, log_probs=log_probs)
