"""The columns that a model reads."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel

from data_cards.format.facts import Facts
from data_cards.format.manifest import TaskInfo


class ModelFields(BaseModel):
    """Those of the first task, and how they are scaled."""

    observation_fields: list[str]
    action_fields: list[str]
    other_tasks: dict[str, dict[str, Any]] = {}
    """What differs for a task that has a network of its own, and other columns than the first."""
    discrete_actions: int | list[int] | None = None
    """How many there are, where they are discrete; or where they are multi-discrete, how many each part has."""
    unit_free: bool = False
    """See :mod:`trainer.core.scaling`."""

    @property
    def action_sizes(self) -> list[int] | None:
        """How many choices each column of an action has. A discrete action has one column."""
        return [self.discrete_actions] if isinstance(self.discrete_actions, int) else self.discrete_actions

    def of(self, task: str) -> Self:
        """As it is for ``task``."""
        return self.model_copy(update=self.other_tasks[task]) if task in self.other_tasks else self


def discrete_actions_of(facts: Facts) -> int | list[int] | None:
    return facts.discrete_actions or facts.action_sizes


def fields_of(info: TaskInfo) -> dict[str, Any]:
    return info.model_dump(include={"observation_fields", "action_fields"})


def by_first_task(fields: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """The arguments of :class:`ModelFields`, from those of each task."""
    first = next(iter(fields.values()))
    return first | {"other_tasks": {task: own for task, own in fields.items() if own != first}}
