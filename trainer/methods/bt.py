"""Bradley-Terry rewards. Their loss, BT(Δr), is what every reward method has unless it gives another."""

from trainer.rewards.settings import ReadoutSettings, RewardSettings


class BTSettings(RewardSettings):
    """Bradley-Terry, with one model for each task."""

    method = "bt"
    model_for_each_task = True


class BTMultiSettings(ReadoutSettings):
    """Bradley-Terry, with one model for all tasks."""

    method = "bt-multi"
