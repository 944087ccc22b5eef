"""The settings of ``pref-gen simulate``."""

from typing import Self

from pydantic import Field, model_validator

from data_cards.base import limits
from data_cards.base.settings import Seed, Settings, TaskNames

RANDOM = "random"


class SimulateSettings(Settings):
    """What to generate in a simulator of your own. Counts are per task."""

    simulator: str = Field(description="A subclass of datagen.Simulator, as module:Class.")
    tasks: TaskNames | None = Field(None, description="Tasks, separated by commas. [default: all]")
    policy: list[str] = Field(
        default_factory=list,
        description=f"Your own policy as module:callable, or {RANDOM}. Repeatable. [default: {RANDOM}]",
    )
    episodes: int = Field(200, ge=2, le=limits.EPISODES, description="Training episodes.")
    eval_episodes: int = Field(50, ge=2, le=limits.EPISODES, description="Validation episodes.")
    pairs: int = Field(2000, ge=1, le=limits.PAIRS, description="Training pairs.")
    eval_pairs: int = Field(200, ge=1, le=limits.PAIRS, description="Validation pairs.")
    segment_length: int = Field(32, ge=1, le=limits.EPISODES, description="Steps in a segment.")
    seed: Seed = Field(0, description="The same seed gives the same rows.")

    @model_validator(mode="after")
    def _is_a_users_own(self) -> Self:
        if ":" not in self.simulator:
            raise ValueError(f"--simulator should be module:Class, not {self.simulator!r}.")
        return self
