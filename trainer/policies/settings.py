"""The settings of each policy method."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from data_cards.base import limits
from data_cards.base.settings import TaskNames, flag
from data_cards.format.folders import DEFAULT_LABELS
from trainer.core.settings import LENGTHS, BatchSize, HiddenSize, Lengths, Needs, RunSettings, Starts, Updates
from trainer.rewards.settings import PREFER_WEIGHT

ONLINE_DEFAULTS = {"lambda_loser": 0.8, "learning_rate": 3e-4, "batch_size": 32}
"""What online PPL takes in place of the offline defaults."""
CENTRED_DEFAULTS = {"alpha": 0.03, "steps": 600}
"""What the centred objective takes in place of the published one's defaults."""
PREFER_DEFAULTS: dict[str, Any] = {"temperature": 0.07, "steps": 1500}
"""What P-IQL takes with a sentence. At its usual temperature the policy hardly leaves the data's usual manner."""
_CENTRED_ONLY = ("move_penalty", "fall_back")
_PUBLISHED_ONLY = ("lambda_loser", "likelihood", "score", "online")
TRUE_REWARD = "true"


class PolicySettings(RunSettings):
    """What all policy methods share. Each starts by cloning all the data, and trains one policy for each task."""

    family = "policy"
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
    shuffle_labels: bool = Field(False, description="A control: deal the labels and scores out again at random.")

    @property
    def given_reward(self) -> str | None:
        """What the policy learns from in place of preferences: a reward model's run, or the stored rewards."""
        return None

    @property
    def needs(self) -> Needs:
        if self.given_reward:
            return Needs(rewards=self.given_reward == TRUE_REWARD, control=True)
        return Needs((self.labels,) if self.labels else ("regret", DEFAULT_LABELS), bool(self.labels), control=True)


class SFTSettings(PolicySettings):
    """Clone all the data, and then the preferred segments."""

    method = "sft"
    without_flags = ("comparisons",)
    batch_size: BatchSize = Field(1024, description="Steps in an update.")


class CPLSettings(PolicySettings):
    """Contrastive preference learning: score a segment by the policy's log-likelihood."""

    method = "cpl"
    paper = "Hejna et al., CPL, ICLR 2024."
    steps: Updates = Field(
        1500, description=f"Updates after cloning. [default: {CENTRED_DEFAULTS['steps']}, or 1500 if published]"
    )
    batch_size: BatchSize = Field(16, description="Pairs in an update.")
    objective: Literal["centred", "published"] | None = Field(
        None,
        description="prefkit's own objective, which stays near the data, or the paper's. "
        "[default: centred, unless a setting of the published one is changed]",
    )
    alpha: float = Field(
        0.1,
        gt=0,
        description="The temperature α, on the scale of a squared action error. "
        f"[default: {CENTRED_DEFAULTS['alpha']}, or 0.1 if published]",
    )
    lambda_loser: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Published: λ, the weight of the loser's score. [default: what the dataset suggests, or 0.5]",
    )
    likelihood: Literal["gaussian", "squared"] = Field(
        "gaussian",
        description="log π and log b as true log-densities, in either objective; or as minus the squared error, "
        "which chooses the published one.",
    )
    lengths: Lengths = Field(None, description=LENGTHS)
    move_penalty: float = Field(
        0.3, gt=0, description="Centred: β, the price of the squared move from the anchor. It rises with few episodes."
    )
    fall_back: bool = Field(
        True, description="Centred: keep the clone where labels are all ties, or at chance on validation pairs."
    )

    @property
    def is_centred(self) -> bool:
        return self.objective == "centred" or (self.objective is None and not self.changed(_PUBLISHED_ONLY))

    @property
    def unused_fields(self) -> set[str]:
        return set() if self.is_centred else set(_CENTRED_ONLY)

    def resolved(self) -> Self:
        """With the objective named, and that objective's defaults."""
        if not self.is_centred:
            return self.model_copy(update={"objective": "published"})
        defaults = {name: value for name, value in CENTRED_DEFAULTS.items() if name not in self.model_fields_set}
        return self.model_copy(update=defaults | {"objective": "centred"})

    def _other_defaults(self) -> Collection[str]:
        return CENTRED_DEFAULTS if self.is_centred else ()

    @model_validator(mode="after")
    def _flags_suit_the_objective(self) -> Self:
        published = self.changed(_PUBLISHED_ONLY)
        if self.is_centred and published:
            raise ValueError(f"{flag(published[0])} belongs to the published objective. Leave out --objective centred.")
        if not self.is_centred and (centred := self.changed(_CENTRED_ONLY)):
            cause = flag(published[0]) if published else "--objective"
            raise ValueError(
                f"{flag(centred[0])} belongs to the centred objective, and {cause} chooses the published one. "
                "Leave one of them out."
            )
        return self


