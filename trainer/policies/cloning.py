"""Behaviour cloning: the start of every policy method, and the whole of SFT."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from data_cards.errors import PrefkitError
from trainer.loop import Phase
from trainer.networks import MLP
from trainer.policies.experience import Experience, Preferences
from trainer.policies.settings import SFTSettings

_BATCH = 256
_LEARNING_RATE = 3e-3


def new_actor(experience: Experience, hidden_size: int) -> MLP:
    actor = MLP(experience.observations.shape[1], [hidden_size] * 2, experience.actions.shape[1])
    actor.to(experience.steps.device).standardize.fit(experience.observations)
    return actor


def cloning_loss(actor: nn.Module, experience: Experience, rows: Tensor) -> Tensor:
    """(N,) the squared error at each of ``rows``."""
    return (actor(experience.observations[rows]) - experience.samples[rows]).square().sum(-1)


def cloning_phase(name: str, actor: MLP, experience: Experience, steps: int, rows: Tensor | None = None) -> Phase:
    """Clone the steps ``rows``, or all of them."""
    draw: Callable[[int], Tensor] = experience.random_rows
    if rows is not None:
        draw = lambda count: rows[torch.randint(len(rows), (count,), device=rows.device)]  # noqa: E731
    return Phase(name, actor, lambda: cloning_loss(actor, experience, draw(_BATCH)).mean(), steps, _LEARNING_RATE)


def sft_phase(name: str, actor: MLP, experience: Experience, preferences: Preferences, settings: SFTSettings) -> Phase:
    """Clone the winner of each pair that has one."""
    decided = preferences.labels != 0.5
    if not decided.any():
        raise PrefkitError(f"Every pair of {name} is a tie, so there is no preferred segment. Choose other --labels.")
    starts = torch.where(preferences.labels > 0.5, preferences.starts[:, 0], preferences.starts[:, 1])[decided]
    lengths = preferences.lengths[decided]

    def loss() -> Tensor:
        chosen = torch.randint(len(starts), (settings.batch_size,), device=starts.device)
        offsets = torch.randint(2**30, chosen.shape, device=starts.device) % lengths[chosen]
        return cloning_loss(actor, experience, starts[chosen] + offsets).mean()

    return Phase(name, actor, loss, settings.steps, settings.learning_rate)
