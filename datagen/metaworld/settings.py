"""The settings of ``pref-gen metaworld``, and the sizes that follow from them."""

import math
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from annotators.settings import USUAL_SPACING, ReasonSettings, value_spacing
from data_cards.base import limits
from data_cards.base.settings import Seed, TaskNames, flag, known_tasks
from datagen.metaworld.tasks import HORIZON, INSTRUCTIONS, PAPER_HOLDOUT, PAPER_TASKS, VIEWS

SUCCESS_TARGETS = {"homogeneous": (0.5,), "heterogeneous": (0.2, 0.5), "far-apart": (0.1, 0.8), "sac": (0.2, 0.5)}
DEFAULT_NOISE = 0.3
_MIXED_EPISODES = 270
_DENSE_SEGMENTS = 2500
_SPARSE_SPACING = 4
"""So close that 20,000 segments need about as many episodes as the 2,500 of dense comparisons."""

_COMMAS = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)
_Noises = Annotated[tuple[Annotated[float, Field(ge=limits.LEAST_NOISE, le=limits.NOISE)], ...], _COMMAS]


class MetaWorldSettings(ReasonSettings):
    """What to generate. Counts are per task."""

    tasks: TaskNames | None = Field(
        None,
        description="Tasks to train on, separated by commas. "
        "[default: pick-place,pick-place-wall,push-wall, with push held out]",
    )
    holdout: TaskNames | None = Field(None, description="Tasks that appear only in the test_heldout split.")
    episodes: int | None = Field(
        None,
        ge=2,
        le=limits.EPISODES,
        description="Training episodes, and held-out ones. [default: 270, or as the comparisons need]",
    )
    eval_episodes: int | None = Field(
        None, ge=2, le=limits.EPISODES, description="Validation episodes. [default: a quarter, up to 72]"
    )
    pairs: int | None = Field(
        None, ge=1, le=limits.PAIRS, description="Training pairs. [default: 4000, or 10000 when sparse]"
    )
    eval_pairs: int = Field(500, ge=1, le=limits.PAIRS, description="Pairs in each other split.")
    segment_length: int = Field(64, ge=1, le=limits.EPISODE_LENGTH, description="Steps in a segment.")
    episode_length: int = Field(HORIZON, ge=1, le=limits.EPISODE_LENGTH, description="Steps in an episode.")
    comparisons: Literal["dense", "sparse"] = Field(
        "dense", description="dense: a training segment is in many pairs. sparse: in one."
    )
    behavior: Literal["mixed", "homogeneous", "heterogeneous", "far-apart", "sac", "styles"] | None = Field(
        None,
        description="The policies that act. mixed: from expert to random. homogeneous: one with 50% success. "
        "heterogeneous: two, with 20% and 50%. far-apart: 10% and 80%. sac: checkpoints of SAC at 20% and 50%. "
        "styles: the expert in many styles. "
        "[default: mixed, or none beside --policy]",
    )
    policy: list[str] = Field(default_factory=list, description="Your own policy, as module:callable. Repeatable.")
    noise: _Noises | None = Field(
        None, description=f"Action noise of each calibrated policy, worst first. [default: {DEFAULT_NOISE}]"
    )
    disturbance: float = Field(
        0.0, ge=0, le=limits.NOISE, description="Noise added to each movement. The stored action does not include it."
    )
    values: bool = Field(
        True,
        description="Measure the expert's values now. They take most of the time, and only regret needs them.",
    )
    value_retries: int = Field(
        2,
        ge=0,
        le=2,
        description="How often the expert backs off and tries again when it fails while a value is measured.",
    )
    obs: Literal["state", "rgb"] = Field("state", description="With rgb, each episode also has a video.")
    image_size: int = Field(128, ge=32, le=limits.IMAGE_SIZE, multiple_of=2, description="A frame's side, in pixels.")
    frame_stride: int = Field(1, ge=1, description="Draw every Nth frame and hold it, as a slower camera does.")
    cameras: Annotated[tuple[str, ...], _COMMAS] = Field(
        VIEWS, description="The cameras to store videos of, separated by commas. The first is the default one."
    )
    seed: Seed = Field(0, description="The same seed gives the same dataset.")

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
        return value_spacing(self.segment_length, _SPARSE_SPACING if self.is_sparse(split) else USUAL_SPACING)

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

    @field_validator("tasks", "holdout")
    @classmethod
    def _known(cls, tasks: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return tasks and known_tasks(tasks, INSTRUCTIONS)

    @field_validator("cameras")
    @classmethod
    def _known_cameras(cls, cameras: tuple[str, ...]) -> tuple[str, ...]:
        if not cameras or len(set(cameras) & set(VIEWS)) < len(cameras):
            raise ValueError(f"should be {', '.join(VIEWS)} or both, each once")
        return cameras

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if both := [task for task in self.heldout_tasks if task in self.train_tasks]:
            raise ValueError(f"{both[0]} is both held out and trained on. Take it out of --holdout or of --tasks.")
        if self.segment_length > self.episode_length:
            raise ValueError(
                f"--segment-length {self.segment_length} is longer than any episode ({self.episode_length} steps). "
                f"Lower it, or use --episode-length {self.segment_length}."
            )
        needs = {split: self._episodes_needed(split) for split, _ in self.split_tasks()}
        # --episodes serves two splits, so the one that needs most is named.
        for split, needed in sorted(needs.items(), key=lambda need: -need[1]):
            episodes = "--eval-episodes" if split == "validation" else "--episodes"
            pairs = "--pairs" if split == "train" else "--eval-pairs"
            if needed > limits.EPISODES:
                raise ValueError(
                    f"{self.pair_count(split)} {split} pairs need {needed:,} episodes, and {episodes} has a limit of "
                    f"{limits.EPISODES:,}. Lower {pairs}."
                )
            if self.episode_count(split) < needed:
                raise ValueError(
                    f"{self.episode_count(split)} episodes are too few for {self.pair_count(split)} {split} pairs. "
                    f"Use {episodes} {needed}, or lower {pairs}."
                )
        if self.behavior == "sac" and len(self.train_tasks + self.heldout_tasks) > limits.SAC_TASKS:
            raise ValueError(f"--behavior sac has a limit of {limits.SAC_TASKS} tasks. Name fewer --tasks.")
        if not self.values and self.changed(["value_retries"]):
            raise ValueError("--value-retries has no effect with --no-values. Leave one of them out.")
        if self.obs == "state" and (idle := self.changed(["image_size", "frame_stride", "cameras"])):
            raise ValueError(f"{flag(idle[0])} has no effect without videos. Add --obs rgb.")
        if self.noise is not None:
            fitting = [name for name, targets in SUCCESS_TARGETS.items() if len(self.noise) in (1, len(targets))]
            if not fitting:
                raise ValueError("--noise takes one value, or one for each of 2 policies.")
            if self.behavior not in fitting:
                raise ValueError(
                    f"--noise gives a value for each calibrated policy. Add --behavior {' or '.join(fitting[:2])}."
                )
        return self
