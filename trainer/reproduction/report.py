"""A table's JSON, and the Markdown and the plot whose figures come from that JSON alone."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from matplotlib.figure import Figure

from annotators.settings import IMPERFECT_TEACHERS, AnnotateSettings
from data_cards import open_dataset, summarize
from data_cards.base.files import write_atomically
from data_cards.card.plots import png
from data_cards.format.manifest import MANIFEST
from trainer.comparison.report import Point, dot_plot
from trainer.methods import METHODS
from trainer.methods.ppl import CENTRED_DEFAULTS, OnlinePPLSettings
from trainer.reproduction.tables import HARDWARE, Table, Trial
from trainer.rewards.settings import PIXEL_DEFAULTS

Report = Mapping[str, Any]


def write_report(root: Path, name: str, table: Table, trials: Sequence[Trial], command: str) -> dict[str, Any]:
    """Write ``NAME.json``, ``.md`` and ``.png`` in ``root``, from those of ``trials`` that are finished."""
    runs, folders, versions = [], set(), defaultdict(set)
    for trial in trials:
        if run := trial.finished():
            figures = {column: round(value, 6) for column, value in trial.entry.figures(run.metrics).items()}
            made: dict[str, Any] = {"command": trial.command, "hardware": (run.path / HARDWARE).read_text()}
            if "diagnostics" in run.metrics:
                made["diagnostics"] = run.metrics["diagnostics"]
            before = {"preparation": trial.preparation} if trial.preparation else {}
            runs.append({"row": trial.entry.row, "seed": trial.seed, "figures": figures} | before | made)
            folders |= {each.data for each in (trial, *trial.earlier)}
            for package, version in run.config["versions"].items():
                versions[package].add(version)
    report = {
        "title": table.title,
        "measure": table.measure,
        "decimals": table.decimals,
        "command": command,
        "missing_runs": len({trial.command for trial in trials} - {run["command"] for run in runs}),
        "versions": {package: sorted(found) for package, found in versions.items()},
        "defaults": defaults(trials),
        "datasets": [_dataset(folder) for folder in sorted(filter(None, folders)) if (folder / MANIFEST).exists()],
        "cells": cells(runs, table.paper),
        "runs": runs,
    }
    write_atomically(root / f"{name}.json", as_json(report).encode())
    note = " ".join((table.entries.__doc__ or "Seeds vary the training, on one dataset.").split())
    write_atomically(root / f"{name}.md", _page(report, note).encode())
    write_atomically(root / f"{name}.png", png(lambda: _lines(report, table.axis) if table.axis else _dots(report)))
    return report


def defaults(trials: Sequence[Trial]) -> dict[str, dict[str, Any]]:
    """What a command leaves unsaid: the defaults of each method, generator and teacher that ``trials`` use."""
    kinds: dict[str, Any] = {t.entry.data.simulator: t.entry.data.kind for t in trials if t.entry.data}
    kinds |= {name: METHODS[name] for name in {each.entry.settings.method for t in trials for each in (t, *t.earlier)}}
    found = {name: kind().model_dump(mode="json") for name, kind in kinds.items()}
    online = OnlinePPLSettings.model_validate({"online": True}).model_dump(mode="json")
    if "ppl" in found:
        found["ppl"] = online | found["ppl"]
    if any(trial.entry.labels for trial in trials):
        found["annotate"] = AnnotateSettings().model_dump(mode="json") | IMPERFECT_TEACHERS
    others = {"with pixels": PIXEL_DEFAULTS, "online": online, "centred": CENTRED_DEFAULTS}
    return dict(sorted(found.items())) | others


def cells(runs: Sequence[Report], paper: Mapping[str, Mapping[str, float]]) -> list[dict[str, Any]]:
    """Each row and column's mean over seeds, and their sample standard deviation where there are two or more.

    Where several runs of one seed give a figure for a cell, as twins do, their mean is that seed's.
    """
    given: dict[tuple[str, str], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for column, value in run["figures"].items():
            given[run["row"], column][run["seed"]].append(value)
    found = []
    for (row, column), by_seed in given.items():
        values = [fmean(own) for own in by_seed.values()]
        spread = round(stdev(values), 6) if len(values) > 1 else None
        cell = {"row": row, "column": column, "mean": round(fmean(values), 6), "spread": spread, "seeds": list(by_seed)}
        found.append(cell | {"paper": paper.get(row, {}).get(column)})
    return found


def markdown_table(report: Report) -> str:
    """Mean ± spread, and in brackets the paper's figure."""
    texts = {(cell["row"], cell["column"]): _cell(cell, report["decimals"]) for cell in report["cells"]}
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*texts, strict=True))
    lines = [[row.replace("_", r"\_"), *(texts.get((row, column), "") for column in columns)] for row in rows]
    return layout(["", *columns], lines)


