"""Each method as a sequence of phases that follows cloning, for one task."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from trainer.loop import Phase
from trainer.networks import MLP, predict
from trainer.policies.actions import residual_stds, with_entropy_of
from trainer.policies.cloning import cloning_phase, new_actor, sft_phase
from trainer.policies.contrastive import PolicyLabels, contrastive_phase
from trainer.policies.experience import Experience, Preferences
from trainer.policies.iql import Critics, iql_phase, reward_phase
from trainer.policies.settings import CPLSettings, PIQLSettings, PolicySettings, SFTSettings


class Learner(nn.Module):
    """All that is trained for one task. It has ``preferences``, unless IQL is given ``rewards`` instead."""

    def __init__(
        self, experience: Experience, preferences: Preferences | None, rewards: Tensor | None, settings: PolicySettings
    ) -> None:
        super().__init__()
        self.experience, self._preferences, self._rewards, self._settings = experience, preferences, rewards, settings
        self.clone = new_actor(experience, settings.hidden_size)
        """Plain cloning: the baseline, and where ``actor`` starts."""
        self.actor = new_actor(experience, settings.hidden_size)
        self.register_buffer("started", torch.tensor(False))
        if isinstance(settings, CPLSettings):
            self.policy_labels = PolicyLabels(experience, settings)
        if isinstance(settings, PIQLSettings):
            self.critics = Critics(experience, settings.hidden_size)

    def stds(self) -> Tensor:
        """(A,) the policy's standard deviations, in the units that are learned. Ask once the clone is fitted.

        They are the behaviour policies' own, where those were stored. Otherwise they are measured around the clone,
        and matched to the stored log-probs if there are any.
        """
        experience = self.experience
        if experience.has("policy_stds"):
            return experience.policy_stds()
        stds = residual_stds(experience.samples, predict(self.clone, experience.observations))
        return with_entropy_of(stds, experience.log_probs()) if experience.has("log_probs") else stds

    def stored_stds(self) -> list[float]:
        """Those in the dataset's units."""
        return _rounded(self.stds() * self.experience.units.stored_unit)

    def export(self, network: MLP) -> MLP:
        """``actor`` or ``clone``, acting in the dataset's units."""
        return self.experience.units.in_stored_units(network)

    def phases(self, task: str) -> Iterator[Phase]:
        """Each phase is built once the one before it has been fitted."""
        experience, preferences, settings = self.experience, self._preferences, self._settings
        yield cloning_phase(f"{task} cloning", self.clone, experience, settings.cloning_steps)
        if not (started := self.get_buffer("started")):  # A resumed actor has moved on since.
            self.actor.load_state_dict(self.clone.state_dict())
            started.fill_(True)
        name = f"{task} {settings.method}"
        if isinstance(settings, PIQLSettings):
            if preferences is not None:
                yield reward_phase(f"{task} reward", self.critics, preferences, settings)
            rewards = self.critics.fitted_rewards() if self._rewards is None else self._rewards
            yield iql_phase(name, self.actor, self.critics, experience, rewards, settings)
        elif preferences is not None and isinstance(settings, SFTSettings):
            yield sft_phase(name, self.actor, experience, preferences, settings)
        elif preferences is not None and isinstance(settings, CPLSettings):
            yield from self.policy_labels.phases()
            log_behavior = self.policy_labels.log_behavior()
            stds = self.stds()
            if not (experience.has("policy_stds") or experience.has("log_probs")):
                stds = stds.square().mean().sqrt()[None]  # A column that is easy to clone would outweigh the others.
            yield contrastive_phase(name, self.actor, _rounded(stds), experience, preferences, log_behavior, settings)
        else:
            raise TypeError(f"{type(settings).__name__} is not the settings of a policy method")


def _rounded(stds: Tensor) -> list[float]:
    return [float(f"{std:.6g}") for std in stds.cpu().tolist()]
