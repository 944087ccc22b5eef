"""A comparison of finished runs, with its CSV files and its plot."""

import math
import os
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from data_cards.base.console import printable
from data_cards.base.errors import PrefkitError
from data_cards.base.files import write_atomically
from data_cards.base.sheets import check_replaceable, write_sheet
from data_cards.card.plots import png
from data_cards.store.reader import Dataset, as_dataset
from trainer.comparison.groups import Group, accuracy_caption, as_words, group_runs
from trainer.comparison.results import (
    ALL_TASKS,
    Difference,
    Mean,
    Metric,
    means,
    measured,
    policy_differences,
    reward_differences,
)
from trainer.comparison.statistics import holm
from trainer.runs.folder import open_run
from trainer.runs.verdict import FEWEST_EPISODES

_Folder = str | os.PathLike[str]
_HEADERS = {
    "runs.csv": (*Metric._fields, "group", "seed", "value", "run", "method", "settings"),
    "means.csv": (*Metric._fields, "group", "seeds", "mean", "low", "high"),
    "tests.csv": (*Metric._fields, "group", "minus", "difference", "low", "high", "p", "p_holm", "allows_for", "pairs"),
}
_PLOT, _PANELS, _ACROSS = "comparison.png", 16, 4


@dataclass(frozen=True)
class RunComparison:
    """What :func:`compare_runs` found."""

    notes: list[str]
    """What to know before reading the figures, such as that the runs had different data or labels."""
    groups: list[Group]
    """Each has a ``name``, the ``settings`` that set it apart, and its ``runs`` by seed."""
    means: list[Mean]
    """For each ``measure``, ``split``, ``task`` and ``group``: the seeds' ``values``, ``mean`` and ``interval``."""
    differences: list[Difference]
    """Likewise, the ``difference`` from the first group, its ``interval``, ``p``, ``p_holm`` and ``allows_for``."""
    files: list[Path]


Comparison = RunComparison
"""Its other name. ``annotators.Comparison`` is something else: a question put to a teacher."""


