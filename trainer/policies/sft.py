"""Supervised fine-tuning: cloning the winner of each pair that has one."""

from collections.abc import Iterator
from functools import partial

import torch

from data_cards.base.errors import PrefkitError
from trainer.core.devices import Batch
from trainer.core.loop import Phase
from trainer.core.steps import by_side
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
        sides = preferences.starts, by_side(preferences.lengths)
        starts, lengths = (torch.where(preferences.labels > 0.5, each[:, 0], each[:, -1])[decided] for each in sides)

        def draw() -> Batch:
            chosen = torch.randint(len(starts), (settings.batch_size,), device=starts.device)
            offsets = torch.randint(2**30, chosen.shape, device=starts.device) % lengths[chosen]
            return self.experience.at(starts[chosen] + offsets)

        loss = partial(cloning_loss, self.actor, self.experience.family)
        yield Phase(f"{task} {settings.method}", self.actor, draw, loss, settings.steps, settings.learning_rate)
