"""The methods that learn a reward. They differ in their loss, which by default is Bradley-Terry's."""

from functools import partial
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field

from data_cards import PrefkitError
from trainer.rewards.settings import ReadoutSettings, ReasonedSettings, ReasonUse, RewardSettings

if TYPE_CHECKING:
    from data_cards import Dataset
    from trainer.rewards.losses import RewardLoss


class BTSettings(RewardSettings):
    """Learn a reward for each task from preferences (Bradley-Terry)."""

    method = "bt"
    model_for_each_task = True
    language_model: str | None = Field(  # type: ignore[assignment]
        None, description="A frozen text encoder, which a model of one task does not need. [default: none]"
    )


class BTMultiSettings(ReadoutSettings):
    """Learn one reward model for all tasks (Bradley-Terry)."""

    method = "bt-multi"


class RFPSettings(ReasonedSettings):
    """Learn a reward, and a score for each reason as a second task (RFP)."""

    method = "rfp"
    needs_reasons = True
    lambda_reason: float = Field(2.0, ge=0, description="The weight of the reason's term.")

    @property
    def reason_use(self) -> ReasonUse:
        return super().reason_use._replace(loss=self.lambda_reason > 0)

    def reward_loss(self) -> "RewardLoss":
        from trainer.rewards.losses import rfp

        return partial(rfp, lambda_reason=self.lambda_reason)


class ReCouPLeSettings(ReasonedSettings):
    """Learn a reward from preferences and their reasons (ReCouPLe)."""

    method = "recouple"
    paper = "Hwang, Korkmaz, Seita and Bıyık, ReCouPLe, ICLR 2026."
    needs_reasons = True
    variant: Literal["ec", "ic"] | None = Field(
        None, description="The equality or the inequality constraint. [default: what the dataset suggests, or ic]"
    )
    alpha: float = Field(0.2, ge=0, le=1, description="The largest share of the reward that a reason may explain.")
    lambda_constraint: float = Field(1.0, ge=0, description="The weight of the equality or inequality term.")
    lambda_ratio: float = Field(0.1, ge=0, description="The weight of the term that enforces --alpha.")
    printed_ic: bool = Field(False, description="Use IC as the paper prints it, not as its authors' code has it.")

    @property
    def title(self) -> str:
        return f"{self.method} with the {self.variant} loss" + (" as the paper prints it" if self.printed_ic else "")

    def for_dataset(self, dataset: "Dataset") -> Self:
        from trainer.runs.sources import suggested

        variant = self.variant or suggested(dataset, ReCouPLeSettings, "variant", "ic")
        if self.printed_ic and variant != "ic":
            raise PrefkitError("--printed-ic has no effect on the ec variant. Add --variant ic.")
        return self.model_copy(update={"variant": variant})

    def reward_loss(self) -> "RewardLoss":
        from trainer.rewards.losses import recouple_ec, recouple_ic

        weights = self.model_dump(include={"alpha", "lambda_constraint", "lambda_ratio"})
        if self.variant == "ec":
            return partial(recouple_ec, **weights)
        return partial(recouple_ic, **weights, printed=self.printed_ic)


class CustomRewardSettings(ReasonedSettings):
    """Learn a reward with a loss function of your own."""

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