def compare_runs(
    runs: Iterable[_Folder], out: _Folder | None = None, *, data: Iterable[Dataset | _Folder] = ()
) -> RunComparison:
    """Group finished runs that differ in their seed alone, and test each group against that of the first run.

    With ``out``, CSV files and a plot are written to that folder. Reward models are tested on their data, so ``data``
    lists any datasets that have moved since.
    """
    opened = [open_run(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    moved = [as_dataset(each) for each in ([data] if isinstance(data, str | os.PathLike | Dataset) else data)]
    if not opened:
        raise PrefkitError("There are no runs to compare. Name their folders.")
    if (folder := None if out is None else Path(out).expanduser()) is not None:
        _check_folder(folder)
    groups, cautions = group_runs(opened)
    notes = list(cautions)
    if not (values := measured(groups)):
        raise PrefkitError(
            "These runs have nothing to compare: no simulator measured them, and they had no validation pairs. "
            "Train with --eval-episodes above 0, or on data that has a validation split."
        )
    if bare := [group.name for group in groups if not any(group.name in each for each in values.values())]:
        notes.append(f"Nothing was measured of {', '.join(bare)}.")
    if opened[0].config["kind"] == "reward" and len(groups) > 1:
        differences = list(reward_differences(groups, values, moved, notes))
        if any(test.p is None for test in differences):
            notes.append(f"A test needs pairs of {FEWEST_EPISODES} episodes in each task. With fewer, there is no p.")
    else:
        differences = list(policy_differences(groups, values))
        told = {*bare, *(test.group for test in differences)}
        for name in (group.name for group in groups[1:] if group.name not in told and groups[0].name not in bare):
            notes.append(f"{name} has no test, since it shares no task and measure with {groups[0].name}.")
    order = {metric: place for place, metric in enumerate(values)}
    differences.sort(key=lambda test: order[Metric(test.measure, test.split, test.task)])
    adjusted = iter(holm([test.p for test in differences if test.p is not None]))
    differences = [test if test.p is None else replace(test, p_holm=next(adjusted)) for test in differences]
    files = [folder / name for name in (*_HEADERS, _PLOT)] if folder else []
    found = RunComparison(notes, groups, means(values), differences, files)
    if folder:
        _write_files(folder, found, cautions)
    return found


def _check_folder(folder: Path) -> None:
    for name, header in _HEADERS.items():
        check_replaceable(folder / name, header, "an earlier comparison")
    if (folder / _PLOT).exists() and not any((folder / name).exists() for name in _HEADERS):
        raise PrefkitError(f"{folder / _PLOT} exists, and is not of an earlier comparison. Choose another --out.")


def _write_files(folder: Path, found: RunComparison, notes: Sequence[str]) -> None:
    def cells(row: Mean | Difference) -> dict[str, Any]:
        return vars(row) | dict(zip(("low", "high"), row.interval or (None, None), strict=True))

    groups = {group.name: group for group in found.groups}
    runs: list[dict[str, Any]] = []
    for mean in found.means:
        group = groups[mean.group]
        shared = vars(mean) | {"method": group.first.config["method"], "settings": as_words(group.settings)}
        runs += [shared | {"seed": seed, "value": v, "run": str(group.runs[seed])} for seed, v in mean.values.items()]
    averages = [cells(mean) | {"seeds": len(mean.values)} for mean in found.means]
    tests = [cells(difference) | {"minus": found.groups[0].name} for difference in found.differences]
    for (name, header), rows in zip(_HEADERS.items(), (runs, averages, tests), strict=True):
        write_sheet(folder / name, header, ([row[column] for column in header] for row in rows))
    if any(mean.measure == "accuracy" for mean in found.means):
        notes = [accuracy_caption(found.groups), *notes]
    write_atomically(folder / _PLOT, png(lambda: _figure(list(groups), found.means, notes)))


def _figure(groups: list[str], means: Sequence[Mean], notes: Sequence[str]) -> Figure:
    """A panel for each metric. Where those are too many, the means over tasks come first."""
    panels: dict[Metric, list[Mean]] = {}
    for mean in [mean for mean in means if mean.split != "train"] or means:
        panels.setdefault(Metric(mean.measure, mean.split, mean.task), []).append(mean)
    shown = list(panels) if len(panels) <= _PANELS else sorted(panels, key=lambda m: m.task != ALL_TASKS)[:_PANELS]
    down = math.ceil(len(shown) / _ACROSS)
    across = math.ceil(len(shown) / down)
    width = max(0.5 + 0.07 * max(map(len, groups)) + 2.6 * across, 5.5)
    several = any(len(mean.values) > 1 for mean in means)
    lines = ["Orange: seeds. Blue: their mean and its 95% interval." if several else "One run each, so no interval."]
    if len(panels) > _PANELS:
        lines.append(f"The first {_PANELS} of {len(panels)} metrics.")
    lines += [line for note in notes[:3] for line in textwrap.wrap(printable(note), int(14 * width), max_lines=3)]
    figure = Figure(figsize=(width, 0.2 + 0.17 * len(lines) + down * (0.8 + 0.32 * len(groups))), layout="constrained")
    grid = figure.subplots(down, across, sharey=True, squeeze=False).ravel()
    for axes, metric in zip(grid, shown, strict=False):
        for mean in panels[metric]:
            row, own = groups.index(mean.group), list(mean.values.values())
            own = own if several else []
            axes.plot(own, [row + 0.22] * len(own), "o", color="#e69f00", markersize=3.5, alpha=0.7)
            axes.plot(mean.interval or [], [row] * len(mean.interval or []), color="#0072b2")
            axes.plot(mean.mean, row, "D", color="#0072b2", markersize=5)
        axes.set(title=printable(metric.task), xlabel=" ".join(filter(None, (metric.split, metric.measure))))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        if metric.measure != "return":
            axes.set_xlim(max(axes.get_xlim()[0], -0.01), min(axes.get_xlim()[1], 1.01))
        axes.ticklabel_format(axis="x", useOffset=False)
        axes.grid(axis="x", alpha=0.3)
    for axes in grid[len(shown) :]:
        axes.set_visible(False)
    grid[0].set_yticks(range(len(groups)), map(printable, groups))
    grid[0].set_ylim(len(groups) - 0.4, -0.5)
    figure.suptitle("\n".join(lines), fontsize=9)
    return figure
