"""A comparison's CSV files and its plot."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from data_cards.base.console import printable
from data_cards.base.errors import PrefkitError
from data_cards.base.files import write_atomically
from data_cards.card.plots import png
from trainer.comparing.groups import Group, accuracy_caption, as_words
from trainer.comparing.results import ALL_TASKS, Difference, Mean, Metric
from trainer.rewards.sheets import check_replaceable, write_sheet

_HEADERS = {
    "runs.csv": (*Metric._fields, "group", "seed", "value", "run", "method", "settings"),
    "means.csv": (*Metric._fields, "group", "seeds", "mean", "low", "high"),
    "tests.csv": (*Metric._fields, "group", "minus", "difference", "low", "high", "p", "p_holm", "allows_for", "pairs"),
}
_PLOT = "comparison.png"
_PANELS, _ACROSS = 16, 4


def check_folder(folder: Path) -> None:
    for name, header in _HEADERS.items():
        check_replaceable(folder / name, header, "an earlier comparison")
    if (folder / _PLOT).exists() and not any((folder / name).exists() for name in _HEADERS):
        raise PrefkitError(f"{folder / _PLOT} exists, and is not of an earlier comparison. Choose another --out.")


def write_files(
    folder: Path,
    groups: Sequence[Group],
    means: Sequence[Mean],
    differences: Sequence[Difference],
    notes: Sequence[str],
) -> list[Path]:
    named, none = {group.name: group for group in groups}, (None, None)
    runs = (
        (
            *_key(m),
            seed,
            value,
            str(run := named[m.group].runs[seed]),
            run.config["method"],
            as_words(named[m.group].settings),
        )
        for m in means
        for seed, value in m.values.items()
    )
    tests = (
        (*_key(d), groups[0].name, d.difference, *(d.interval or none), d.p, d.p_holm, d.allows_for, d.pairs)
        for d in differences
    )
    averages = ((*_key(m), len(m.values), m.mean, *(m.interval or none)) for m in means)
    for (name, header), rows in zip(_HEADERS.items(), (runs, averages, tests), strict=True):
        write_sheet(folder / name, header, rows)
    if any(mean.measure == "accuracy" for mean in means):
        notes = [accuracy_caption(groups), *notes]
    write_atomically(folder / _PLOT, png(lambda: _figure(list(named), means, notes)))
    return [folder / name for name in (*_HEADERS, _PLOT)]


def _key(row: Mean | Difference) -> tuple[str | None, ...]:
    return row.measure, row.split, row.task, row.group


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
    lines += [f"The first {_PANELS} of {len(panels)} metrics."] * (len(panels) > _PANELS)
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
