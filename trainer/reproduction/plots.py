"""A table's plot: a panel of bars for each column, or a line for each row."""

import math
from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure

from data_cards.card.plots import png


def plot_report(report: Mapping[str, Any], axis: str | None) -> bytes:
    return png(lambda: _bars(report) if axis is None else _lines(report, axis))


def _bars(report: Mapping[str, Any]) -> Figure:
    rows, columns = (list(dict.fromkeys(cell[key] for cell in report["cells"])) for key in ("row", "column"))
    across = 4 if len(columns) % 4 == 0 else min(len(columns), 3)
    down = math.ceil(len(columns) / across)
    figure = Figure(figsize=(2.6 + 2 * across, 0.9 + down * (0.6 + 0.24 * len(rows))), layout="constrained")
    panels = figure.subplots(down, across, sharex=True, sharey=True, squeeze=False).ravel()
    for axes, column in zip(panels, columns, strict=False):
        cells = {rows.index(cell["row"]): cell for cell in report["cells"] if cell["column"] == column}
        means, spreads = ([cell[key] or 0 for cell in cells.values()] for key in ("mean", "spread"))
        axes.barh(list(cells), means, xerr=spreads, color="#56b4e9", height=0.65, label="prefkit, mean ± spread")
        if paper := {place: cell["paper"] for place, cell in cells.items() if cell["paper"] is not None}:
            axes.plot(list(paper.values()), list(paper), "D", color="#d55e00", markersize=4, label="the paper")
        axes.set_title(column)
    for axes in panels[len(columns) :]:
        axes.set_visible(False)
    panels[0].set_yticks(range(len(rows)), [row.replace("`", "") for row in rows])
    panels[0].invert_yaxis()
    figure.suptitle(f"{report['title']}: {report['measure']}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def _lines(report: Mapping[str, Any], axis: str) -> Figure:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    rows = list(dict.fromkeys(cell["row"] for cell in report["cells"]))
    for number, row in enumerate(rows):
        # Each row's markers are smaller than the last's, so equal rows all show.
        size = min(3, 12 / len(rows)) * (len(rows) - number) + 1
        cells = [cell for cell in report["cells"] if cell["row"] == row and cell["column"][0].isdigit()]
        points = sorted((float(cell["column"]), cell["mean"], cell["spread"] or 0) for cell in cells)
        places, means, spreads = zip(*points, strict=True)
        axes.errorbar(places, means, yerr=spreads, marker="o", markersize=size, capsize=3, label=row)
    axes.set(title=report["title"], xlabel=axis, ylabel=report["measure"])
    axes.axhline(0, color="gray", linewidth=0.5)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    return figure
