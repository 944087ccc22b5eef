"""The flags that choose how reasons are given."""

from typing import Literal, Self

from pydantic import Field, model_validator

from data_cards.settings import Settings


class ReasonSettings(Settings):
    reasons: Literal["softmax", "argmax", "none"] = Field(
        "none", description="How the reward term behind each preference is chosen."
    )
    reason_temperature: float = Field(1.0, gt=0, description="The temperature of --reasons softmax.")
    reason_fraction: float = Field(1.0, ge=0, le=1, description="The share of pairs that get a reason.")

    @model_validator(mode="after")
    def _reason_flags_have_an_effect(self) -> Self:
        if self.reasons != "softmax" and self.reason_temperature != 1:
            raise ValueError("--reason-temperature has no effect here. Add --reasons softmax.")
        if self.reasons == "none" and self.reason_fraction != 1:
            raise ValueError("--reason-fraction has no effect without reasons. Add --reasons softmax or argmax.")
        return self
