"""What the settings of the online methods share."""

import math
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from data_cards.base import limits
from data_cards.base.settings import TaskNames
from trainer.core.settings import HiddenSize, RunSettings, Starts, Updates


class OnlineSettings(RunSettings):
    """What the online methods share."""

    family = "online"
    without_flags = ("data", "labels")

    tasks: TaskNames | None = Field(None, description="The one task to learn. [required]")
    hidden_size: HiddenSize = Field(128, description="The width of every network's two hidden layers.")
    eval_episodes: Starts = Field(100, description="New starts on which success is measured; 0 skips that.")
    queries: int = Field(6000, ge=1, le=limits.PAIRS, description="Comparisons in all, spread evenly over the rounds.")
    rounds: int = Field(60, ge=1, le=limits.EPISODES, description="How often to roll out, ask and update.")
    round_episodes: int = Field(24, ge=2, le=limits.EPISODES, description="Episodes in a round.")
    round_steps: Updates = Field(50, description="Updates on the preferences in a round.")
    teacher: Literal["oracle", "regret", "policy-regret"] = Field("oracle", description="Who is asked.")
    segment_length: int = Field(32, ge=1, description="Steps in a segment.")
    episode_length: int = Field(128, ge=1, le=500, description="Steps in an episode.")

    def learn(self, rounds: Any) -> None:
        """Train the actor of ``rounds``, a :class:`trainer.online.Rounds`, with that loop's stages."""
        raise NotImplementedError

    @model_validator(mode="after")
    def _rounds_can_spend_the_budget(self) -> Self:
        if self.data or self.labels:
            raise ValueError("An online run gathers its own data. Leave out --data and --labels.")
        if self.segment_length > self.episode_length:
            raise ValueError("--segment-length is longer than an episode. Lower it, or raise --episode-length.")
        if self.queries < self.rounds:
            raise ValueError(
                f"--queries {self.queries} leaves some of the {self.rounds} rounds without one. Lower --rounds."
            )
        if self.rounds * self.round_episodes > limits.EPISODES:
            raise ValueError(f"--rounds times --round-episodes has a limit of {limits.EPISODES:,}. Lower one of them.")
        possible = math.comb(self.round_episodes, 2) * (self.episode_length // self.segment_length) ** 2
        if self.queries > possible * self.rounds:
            raise ValueError(f"These rounds make only {possible * self.rounds} --queries. Raise --round-episodes.")
        return self
