"""Supervised fine-tuning: cloning the winner of each pair that has one."""

from collections.abc import Iterator
from functools import partial

import torch

from data_cards.base.errors import PrefkitError
from trainer.core.gpu import Batch
from trainer.core.loop import Phase
from trainer.policies.cloning import cloning_loss
from trainer.policies.learner import Learner
from trainer.policies.settings import SFTSettings


class SFTLearner(Learner[SFTSettings]):
    def improve(self, task: str) -> Iterator[Phase]:
        preferences, settings = self.require_preferences(), self.settings
        decided = preferences.labels != 0.5
        if not decided.any():
            raise PrefkitError(
                f"Every pair of {task} is a tie, so there is no preferred segment. Choose other --labels."
            )
        starts = torch.where(preferences.labels > 0.5, preferences.starts[:, 0], preferences.starts[:, 1])[decided]
        lengths = preferences.lengths[decided]

        def draw() -> Batch:
            chosen = torch.randint(len(starts), (settings.batch_size,), device=starts.device)
            offsets = torch.randint(2**30, chosen.shape, device=starts.device) % lengths[chosen]
            return self.experience.at(starts[chosen] + offsets)

        loss = partial(cloning_loss, self.actor)
        yield Phase(f"{task} {settings.method}", self.actor, draw, loss, settings.steps, settings.learning_rate)