class OnlineSettings(RunSettings):
    """What the online methods share."""

    family = "online"
    queries: int = Field(
        6000, ge=1, le=limits.PAIRS, description="Online: the budget of comparisons, spread evenly over the rounds."
    )
    rounds: int = Field(60, ge=1, le=limits.EPISODES, description="Online: how often to roll out, ask and update.")
    round_episodes: int = Field(24, ge=2, le=limits.EPISODES, description="Online: episodes in a round.")
    round_steps: Updates = Field(50, description="Online: updates on the preferences in a round.")
    teacher: Literal["oracle", "regret", "policy-regret"] = Field("oracle", description="Online: who is asked.")
    segment_length: int = Field(32, ge=1, description="Online: steps in a segment.")
    episode_length: int = Field(128, ge=1, le=500, description="Online: steps in an episode.")

    @model_validator(mode="after")
    def _rounds_can_spend_the_budget(self) -> Self:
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


class PPLSettings(OnlineSettings, CPLSettings):
    """Policy-labeled preference learning: score a segment by its regret, given the policy that made it."""

    method = "ppl"
    family = "policy"
    paper = "Cho et al., *Policy-labeled Preference Learning: Is Preference Enough for RLHF?*, ICML 2025."
    policy_labels: Literal["true", "deterministic", "estimated", "shuffled"] | None = Field(
        None,
        description="The stored log-probs, none, those of a clone of each behaviour policy, or as a control those of "
        "another episode. [default: true, or deterministic for data without log-probs]",
    )
    lookahead: int = Field(
        12, ge=1, le=limits.BATCH_SIZE, description="L, the steps over which the divergence is averaged."
    )
    score: str | None = Field(None, description="Published: your own score of each step, as module:callable.")
    online: bool = Field(
        False,
        description="Learn one task from scratch, asking a teacher about the policy's rollouts. The defaults become "
        + ", ".join(f"{flag(name)} {value}" for name, value in ONLINE_DEFAULTS.items())
        + ".",
    )
    window: int = Field(
        3, ge=1, le=limits.EPISODES, description="Online: the latest rounds whose answers are trained on."
    )
    noise: float = Field(0.5, gt=0, description="Online: the standard deviation of the policy's actions.")

    @property
    def needs(self) -> Needs:
        """PPL takes a named dataset that has no log-probs, but does not choose one."""
        stored = ("true", "shuffled")
        return replace(super().needs, log_probs=self.policy_labels in (*stored, *([] if self.data else [None])))

    @property
    def plugin(self) -> str | None:
        return self.score

    @property
    def unused_fields(self) -> set[str]:
        if self.online:
            offline = {
                "steps",
                "cloning_steps",
                "shuffle_labels",
                "comparisons",
                "eval_cloning",
                "objective",
                "lengths",
            }
            return super().unused_fields | offline
        return super().unused_fields | {"noise", "window", *OnlineSettings.model_fields} - set(RunSettings.model_fields)

    def _other_defaults(self) -> Collection[str]:
        return ONLINE_DEFAULTS if self.online else super()._other_defaults()

    @model_validator(mode="after")
    def _flags_have_an_effect(self) -> Self:
        for name in sorted(self.unused_fields - {"objective"}):  # Online, it can only be the published one.
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{flag(name)} has no effect {'with' if self.online else 'without'} --online.")
        if self.score and self.lookahead != PPLSettings.model_fields["lookahead"].default:
            raise ValueError("--lookahead is part of PPL's score, which --score replaces. Leave it out.")
        if self.online and self.policy_labels in ("estimated", "shuffled"):
            raise ValueError("An online run knows its own log-probs. Use --policy-labels true or deterministic.")
        return self