def layout(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *rows])


def _cell(cell: Report, decimals: int) -> str:
    spread = "" if cell["spread"] is None else f" ± {cell['spread']:.{decimals}f}"
    return f"{cell['mean']:,.{decimals}f}{spread}" + ("" if cell["paper"] is None else f" ({cell['paper']:g})")


def _page(report: Report, note: str) -> str:
    runs = report["runs"]
    seeds = ", ".join(map(str, sorted({run["seed"] for run in runs})))
    hardware = "; ".join(sorted({run["hardware"] for run in runs}))
    notes = [f"{report['measure'].capitalize()}, from final weights: mean ± standard deviation (seeds {seeds}).", note]
    if any(cell["paper"] is not None for cell in report["cells"]):
        notes.append("The paper's figures, in brackets, come from other data.")
    if "--quick" in report["command"].split():
        notes.append("**This is the quick version, which is too small for its figures to mean anything.**")
    if report["missing_runs"]:
        notes.append(f"**{report['missing_runs']} of the table's runs have not been made.**")
    notes.append(f"Made by `{report['command']}` on {hardware}.")
    return f"# {report['title']}\n\n{markdown_table(report)}\n{' '.join(notes)}\n"


def _dataset(folder: Path) -> dict[str, Any]:
    summary = summarize(open_dataset(folder))
    success = {row["policy"]: round(row["success"], 3) for row in summary["episodes"] if row["split"] == "train"}
    return {"folder": f"data/{folder.name}", "command": summary["command"], "behavior_success": success}


def as_json(report: Report) -> str:
    """JSON with a line for each cell and run, which is short enough to commit and to read."""

    def text(value: Any) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(f"  {text(item)}" for item in value) + "\n]"
        return json.dumps(value, ensure_ascii=False)

    return "{\n" + ",\n".join(f"{text(key)}: {text(value)}" for key, value in report.items()) + "\n}\n"


def _dots(report: Report) -> Figure:
    panels: dict[str, dict[str, Point]] = defaultdict(dict)
    for cell in report["cells"]:
        mean, spread, paper = cell["mean"], cell["spread"] or 0, [] if cell["paper"] is None else [cell["paper"]]
        panels[cell["column"]][cell["row"].replace("`", "")] = Point(mean, (mean - spread, mean + spread), paper)
    rows = list(dict.fromkeys(cell["row"].replace("`", "") for cell in report["cells"]))
    key = "Blue: mean ± standard deviation over seeds. Orange: the paper's figure, if it has one."
    return dot_plot(panels, rows, [f"{report['title']}: {report['measure']}", key])


def _lines(report: Report, axis: str) -> Figure:
    """A line for each row that has numbered columns. Rows named ``KIND: TASK`` get a panel for each task."""
    panels: dict[str, dict[str, list[tuple[float, float, float]]]] = defaultdict(lambda: defaultdict(list))
    for cell in (cell for cell in report["cells"] if cell["column"][0].isdigit()):
        kind, _, task = cell["row"].replace("`", "").partition(": ")
        panels[task][kind].append((float(cell["column"].split()[0]), cell["mean"], cell["spread"] or 0))
    kinds = list(dict.fromkeys(kind for lines in panels.values() for kind in lines))
    across = min(len(panels), 3) or 1
    down = math.ceil(len(panels) / across)
    figure, drawn = Figure(figsize=(3.4 + 3 * across, 1.6 + 2.4 * down), layout="constrained"), {}
    for place, (task, lines) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(down, across, place, title=task, xlabel=axis, ylabel=report["measure"])
        for kind, points in lines.items():
            # Each kind's markers are smaller than the last's, so equal ones all show.
            size = min(3, 12 / len(kinds)) * (len(kinds) - (number := kinds.index(kind))) + 1
            places, means, spreads = zip(*sorted(points), strict=True)
            line = axes.errorbar(places, means, spreads, marker="o", ms=size, capsize=3, color=f"C{number}")
            drawn[kind] = line.lines[0]
        axes.axhline(0, color="gray", linewidth=0.5)
        axes.grid(alpha=0.3)
    figure.suptitle(report["title"])
    figure.legend([*drawn.values()], [*drawn], loc="outside lower center", ncols=3, frameon=False)
    return figure
