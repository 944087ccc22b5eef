"""The settings of ``pref-gen maniskill``."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from data_cards.base import limits
from data_cards.base.settings import Seed, Settings, TaskNames, known_tasks
from datagen.maniskill.tasks import TASKS, Cause, Cue


class ManiSkillSettings(Settings):
    """What a colour-swap dataset holds. Counts are per task."""

    tasks: TaskNames = Field(tuple(TASKS), description="Tasks, separated by commas.")
    swap_colors: bool = Field(False, description="Add test_swapped: the validation pairs with the colours exchanged.")
    cue: Cue = Field(
        "color", description="The misleading cue that goes with the larger cube. Any but color adds test_swapped."
    )
    cause: Cause | None = Field(
        None, description="Make a twin dataset, where only the reasons reveal that this is the cause. Needs --anchors."
    )
    anchors: TaskNames | None = Field(
        None, description="With --cause: tasks in which size and colour vary apart, and each decides half the pairs."
    )
    pairs: int = Field(500, ge=1, le=limits.PLANNED_PAIRS, description="Training pairs for each task.")
    eval_pairs: int = Field(100, ge=1, le=limits.PLANNED_PAIRS, description="Validation pairs for each task.")
    confound: float = Field(1.0, ge=0, le=1, description="The share of training pairs with the task's usual cue.")
    obs: Literal["rgb", "state"] = Field("rgb", description="rgb stores videos beside the state.")
    image_size: int = Field(84, ge=32, le=limits.IMAGE_SIZE, multiple_of=2, description="A frame's side, in pixels.")
    robot_mesh: Literal["auto", "simplified", "full"] = Field(
        "auto", description="The robot's mesh in frames. auto is simplified on a CPU and full on a GPU."
    )
    seed: Seed = Field(0, description="The same seed gives the same layouts and segments.")

    @property
    def all_tasks(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.tasks, *(self.anchors or ()))))

    @property
    def has_twins(self) -> bool:
        """Whether there is a ``test_swapped``."""
        return self.swap_colors or self.cue != "color" or self.cause is not None

    @field_validator("tasks", "anchors")
    @classmethod
    def _known(cls, tasks: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return tasks and tuple(known_tasks(tasks, TASKS))

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.swap_colors and self.cue != "color":
            raise ValueError(f"--cue {self.cue} swaps the {self.cue} in test_swapped. Leave out --swap-colors.")
        if self.cause is None:
            if self.anchors:
                raise ValueError("--anchors belong to a twin dataset. Add --cause size, or --cause color.")
            return self
        if not self.anchors:
            spare = [task for task in TASKS if task not in self.tasks] or ["place", "pull"]
            raise ValueError(
                "In a twin dataset the larger cube is always red, so the words for size and colour get their meaning "
                f"only from anchor tasks, and there are none. Add --anchors {','.join(spare)}."
            )
        if set(self.tasks) <= set(self.anchors):
            raise ValueError("Every task is an anchor, so none is left for --cause to decide. Name fewer --anchors.")
        if self.cue != "color" or self.confound != 1:
            given = "--confound" if self.cue == "color" else "--cue"
            raise ValueError(f"Twins have the same labels only if size and colour always agree. Leave out {given}.")
        return self
