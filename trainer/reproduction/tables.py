"""What a table is made of: datasets, label sets and runs, with their commands, folders and figures."""

import hashlib
import json
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import datagen
from data_cards import PrefkitError, open_dataset
from data_cards.base.settings import Settings, flag
from data_cards.format.manifest import MANIFEST
from trainer.core.settings import RunSettings
from trainer.runs.folder import METRICS, Run, changed_file, open_run, weights_digest

HARDWARE, ORDER, MEASURES = "hardware.txt", "order.csv", "measures.json"
ONE_ROLLOUT = {"value_retries": 0}
"""The values of Meta-World data on which a table was recorded with this setting."""
Metrics = Mapping[str, Any]
Measure = Callable[[Run], Metrics] | None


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

    def but(self, **flags: Any) -> "Data":
        return replace(self, settings={**self.settings, **flags})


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
    measure: Measure = None
    """What is measured of the finished run, beside its own metrics."""
    seeds: int | None = None
    """How many it has, where that is fewer than its table's."""


@dataclass(frozen=True)
class Table:
    entries: Callable[[bool, Sequence[str]], Iterator[Entry]]
    """From whether the quick version is wanted, and the users' own losses. Its docstring is printed under the table."""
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
        return range(self.first_seed, self.first_seed + (count or entry.seeds or self.seeds))


@dataclass(frozen=True)
class Trial:
    """An entry with one seed, in the folder ``root``."""

    entry: Entry
    seed: int
    root: Path
    codes: Mapping[str | None, str]
    """The hash of the code that trains it, by the user's loss or score, as it was when the table was begun."""

    def of(self, entry: Entry) -> "Trial":
        return replace(self, entry=entry)

    @property
    def data(self) -> Path | None:
        return self.root / "data" / self.entry.data.name if self.entry.data else None

    @cached_property
    def reward(self) -> "Trial | None":
        return self.of(self.entry.reward) if self.entry.reward else None

    @property
    def label_sets(self) -> list[Labels]:
        """Its own, after the one that it extends."""
        own = self.entry.labels
        return [labels for labels in (own and own.extends, own) if labels]

    @cached_property
    def earlier(self) -> list["Trial"]:
        """The runs whose results it takes."""
        entries = [*(labels.ranked_by for labels in self.label_sets), self.entry.reward]
        return [self.of(entry) for entry in entries if entry]

    @cached_property
    def command(self) -> str:
        """What trains it when typed in ``root``, after its ``preparation``."""
        data, reward = self.entry.data and f"data/{self.entry.data.name}", self.reward and self.reward._typed_folder
        return self._settings(data=data, reward=reward).command(f"pref-train {self.entry.settings.method}")

    @property
    def preparation(self) -> list[str]:
        """The commands that make its label sets and earlier runs, given the dataset as generated."""
        commands, data = [], self.entry.data and self.entry.data.name
        for trial in self.earlier:
            commands += [*trial.preparation, f"{trial.command} --out {trial._typed_folder}"]
        for labels in self.label_sets:
            flags = {"name": labels.name_for(self.seed)} | labels.settings_for(self.seed)
            if labels.ranked_by:
                ranker = self.of(labels.ranked_by)._typed_folder
                flags["order"] = f"{ranker}/{ORDER}"
                commands.append(f"pref-train rank {ranker} --out {flags['order']}")
            words = (word for name, value in flags.items() for word in (flag(name), str(value)))
            commands.append(f"pref-gen annotate data/{data} {shlex.join(words)}")
        return list(dict.fromkeys(commands))

    @cached_property
    def folder(self) -> Path:
        """Tables that ask for the same run share it. Other code, data, settings or earlier runs make another run."""
        made = [self.command, self.codes[self.entry.settings.plugin], bool(self.entry.measure), *self.preparation]
        digest = hashlib.sha256(repr([*made, *(trial.folder.name for trial in self.earlier)]).encode())
        source = "online" if self.entry.data is None else self.entry.data.name
        return self.root / "runs" / f"{source}-{self.entry.settings.method}-{self.seed}-{digest.hexdigest()[:8]}"

    def settings(self, device: str) -> RunSettings:
        data, reward = self.data and str(self.data.resolve()), self.reward and str(self.reward.folder.resolve())
        return self._settings(data=data, reward=reward, device=device)

    def finished(self) -> Run | None:
        """Its run, if that is whole. One that read other data or another reward than is now in ``root`` is an error."""
        if not all((self.folder / name).exists() for name in (HARDWARE, METRICS)):
            return None
        run = open_run(self.folder)
        if self.data is not None and (self.data / MANIFEST).exists() and changed_file(run, open_dataset(self.data)):
            raise PrefkitError(f"{self.data} has changed since {run.path} was trained. Delete that run.")
        reward = self.reward and self.reward.finished()
        if reward and weights_digest(reward) != run.config["files"]["reward"]:
            raise PrefkitError(f"{reward} has changed since {run.path} was trained on it. Delete {run.path}.")
        measured = json.loads((self.folder / MEASURES).read_bytes()) if self.entry.measure else {}
        return replace(run, metrics=run.metrics | measured)

    def _settings(self, **given: object) -> RunSettings:
        given |= {"seed": self.seed, "labels": self.entry.labels and self.entry.labels.name_for(self.seed)}
        return self.entry.settings.model_copy(update={name: v for name, v in given.items() if v is not None})

    @property
    def _typed_folder(self) -> str:
        """Unlike ``folder``, it stays the same when the code is edited, so that commands can be compared."""
        return "runs/" + re.sub(r"[^\w.]+", "-", self.command.removeprefix("pref-train ")).strip("-")


def stages(trials: Iterable[Trial]) -> list[list[Trial]]:
    """The unfinished ones of ``trials`` and of what they need, each once, in groups that can be trained in turn."""
    due = {trial.folder: trial for trial in trials if not trial.finished()}
    if not due:
        return []
    before = stages(earlier for trial in due.values() for earlier in trial.earlier)
    planned = {trial.folder for stage in before for trial in stage}
    return [*before, [trial for folder, trial in due.items() if folder not in planned]]
