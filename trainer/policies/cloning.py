"""Behaviour cloning: the start of every policy method, and the whole of SFT."""

from functools import partial

import torch
from torch import Tensor, nn

from data_cards.errors import PrefkitError
from trainer.gpu import Batch
from trainer.loop import Phase
from trainer.networks import MLP
from trainer.policies.experience import Experience, Preferences
from trainer.policies.settings import SFTSettings

_BATCH = 256
_LEARNING_RATE = 3e-3


def new_actor(experience: Experience, hidden_size: int) -> MLP:
    actor = MLP(
        experience.observations.shape[1], [hidden_size] * 2, experience.actions.shape[1], unit_free=experience.unit_free
    )
    actor.to(experience.steps.device).standardize.fit(experience.observations)
    return actor


def squared_error(actor: nn.Module, observations: Tensor, samples: Tensor) -> Tensor:
    """(N,)"""
    return (actor(observations) - samples).square().sum(-1)


def _loss(actor: nn.Module, observations: Tensor, samples: Tensor) -> Tensor:
    return squared_error(actor, observations, samples).mean()


def cloning_phase(name: str, actor: MLP, experience: Experience, steps: int, rows: Tensor | None = None) -> Phase:
    """Clone the steps ``rows``, or all of them."""

    def draw() -> Batch:
        count = len(experience.samples if rows is None else rows)
        chosen = torch.randint(count, (_BATCH,), device=experience.steps.device)
        return experience.at(chosen if rows is None else rows[chosen])

    identity = (steps, repr(actor), experience.unit_free) if rows is None else None
    return Phase(name, actor, draw, partial(_loss, actor), steps, _LEARNING_RATE, identity=identity)


def sft_phase(name: str, actor: MLP, experience: Experience, preferences: Preferences, settings: SFTSettings) -> Phase:
    """Clone the winner of each pair that has one."""
    decided = preferences.labels != 0.5
    if not decided.any():
        raise PrefkitError(f"Every pair of {name} is a tie, so there is no preferred segment. Choose other --labels.")
    starts = torch.where(preferences.labels > 0.5, preferences.starts[:, 0], preferences.starts[:, 1])[decided]
    lengths = preferences.lengths[decided]

    def draw() -> Batch:
        chosen = torch.randint(len(starts), (settings.batch_size,), device=starts.device)
        offsets = torch.randint(2**30, chosen.shape, device=starts.device) % lengths[chosen]
        return experience.at(starts[chosen] + offsets)

    return Phase(name, actor, draw, partial(_loss, actor), settings.steps, settings.learning_rate)