class PIQLSettings(PolicySettings):
    """Fit a Bradley-Terry reward, relabel the data with it, and run implicit Q-learning."""

    method = "piql"
    steps: Updates = Field(6000, description="Updates of IQL.")
    batch_size: BatchSize = Field(256, description="Steps in an update.")
    reward: str | None = Field(
        None, description="A reward model's run, or 'true' for the stored rewards. [default: fit one to --labels]"
    )
    prefer: str | None = Field(
        None,
        description="A sentence that says how the task should be done, for --reward RUN. The defaults become "
        + ", ".join(f"{flag(name)} {value}" for name, value in PREFER_DEFAULTS.items())
        + ".",
    )
    prefer_weight: float = Field(
        PREFER_WEIGHT, gt=0, description="The spread of that sentence's reward, over that of the task's."
    )
    reward_steps: Updates = Field(1500, description="Updates of the reward that is fitted.")
    lengths: Lengths = Field(None, description=LENGTHS)
    ending: Literal["good", "bad"] | None = Field(
        None, description="Whether a termination is good, as a goal is, or bad. [default: as labels or success say]"
    )
    expectile: float = Field(0.7, gt=0, lt=1, description="The expectile of Q that V learns.")
    temperature: float = Field(1 / 3, gt=0, description="The temperature of the advantage weights.")
    discount: float = Field(0.99, ge=0, lt=1, description="The discount.")

    @property
    def given_reward(self) -> str | None:
        return self.reward

    def resolved(self) -> Self:
        defaults = {name: PREFER_DEFAULTS[name] for name in self._other_defaults() if name not in self.model_fields_set}
        return self.model_copy(update=defaults)

    def _other_defaults(self) -> Collection[str]:
        return () if self.prefer is None else PREFER_DEFAULTS

    @model_validator(mode="after")
    def _flags_have_an_effect(self) -> Self:
        if self.reward and self.reward_steps != PIQLSettings.model_fields["reward_steps"].default:
            raise ValueError("--reward-steps has no effect with --reward, since no reward is fitted. Leave it out.")
        if self.prefer is not None and self.reward in (None, TRUE_REWARD):
            raise ValueError("--prefer needs a reward model that was trained on reasons. Name its run with --reward.")
        if self.prefer is None and self.prefer_weight != PREFER_WEIGHT:
            raise ValueError("--prefer-weight has no effect without --prefer. Leave it out.")
        return self


class PebbleSettings(OnlineSettings):
    """Online PPL's baseline: learn a reward from the teacher's answers, and run SAC on it.

    SAC's state is not kept, so an unfinished run that is resumed starts again.
    """

    method = "pebble"
    without_flags = ("data", "labels")
    tasks: TaskNames | None = Field(None, description="The one task to learn. [required]")
    sac_steps: Updates = Field(800, description="Updates of SAC in a round.")
    batch_size: BatchSize = Field(256, description="Steps in an update of SAC.")
    learning_rate: float = Field(1e-3, gt=0, description="SAC's learning rate.")
    hidden_size: HiddenSize = Field(128, description="The width of every network's two hidden layers.")
    eval_episodes: Starts = Field(100, description="New starts on which success is measured; 0 skips that.")
