"""The settings of ``pref-gen import``, which a manifest records for each file."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from data_cards.base import limits
from data_cards.base.errors import unknown_name
from data_cards.base.settings import Settings, task_name
from data_cards.format.folders import SPLITS

PAIRS_ONLY = ("annotator", "tie_label", "label_codes")
RECORDINGS_ONLY = ("validation_fraction", "fps", "cameras", "image_size", "upside_down", "absolute_actions")


class ImportSettings(Settings):
    """What a source does not say about itself."""

    task: str = Field(default="", description="A name for the task. A pair file needs one. [default: from the source]")
    split: str = Field(default="train", description=f"One of {', '.join(SPLITS)}.")
    instruction: str | None = Field(
        default=None, min_length=1, description="The task as a sentence. [default: the source's, or its name]"
    )
    annotator: str = Field(default="unknown", min_length=1, description="Who or what gave the labels.")
    tie_label: float | None = Field(
        default=None, description="A value outside 0-1, such as -1, that marks a tie in the file."
    )
    label_codes: tuple[float, ...] | None = Field(
        default=None,
        description="The file's labels for FIRST,TIE,SECOND or FIRST,SECOND, such as 1,2,3. [default: 0,0.5,1]",
    )
    validation_fraction: float = Field(
        default=0.15,
        ge=0,
        lt=1,
        description="About this share of the episodes goes to validation, unless the source has its own.",
    )
    fps: float | None = Field(
        default=None, ge=0.01, le=limits.FPS, description="Steps in a second. [default: the source's]"
    )
    cameras: tuple[str, ...] | None = Field(
        default=None, description="Cameras to keep, separated by commas. Labellers see the first. [default: all]"
    )
    image_size: int | None = Field(
        default=None,
        ge=32,
        le=limits.IMAGE_SIZE,
        description="Scale frames down to this longest side. [default: as they are]",
    )
    upside_down: bool | None = Field(
        default=None, description="Say that the frames are upside down, to turn them upright. [default: the source's]"
    )
    absolute_actions: bool = Field(default=False, description="Say that actions are positions to go to.")
    max_gb: float = Field(
        default=limits.UNPACKED_GB,
        gt=0,
        description="Refuse a file that would unpack to more gigabytes than this, as float32.",
    )

    @field_validator("task")
    @classmethod
    def _one_task(cls, task: str) -> str:
        if not (name := task_name(task)) or "," in name or not name.isprintable():
            raise ValueError("should be one name, without commas")
        return name

    @field_validator("split")
    @classmethod
    def _known_split(cls, split: str) -> str:
        if split not in SPLITS:
            raise unknown_name("split", split, SPLITS)
        return split

    @field_validator("tie_label")
    @classmethod
    def _not_a_preference(cls, value: float | None) -> float | None:
        if value is not None and 0 <= value <= 1 and value != 0.5:
            raise ValueError("should be outside 0-1")
        return value

    @field_validator("label_codes", "cameras", mode="before")
    @classmethod
    def _split_codes(cls, codes: Any) -> Any:
        return codes.split(",") if isinstance(codes, str) else codes

    @field_validator("label_codes")
    @classmethod
    def _distinct_codes(cls, codes: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if codes is not None and (len(codes) not in (2, 3) or len(set(codes)) < len(codes)):
            raise ValueError("should be different numbers for FIRST,TIE,SECOND or FIRST,SECOND")
        return codes

    @model_validator(mode="after")
    def _one_coding(self) -> Self:
        if self.label_codes is not None and self.tie_label is not None:
            raise ValueError("--label-codes already says which label is a tie. Leave out --tie-label.")
        return self
