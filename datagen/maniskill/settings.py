"""The settings of ``pref-gen maniskill``."""

from typing import Literal

from pydantic import Field, field_validator

from data_cards.base import limits
from data_cards.base.names import known_tasks
from data_cards.base.settings import Seed, Settings, TaskNames
from datagen.maniskill.tasks import TASKS


class ManiSkillSettings(Settings):
    """What a colour-swap dataset holds. Counts are per task."""

    tasks: TaskNames = Field(tuple(TASKS), description="Tasks, separated by commas.")
    swap_colors: bool = Field(False, description="Add test_swapped: the validation pairs with the colours exchanged.")
    pairs: int = Field(500, ge=1, le=limits.PLANNED_PAIRS, description="Training pairs for each task.")
    eval_pairs: int = Field(100, ge=1, le=limits.PLANNED_PAIRS, description="Validation pairs for each task.")
    confound: float = Field(1.0, ge=0, le=1, description="The share of training pairs with the task's usual colours.")
    obs: Literal["rgb", "state"] = Field("rgb", description="rgb stores videos beside the state.")
    image_size: int = Field(84, ge=32, le=limits.IMAGE_SIZE, multiple_of=2, description="A frame's side, in pixels.")
    robot_mesh: Literal["auto", "simplified", "full"] = Field(
        "auto", description="The robot's mesh in frames. auto is simplified on a CPU and full on a GPU."
    )
    seed: Seed = Field(0, description="Decides every layout and segment.")

    @field_validator("tasks")
    @classmethod
    def _known(cls, tasks: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(known_tasks(tasks, TASKS))
