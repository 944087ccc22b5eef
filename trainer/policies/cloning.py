"""Behaviour cloning: the start of every policy method."""

from functools import partial

import torch
from torch import Tensor, nn

from trainer.core.devices import Batch
from trainer.core.loop import Phase
from trainer.core.networks import MLP
from trainer.policies.experience import Experience
from trainer.policies.families import Family

_BATCH = 256
_LEARNING_RATE = 3e-3
_REFITTING_RATE = 2e-3


def new_actor(experience: Experience, hidden_size: int) -> MLP:
    actor = MLP(
        experience.observations.shape[1], [hidden_size] * 2, experience.actions.shape[1], unit_free=experience.unit_free
    )
    actor.to(experience.steps.device).standardize.fit(experience.observations)
    return actor


def cloning_loss(actor: nn.Module, family: Family, observations: Tensor, samples: Tensor) -> Tensor:
    return family.error(actor(observations), samples).mean()


def cloning_phase(name: str, actor: MLP, experience: Experience, steps: int, rows: Tensor | None = None) -> Phase:
    """Clone the steps ``rows``, or all of them."""

    def draw() -> Batch:
        count = len(experience.samples if rows is None else rows)
        chosen = torch.randint(count, (_BATCH,), device=experience.steps.device)
        return experience.at(chosen if rows is None else rows[chosen])

    identity = (steps, repr(actor), experience.unit_free) if rows is None else None
    return Phase(
        name, actor, draw, partial(cloning_loss, actor, experience.family), steps, _LEARNING_RATE, identity=identity
    )


def weighted_cloning_phase(name: str, actor: MLP, experience: Experience, steps: int, weights: Tensor) -> Phase:
    """Fit a clone further, drawing each step in proportion to its weight in ``weights`` (N,)."""
    ends = (weights.double() / weights.double().sum()).cumsum(0)[:-1]

    def draw() -> Batch:
        return experience.at(torch.searchsorted(ends, torch.rand(_BATCH, dtype=ends.dtype, device=ends.device)))

    return Phase(name, actor, draw, partial(cloning_loss, actor, experience.family), steps, _REFITTING_RATE)
