"""Reason-feature preference: the score of a pair's reason is learned as a second task."""

from functools import partial
from typing import TYPE_CHECKING

from pydantic import Field

from trainer.rewards.settings import ReasonedSettings, ReasonUse

if TYPE_CHECKING:
    from trainer.rewards.losses import RewardLoss


class RFPSettings(ReasonedSettings):
    """Bradley-Terry on the task's reward, and on the score of each pair's reason."""

    method = "rfp"
    needs_reasons = True
    lambda_reason: float = Field(2.0, ge=0, description="The weight of the reason's term.")

    @property
    def reason_use(self) -> ReasonUse:
        return super().reason_use._replace(loss=self.lambda_reason > 0)

    def reward_loss(self) -> "RewardLoss":
        from trainer.rewards.losses import rfp

        return partial(rfp, lambda_reason=self.lambda_reason)
