"""Bradley-Terry rewards. Their loss, BT(Δr), is what every reward method has unless it gives another."""

from pydantic import Field

from trainer.rewards.settings import ReadoutSettings, RewardSettings


class BTSettings(RewardSettings):
    """Bradley-Terry, with one model for each task."""

    method = "bt"
    model_for_each_task = True
    language_model: str | None = Field(  # type: ignore[assignment]
        None, description="A frozen text encoder, which a model of one task does not need. [default: none]"
    )


class BTMultiSettings(ReadoutSettings):
    """Bradley-Terry, with one model for all tasks."""

    method = "bt-multi"
