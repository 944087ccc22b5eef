"""A reward that is trained with a user's own loss."""

from typing import TYPE_CHECKING

from pydantic import Field

from data_cards.base.errors import PrefkitError
from trainer.rewards.settings import ReasonedSettings

if TYPE_CHECKING:
    from trainer.rewards.losses import RewardLoss


class CustomRewardSettings(ReasonedSettings):
    """One model for all tasks, trained with a loss of your own."""

    method = "custom"
    loss: str | None = Field(
        None, description="A function from a RewardBatch to a scalar, as module:callable. Needed, unless you --resume."
    )

    @property
    def plugin(self) -> str | None:
        return self.loss

    def reward_loss(self) -> "RewardLoss":
        from trainer.rewards.losses import load_loss

        if self.loss is None:
            raise PrefkitError("--loss is required. Name your function as module:callable.")
        return load_loss(self.loss)
