"""The units in which a policy learns to act, and the spread of its Gaussian."""

import copy
import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from trainer.core.columns import IGNORED, TARGETS, unit_free_scaling
from trainer.core.networks import MLP

SMALLEST_STD = 0.01
_SPREAD = 0.5
"""About that of actions that range over ±1, for which α and the learning rates were chosen."""


@dataclass(frozen=True)
class ActionUnits:
    """A stored action is ``origin + unit × a``, where a is what the network learns. Both are (A,)."""

    origin: Tensor
    unit: Tensor

    @classmethod
    def of(cls, actions: Tensor, *, unit_free: bool) -> Self:
        """The data's own units; or where those could be any, units in which each column has the same spread."""
        if not unit_free:
            return cls(torch.zeros_like(actions[0]), torch.ones_like(actions[0]))
        means, spreads = unit_free_scaling(actions.cpu().numpy(), TARGETS)
        units = np.minimum(spreads.astype(np.float64) / _SPREAD, IGNORED)
        return cls(actions.new_tensor(means), actions.new_tensor(units))

    @property
    def stored_unit(self) -> Tensor:
        """``unit``, with 0 for a column that never varied, and so is always given as it was."""
        return self.unit * (self.unit < IGNORED)

    def learned_log_probs(self, log_probs: Tensor) -> Tensor:
        """A density changes with the units of what it is a density of."""
        return log_probs + torch.where(self.unit < IGNORED, self.unit, 1).log().sum()

    @torch.no_grad()
    def in_stored_units(self, actor: MLP) -> MLP:
        """A copy of ``actor`` whose last layer gives actions as the dataset has them."""
        actor = copy.deepcopy(actor)
        weight, bias = actor.output.parameters()
        weight.mul_(self.stored_unit.to(weight.device)[:, None])
        bias.mul_(self.stored_unit.to(bias.device)).add_(self.origin.to(bias.device))
        return actor


def residual_stds(actions: Tensor, means: Tensor) -> Tensor:
    """(A,) the spread of ``actions`` (N, A) around a clone's ``means``."""
    return (actions - means).square().mean(0).sqrt().clamp(min=SMALLEST_STD)


def with_entropy_of(stds: Tensor, log_probs: Tensor) -> Tensor:
    """``stds`` (A,), rescaled so that samples of their Gaussian would have the mean of ``log_probs``."""
    mean_log_std = -log_probs.mean() / len(stds) - math.log(2 * math.pi * math.e) / 2
    return stds * (mean_log_std - stds.log().mean()).exp()
