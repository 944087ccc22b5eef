"""ReCouPLe (Hwang et al., "Causally Robust Preference Learning with Reasons"), in its two variants."""

from functools import partial
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field

from data_cards.base.errors import PrefkitError
from trainer.rewards.settings import ReasonedSettings

if TYPE_CHECKING:
    from data_cards.store.reader import Dataset
    from trainer.rewards.losses import RewardLoss


class ReCouPLeSettings(ReasonedSettings):
    """Make the part of the reward that lies along each pair's reason explain the preference."""

    method = "recouple"
    paper = "Hwang, Korkmaz, Seita and Bıyık, ReCouPLe, ICLR 2026."
    needs_reasons = True
    variant: Literal["ec", "ic"] | None = Field(
        None, description="The equality or the inequality constraint. [default: what the dataset suggests, or ic]"
    )
    alpha: float = Field(0.2, ge=0, le=1, description="The share of the reward that may lie along the reason.")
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
