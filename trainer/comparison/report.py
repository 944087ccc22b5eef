"""A comparison of finished runs, with its CSV files and its plot."""

import math
import os
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from data_cards import Dataset, PrefkitError
from data_cards.base.console import printable
from data_cards.base.files import write_atomically
from data_cards.base.sheets import check_replaceable, write_sheet
from data_cards.card.plots import png
from data_cards.store.reader import as_dataset
from trainer.comparison import statistics
from trainer.comparison.groups import Group, accuracy_caption, as_words, group_runs
from trainer.comparison.statistics import ALL_TASKS, Difference, Interval, Mean, Metric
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
        for name, header in _HEADERS.items():
            check_replaceable(folder / name, header, "an earlier comparison")
        if (folder / _PLOT).exists() and not any((folder / name).exists() for name in _HEADERS):
            raise PrefkitError(f"{folder / _PLOT} exists, and is not of an earlier comparison. Choose another --out.")
    groups, cautions = group_runs(opened)
    notes = list(cautions)
    if not (values := statistics.measured(groups)):
        raise PrefkitError(
            "These runs have nothing to compare: no simulator measured them, and they had no validation pairs. "
            "Train with --eval-episodes above 0, or on data that has a validation split."
        )
    if bare := [group.name for group in groups if not any(group.name in each for each in values.values())]:
        notes.append(f"These groups have no metrics: {', '.join(bare)}.")
    if opened[0].config["kind"] == "reward" and len(groups) > 1:
        differences = list(statistics.reward_differences(groups, values, moved, notes))
        if any(test.p is None for test in differences):
            notes.append(f"Some tests have no p, since a task's pairs come from under {FEWEST_EPISODES} episodes.")
    else:
        differences = list(statistics.policy_differences(groups, values))
        told = {*bare, *(test.group for test in differences)}
        for name in (group.name for group in groups[1:] if group.name not in told and groups[0].name not in bare):
            notes.append(f"{name} has no test, since it shares no task and measure with {groups[0].name}.")
    order = {metric: place for place, metric in enumerate(values)}
    differences.sort(key=lambda test: order[Metric(test.measure, test.split, test.task)])
    adjusted = iter(statistics.holm([test.p for test in differences if test.p is not None]))
    differences = [test if test.p is None else replace(test, p_holm=next(adjusted)) for test in differences]
    files = [folder / name for name in (*_HEADERS, _PLOT)] if folder else []
    found = RunComparison(notes, groups, statistics.means(values), differences, files)
    if folder:
        _write_files(folder, found, cautions)
    return found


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
    several = any(len(mean.values) > 1 for mean in means)
    lines = ["Orange: seeds. Blue: their mean and its 95% interval." if several else "One run each, so no interval."]
    panels: dict[str, dict[str, Point]] = {}
    for mean in [mean for mean in means if mean.split != "train"] or means:
        title = f"{printable(mean.task)}\n{mean.split or ''} {mean.measure}"
        seeds = list(mean.values.values()) if several else []
        panels.setdefault(title, {})[mean.group] = Point(mean.mean, mean.interval, seeds)
    if len(panels) > _PANELS:
        lines.append(f"The first {_PANELS} of {len(panels)} metrics.")
        panels = dict(sorted(panels.items(), key=lambda panel: not panel[0].startswith(ALL_TASKS))[:_PANELS])
    return dot_plot(panels, groups, [*lines, *notes[:3]])


class Point(NamedTuple):
    mean: float
    interval: Interval | None
    marks: Sequence[float]
    """Drawn in orange beside the mean."""


def dot_plot(panels: Mapping[str, Mapping[str, Point]], rows: list[str], notes: Sequence[str]) -> Figure:
    """``panels`` holds points by title and row. The ``notes`` stand above them."""
    down = math.ceil(len(panels) / _ACROSS)
    across = math.ceil(len(panels) / down)
    width = max(0.5 + 0.07 * max(map(len, rows)) + 2.6 * across, 5.5)
    lines = [line for note in notes for line in textwrap.wrap(printable(note), int(14 * width), max_lines=3)]
    figure = Figure(figsize=(width, 0.2 + 0.17 * len(lines) + down * (0.8 + 0.32 * len(rows))), layout="constrained")
    for place, (title, points) in enumerate(panels.items()):
        axes = figure.add_subplot(down, across, place + 1, title=title, ylim=(len(rows) - 0.4, -0.5))
        for name, (mean, interval, marks) in points.items():
            row = rows.index(name)
            axes.plot(marks, [row + 0.22] * len(marks), "o", color="#e69f00", markersize=3.5, alpha=0.7)
            axes.plot(interval or [], [row] * len(interval or []), color="#0072b2")
            axes.plot(mean, row, "D", color="#0072b2", markersize=5)
        axes.set_yticks(range(len(rows)), map(printable, rows), visible=place % across == 0)
        axes.locator_params("x", nbins=5, steps=[1, 2, 5, 10])
        axes.ticklabel_format(axis="x", useOffset=False)
        axes.grid(axis="x", alpha=0.3)
    figure.suptitle("\n".join(lines), fontsize=9)
    return figure
