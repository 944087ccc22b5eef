"""Each method as a sequence of phases that follows cloning, for one task."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from trainer.loop import Phase
from trainer.policies.cloning import cloning_phase, new_actor, sft_phase
from trainer.policies.contrastive import PolicyLabels, contrastive_phase
from trainer.policies.experience import Experience, Preferences
from trainer.policies.iql import Critics, iql_phase, reward_phase
from trainer.policies.settings import CPLSettings, PIQLSettings, PolicySettings, SFTSettings

_USUAL_STD = 0.3


class Learner(nn.Module):
    """All that is trained for one task. It has ``preferences``, unless IQL is given ``rewards`` instead."""

    def __init__(
        self, experience: Experience, preferences: Preferences | None, rewards: Tensor | None, settings: PolicySettings
    ) -> None:
        super().__init__()
        self._experience, self._preferences, self._rewards, self._settings = experience, preferences, rewards, settings
        self.clone = new_actor(experience, settings.hidden_size)
        """Plain cloning: the baseline, and where ``actor`` starts."""
        self.actor = new_actor(experience, settings.hidden_size)
        self.register_buffer("started", torch.tensor(False))
        stds = [episode.policy_stds for episode in experience.steps.episodes]
        self.std = _USUAL_STD
        """The policy's standard deviation: the behaviour policies' mean one, where that is known."""
        if all(std is not None for std in stds):
            self.std = round(experience.steps.column("policy_stds").double().mean().item(), 6)
        if isinstance(settings, CPLSettings):
            self.policy_labels = PolicyLabels(experience, settings)
        if isinstance(settings, PIQLSettings):
            self.critics = Critics(experience, settings.hidden_size)

    def phases(self, task: str) -> Iterator[Phase]:
        """Each phase is built once the one before it has been fitted."""
        experience, preferences, settings = self._experience, self._preferences, self._settings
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
            yield contrastive_phase(name, self.actor, self.std, experience, preferences, log_behavior, settings)
        else:
            raise TypeError(f"{type(settings).__name__} is not the settings of a policy method")
