"""The columns that a model reads, and taking units, offsets and stray values out of them.

Where a simulator states its units, a column is standardised by its plain mean and spread. Anywhere else the scaling
is *unit-free*: no constant in it has a unit, so a column in other units or from another origin gives the same model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from data_cards.base.console import notice, printable
from data_cards.format.manifest import Manifest, TaskInfo
from data_cards.format.records import Floats

KNOWN_UNITS_FLOOR = 0.01
"""In metres or radians. It keeps a field that barely moves in the data from being magnified."""
IGNORED = float(np.finfo(np.float32).max)
"""The scale of a column that never varied, of which nothing can have been learned."""
_WILD, _WILD_SHARE = 1e12, 0.05


class ModelFields(BaseModel):
    """Those of the first task, and how they are scaled."""

    observation_fields: list[str]
    action_fields: list[str]
    other_tasks: dict[str, dict[str, Any]] = {}
    """What differs for a task that has a network of its own, and other columns than the first."""
    discrete_actions: int | list[int] | None = None
    """How many there are, where they are discrete; or where they are multi-discrete, how many each part has."""
    unit_free: bool = False

    @property
    def action_sizes(self) -> list[int] | None:
        """How many choices each column of an action has. A discrete action has one column."""
        return [self.discrete_actions] if isinstance(self.discrete_actions, int) else self.discrete_actions

    def of(self, task: str) -> Self:
        """As it is for ``task``."""
        return self.model_copy(update=self.other_tasks[task]) if task in self.other_tasks else self


def model_fields(manifest: Manifest, own: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """The arguments of :class:`ModelFields` for the tasks of ``own``, which gives any further ones of each."""
    fields = {task: fields_of(manifest.tasks[task]) | more for task, more in own.items()}
    first, facts = next(iter(fields.values())), manifest.facts
    return first | {
        "other_tasks": {task: theirs for task, theirs in fields.items() if theirs != first},
        "discrete_actions": facts.discrete_actions or facts.action_sizes,
        "unit_free": not facts.known_units,
    }


def fields_of(info: TaskInfo) -> dict[str, Any]:
    return info.model_dump(include={"observation_fields", "action_fields"})


@dataclass(frozen=True)
class Strays:
    """Which values of a column are faults: those ``gap`` times as far from the median as all but a ``share`` are.

    That share is one value at the least, and values at the median are not counted. Whatever the rule, so are values
    1e12 times as far as 95% are.
    """

    gap: float
    share: float = 0.0
    keeps_lone_value: bool = False
    """Whether the one value that differs from a constant is sound."""

    def usual(self, column: Floats) -> Floats:
        """The other values, in float64."""
        wide = column.astype(np.float64)
        distances = np.abs(wide - np.quantile(wide, 0.5, method="lower"))
        if (count := len(moved := distances[distances > 0])) < 2:
            return wide if self.keeps_lone_value else wide[distances == 0]
        ranks = [max(count - 1 - max(int(share * count), 1), 0) for share in (self.share, _WILD_SHARE)]
        return wide[distances <= (np.partition(moved, ranks)[ranks] * (self.gap, _WILD)).min()]

    def clip(self, columns: Floats) -> Floats:
        """(N,) or (N, D), with each stray value moved to the nearest of the others in its column."""
        lows, highs = np.array([(c.min(), c.max()) for c in map(self.usual, columns.reshape(len(columns), -1).T)]).T
        return columns.clip(lows.astype(columns.dtype), highs.astype(columns.dtype))


INPUTS = Strays(10, share=0.001)
"""A rare input that is clipped still stands out, so little is lost."""
TARGETS = Strays(10)
"""A rare action must be learned as it is, so only a lone one is a fault."""
REWARDS = Strays(1e5, keeps_lone_value=True)
"""A bonus at the goal is rare and large by design."""


def input_limit(unit_free: bool) -> float:
    """Where standardised inputs are clipped. In known units that only keeps a network from overflowing."""
    return 10.0 if unit_free else 1e6


def unit_free_scaling(columns: Floats, strays: Strays = INPUTS) -> tuple[Floats, Floats]:
    """The mean and spread (D,) of ``columns`` (N, D), strays left out."""
    means, spreads = np.array([(c.mean(), np.ptp(c) and c.std()) for c in map(strays.usual, columns.T)]).T
    return means.astype(np.float32), np.where(spreads.astype(np.float32) > 0, spreads, IGNORED).astype(np.float32)


def report_strays(columns: Floats, names: Sequence[str], task: str) -> None:
    counts = {name: len(column) - len(INPUTS.usual(column)) for name, column in zip(names, columns.T, strict=True)}
    for sentence in clipped(counts, task):
        notice(sentence)


def clipped(counts: Mapping[str, int], task: str) -> list[str]:
    """A sentence on the stray values of each column, if there are any."""
    found = [f"{count} in {printable(name)}" for name, count in counts.items() if count]
    listed = ", ".join(found if len(found) <= 5 else [*found[:5], "..."])
    return [f"Some values of {task} lie far from all the others, and are clipped: {listed}."] if found else []
