"""The settings of ``pref-gen metaworld``, and the sizes that follow from them."""

import math
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from annotators.settings import ReasonSettings
from data_cards.names import known_tasks
from data_cards.settings import Seed, TaskNames
from datagen.metaworld.tasks import HORIZON, INSTRUCTIONS, PAPER_HOLDOUT, PAPER_TASKS

SUCCESS_TARGETS = {"homogeneous": (0.5,), "heterogeneous": (0.2, 0.5)}
DEFAULT_NOISE = 0.3
_MIXED_EPISODES = 270
_DENSE_SEGMENTS = 2500
_USUAL_SPACING = 32
_SPARSE_SPACING = 4
"""So close that 20,000 segments need about as many episodes as the 2,500 of dense comparisons."""

_Noises = Annotated[
    tuple[Annotated[float, Field(gt=0)], ...], BeforeValidator(lambda v: v.split(",") if isinstance(v, str) else v)
]


class MetaWorldSettings(ReasonSettings):
    """What to generate. Counts are per task."""

    tasks: TaskNames | None = Field(
        None,
        description="Tasks to train on, separated by commas. "
        "[default: pick-place,pick-place-wall,push-wall, with push held out]",
    )
    holdout: TaskNames | None = Field(None, description="Tasks for the test_heldout split alone.")
    episodes: int | None = Field(
        None, ge=2, description="Training episodes, and held-out ones. [default: 270, or as the comparisons need]"
    )
    eval_episodes: int | None = Field(None, ge=2, description="Validation episodes. [default: a quarter, up to 72]")
    pairs: int | None = Field(None, ge=1, description="Training pairs. [default: 4000, or 10000 when sparse]")
    eval_pairs: int = Field(500, ge=1, description="Pairs in each other split.")
    segment_length: int = Field(64, ge=1, description="Steps in a segment.")
    episode_length: int = Field(HORIZON, ge=1, le=500, description="Steps in an episode.")
    comparisons: Literal["dense", "sparse"] = Field(
        "dense", description="Whether a training segment is in many pairs, or in one."
    )
    behavior: Literal["mixed", "homogeneous", "heterogeneous"] | None = Field(
        None,
        description="Policies from expert to random; one with 50% success; or one with 20% and one with 50%. "
        "[default: mixed, or none beside --policy]",
    )
    policy: list[str] = Field(default_factory=list, description="Your own policy, as module:callable. Repeatable.")
    noise: _Noises | None = Field(
        None, description=f"Action noise of each calibrated policy, worst first. [default: {DEFAULT_NOISE}]"
    )
    disturbance: float = Field(0.0, ge=0, description="Noise added to each movement, unseen in the stored action.")
    seed: Seed = Field(0, description="The same seed gives the same rows.")

    @property
    def train_tasks(self) -> tuple[str, ...]:
        return self.tasks or PAPER_TASKS

    @property
    def heldout_tasks(self) -> tuple[str, ...]:
        return self.holdout or (() if self.tasks else PAPER_HOLDOUT)

    @property
    def built_in_behavior(self) -> str | None:
        return self.behavior or (None if self.policy else "mixed")

    def value_spacing(self, split: str) -> int:
        """The divisor of the segment length that is nearest to 32, or 4 if sparse. Segments start on its multiples."""
        wanted = _SPARSE_SPACING if self.is_sparse(split) else _USUAL_SPACING
        divisors = [n for n in range(1, self.segment_length + 1) if self.segment_length % n == 0]
        return min(divisors, key=lambda n: abs(math.log(n / wanted)))

    def split_tasks(self) -> list[tuple[str, str]]:
        """Each split and task that gets episodes."""
        trained = [(split, task) for split in ("train", "validation") for task in self.train_tasks]
        return trained + [("test_heldout", task) for task in self.heldout_tasks]

    def is_sparse(self, split: str) -> bool:
        return split == "train" and self.comparisons == "sparse"

    def pair_count(self, split: str) -> int:
        return (self.pairs or (10_000 if self.is_sparse(split) else 4000)) if split == "train" else self.eval_pairs

    def episode_count(self, split: str) -> int:
        if given := self.eval_episodes if split == "validation" else self.episodes:
            return given
        if split == "validation":
            usual = min(self.episode_count("train") // 4, 72)
        elif self.is_sparse(split):
            usual = 0
        elif self.behavior in SUCCESS_TARGETS:
            usual = math.ceil(_DENSE_SEGMENTS / self._segments_per_episode(split))
        else:
            usual = _MIXED_EPISODES
        return max(usual, self._episodes_needed(split))

    def _segments_per_episode(self, split: str) -> int:
        return (self.episode_length - self.segment_length) // self.value_spacing(split) + 1

    def _episodes_needed(self, split: str) -> int:
        """The fewest episodes whose segments make the split's pairs, the two sides being of different episodes."""
        pairs, each = self.pair_count(split), self._segments_per_episode(split)
        if self.is_sparse(split):
            return math.ceil(2 * pairs / each) + 1
        return math.ceil((1 + math.sqrt(1 + 8 * pairs / each**2)) / 2)

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        known_tasks(self.train_tasks + self.heldout_tasks, INSTRUCTIONS)
        if both := [task for task in self.heldout_tasks if task in self.train_tasks]:
            raise ValueError(f"{both[0]} is both held out and trained on. Take it out of --holdout or of --tasks.")
        if self.segment_length > self.episode_length:
            raise ValueError(
                f"--segment-length {self.segment_length} is longer than any episode ({self.episode_length} steps). "
                "Lower it, or raise --episode-length."
            )
        for split, _ in self.split_tasks():
            if self.episode_count(split) < (needed := self._episodes_needed(split)):
                episodes = "--eval-episodes" if split == "validation" else "--episodes"
                raise ValueError(
                    f"{self.episode_count(split)} episodes are too few for {self.pair_count(split)} {split} pairs. "
                    f"Raise {episodes} to {needed}, or lower {'--pairs' if split == 'train' else '--eval-pairs'}."
                )
        targets = SUCCESS_TARGETS.get(self.behavior or "", ())
        if self.noise is not None and not targets:
            raise ValueError("--noise is for calibrated policies. Add --behavior homogeneous or heterogeneous.")
        if self.noise is not None and len(self.noise) not in (1, len(targets)):
            raise ValueError(
                f"--noise takes one value, or one for each of the {len(targets)} {self.behavior} policies."
            )
        return self
