"""What the settings of the policy methods share, offline and online."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from data_cards.base import limits
from data_cards.base.settings import TaskNames
from data_cards.format.folders import DEFAULT_LABELS
from trainer.core.settings import HiddenSize, Needs, RunSettings, Starts, Updates

if TYPE_CHECKING:
    from data_cards.store.reader import Dataset
    from trainer.core.loop import Phase
    from trainer.policies.learner import Learner

TRUE_REWARD = "true"


class PolicySettings(RunSettings):
    """What all policy methods share. Each starts by cloning all the data, and trains one policy for each task."""

    family = "policy"
    network: ClassVar[str | None] = None
    """The ``Actor`` that is trained in the built-in one's place, as ``module:Class``."""

    steps: Updates = Field(1500, description="Updates after cloning.")
    learning_rate: float = Field(1e-3, gt=0, description="Adam's first learning rate after cloning.")
    cloning_steps: Updates = Field(2000, description="Updates of plain cloning.")
    hidden_size: HiddenSize = Field(128, description="The width of the two hidden layers.")
    eval_episodes: Starts = Field(100, description="New starts on which success is measured; 0 skips that.")
    eval_cloning: bool = Field(True, description="Also measure the policy as it was after plain cloning.")
    comparisons: Literal["dense", "sparse"] | None = Field(
        None,
        description="Compare all segments in a batch by their scores, or keep to the stored pairs. "
        "[default: dense where the label set allows it]",
    )
    shuffle_labels: bool = Field(False, description="A control: shuffle the labels and scores among the pairs.")

    @property
    def given_reward(self) -> str | None:
        """What the policy learns from in place of preferences: a reward model's run, or the stored rewards."""
        return None

    @property
    def may_fall_back(self) -> bool:
        """Whether the clone is kept in the policy's place where the labels teach nothing."""
        return False

    @property
    def needs(self) -> Needs:
        if self.given_reward:
            return Needs(rewards=self.given_reward == TRUE_REWARD, control=True)
        return Needs((self.labels,) if self.labels else ("regret", DEFAULT_LABELS), bool(self.labels), control=True)

    def suited_to(self, dataset: Dataset) -> Self:
        """With the method's own choices that depend on the dataset made."""
        return self

    def footprint(self, longest: int) -> tuple[int, int, int]:
        """A task's networks, and an update's steps and comparisons, where a segment has up to ``longest`` steps."""
        raise NotImplementedError

    def phases(self, learner: Learner, dataset: Dataset) -> Iterable[Phase]:
        """The phases that take ``learner.actor`` on from the clone. Each is asked for once those before are fitted.

        The call itself comes before any training: it gives the learner any further networks, and refuses what it can.
        """
        raise NotImplementedError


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
