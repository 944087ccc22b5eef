"""Supervised fine-tuning: cloning the winner of each pair that has one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from data_cards.base.errors import PrefkitError
from trainer.core.settings import BatchSize
from trainer.policies.settings import PolicySettings

if TYPE_CHECKING:
    from data_cards.store.reader import Dataset
    from trainer.core.loop import Phase
    from trainer.policies.learner import Learner


class SFTSettings(PolicySettings):
    """Clone all the data, and then the preferred segments."""

    method = "sft"
    without_flags = ("comparisons",)
    batch_size: BatchSize = Field(1024, description="Steps in an update.")

    def footprint(self, longest: int) -> tuple[int, int, int]:
        return 2, self.batch_size, 0

    def phases(self, learner: Learner, dataset: Dataset) -> list[Phase]:
        import torch

        task, pairs = learner.task, learner.pairs
        if not (decided := pairs.labels != 0.5).any():
            raise PrefkitError(f"Every pair of {task} is a tie, so no segment is preferred. Choose other --labels.")
        starts, lengths = (torch.where(pairs.labels > 0.5, *each.T)[decided] for each in (pairs.starts, pairs.lengths))

        def draw_rows() -> torch.Tensor:
            chosen = torch.randint(len(starts), (self.batch_size,), device=starts.device)
            return starts[chosen] + torch.randint(2**30, chosen.shape, device=starts.device) % lengths[chosen]

        return [learner.experience.cloning(f"{task} sft", learner.actor, draw_rows, self.steps, self.learning_rate)]
