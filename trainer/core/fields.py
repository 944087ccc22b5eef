"""The columns that a model reads."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel

from data_cards.format.manifest import TaskInfo


class ModelFields(BaseModel):
    """Those of the first task, and how they are scaled."""

    observation_fields: list[str]
    action_fields: list[str]
    other_tasks: dict[str, dict[str, Any]] = {}
    """What differs for a task that has a network of its own, and other columns than the first."""
    discrete_actions: int | None = None
    """How many there are, where they are discrete."""
    unit_free: bool = False
    """See :mod:`trainer.core.scaling`."""

    def of(self, task: str) -> Self:
        """As it is for ``task``."""
        return self.model_copy(update=self.other_tasks[task]) if task in self.other_tasks else self


def fields_of(info: TaskInfo) -> dict[str, Any]:
    return info.model_dump(include={"observation_fields", "action_fields"})


def by_first_task(fields: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """The arguments of :class:`ModelFields`, from those of each task."""
    first = next(iter(fields.values()))
    return first | {"other_tasks": {task: own for task, own in fields.items() if own != first}}
