"""What a table is made of: datasets, runs, and the figures that each run gives to its row."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import datagen
from data_cards.base.settings import Settings
from trainer.core.settings import RunSettings

if TYPE_CHECKING:
    from trainer.runs.folder import Run

ONE_ROLLOUT = {"value_retries": 0}
"""The values of Meta-World data on which a table was recorded with this setting."""
Metrics = Mapping[str, Any]


@dataclass(frozen=True)
class Data:
    """A dataset, in the folder ``data/NAME``."""

    name: str
    settings: Mapping[str, Any]
    simulator: str = "metaworld"
    seed: int = 1
    """Every default was chosen on data from seed 0, so none is reported on it."""
    teachers: tuple[str, ...] = ()
    """Further teachers that label all of its pairs."""
    dense_pairs: int = 0
    """How many pairs of ``regret``, and of each of ``teachers``, also make the label set ``TEACHER-dense``."""

    @property
    def kind(self) -> type[Settings]:
        return datagen.ManiSkillSettings if self.simulator == "maniskill" else datagen.MetaWorldSettings


@dataclass(frozen=True)
class Labels:
    """A label set that a teacher adds to a run's dataset."""

    name: str
    settings: Mapping[str, Any]
    """Those of ``pref-gen annotate``."""
    for_each_seed: bool = False
    """Whether each training seed draws a set of its own, ``NAME-SEED``. One that is ranked must."""
    extends: "Labels | None" = None
    ranked_by: "Entry | None" = None
    """A reward model, trained first with the same seed. The pairs that it is least sure of are asked about."""

    def name_for(self, seed: int) -> str:
        return f"{self.name}-{seed}" if self.for_each_seed else self.name

    def settings_for(self, seed: int) -> dict[str, Any]:
        extend = {"extend": self.extends.name_for(seed)} if self.extends else {}
        return {**self.settings, **extend, **({"seed": seed} if self.for_each_seed else {})}


@dataclass(frozen=True)
class Entry:
    """A run that is made once for each seed, and the figures that its metrics give, by column."""

    row: str
    data: Data | None
    settings: RunSettings
    figures: Callable[[Metrics], dict[str, float]] = lambda metrics: {}
    """A run that only serves another has none."""
    labels: Labels | None = None
    """Its ``--labels``, where the dataset is not generated with them."""
    reward: "Entry | None" = None
    """Its ``--reward``: a reward model, trained first with the same seed."""
    measure: Callable[["Run"], Metrics] | None = None
    """What is measured of the finished run, beside its own metrics."""
    seeds: int | None = None
    """How many it has, where that is fewer than its table's."""


@dataclass(frozen=True)
class Table:
    entries: Callable[[bool, Sequence[str]], Iterator[Entry]]
    """From whether the quick version is wanted, and the users' own losses. Its docstring is the table's ``note``."""
    title: str
    measure: str = "accuracy"
    decimals: int = 2
    seeds: int = 3
    first_seed: int = 0
    paper: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """The published figures, by row and column."""
    axis: str | None = None
    """Where columns start with a number, what it measures. Such a table is plotted as lines."""

    def seeds_of(self, entry: Entry, count: int | None = None) -> range:
        """Its own, unless a ``count`` is asked for."""
        return range(self.first_seed, self.first_seed + (count or entry.seeds or self.seeds))

    @property
    def note(self) -> str:
        """What a reader of the table alone must know, above all where methods are not treated alike."""
        return " ".join((self.entries.__doc__ or "Seeds vary the training, on one dataset.").split())


def table_folder(out: str | os.PathLike[str], quick: bool) -> Path:
    """Quick tables are kept apart, so that they never replace a real one's report."""
    return Path(out).expanduser() / ("quick" if quick else "")
