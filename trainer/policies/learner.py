"""What all policy methods share: for one task, cloning and then the method's own phases."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from trainer.core.loop import Phase
from trainer.core.networks import MLP, predict
from trainer.policies.actions import residual_stds, with_entropy_of
from trainer.policies.cloning import cloning_phase, new_actor
from trainer.policies.experience import Experience, Preferences
from trainer.policies.families import NOMINAL_STD
from trainer.policies.settings import PolicySettings

MethodSettings = TypeVar("MethodSettings", bound=PolicySettings)


class Learner(nn.Module, ABC, Generic[MethodSettings]):
    """All that is trained for one task. It has ``preferences``, unless IQL is given ``rewards`` instead."""

    def __init__(
        self, experience: Experience, preferences: Preferences | None, rewards: Tensor | None, settings: MethodSettings
    ) -> None:
        super().__init__()
        self.experience, self.preferences, self.rewards, self.settings = experience, preferences, rewards, settings
        self.clone = new_actor(experience, settings.hidden_size)
        """Plain cloning: the baseline, and where ``actor`` starts."""
        self.actor = new_actor(experience, settings.hidden_size)
        self.register_buffer("started", torch.tensor(False))
        self.relevance: float | None = None
        """The mean weight of a step, once a method that discounts some has begun."""

    @property
    def may_fall_back(self) -> bool:
        """Whether the clone is kept in the actor's place where the labels teach nothing."""
        return False

    def require_preferences(self) -> Preferences:
        if self.preferences is None:
            raise TypeError(f"{self.settings.method} learns from preferences, and was given none")
        return self.preferences

    def stds(self) -> Tensor:
        """(A,) the policy's standard deviations, in the units that are learned. Ask once the clone is fitted.

        They are the behaviour policies' own, where those were stored. Otherwise they are measured around the clone,
        and matched to the stored log-probs if there are any.
        """
        experience = self.experience
        if experience.choices:
            return torch.full_like(experience.samples[0], NOMINAL_STD)
        if experience.has("policy_stds"):
            return experience.policy_stds()
        stds = residual_stds(experience.samples, predict(self.clone, experience.observations))
        return with_entropy_of(stds, experience.log_probs()) if experience.has("log_probs") else stds

    def stored_stds(self) -> list[float]:
        """Those in the dataset's units."""
        return [0] if self.experience.choices else rounded(self.stds() * self.experience.units.stored_unit)

    def export(self, network: MLP) -> MLP:
        """``actor`` or ``clone``, acting in the dataset's units."""
        return self.experience.units.in_stored_units(network)

    def phases(self, task: str) -> Iterator[Phase]:
        """Each phase is built once the one before it has been fitted."""
        yield cloning_phase(f"{task} cloning", self.clone, self.experience, self.settings.cloning_steps)
        if not (started := self.get_buffer("started")):  # A resumed actor has moved on since.
            self.actor.load_state_dict(self.clone.state_dict())
            started.fill_(True)
        yield from self.improve(task)

    @abstractmethod
    def improve(self, task: str) -> Iterator[Phase]:
        """The method's own phases, which start from the clone."""


def rounded(stds: Tensor) -> list[float]:
    return [float(f"{std:.6g}") for std in stds.cpu().tolist()]
