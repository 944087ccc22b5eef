"""Adds the runs of a report of pref-train reproduce to benchmarks/results, so that a table can be made in parts.

    python benchmarks/record.py runs/reproduce/ppl.json
    python benchmarks/record.py runs/reproduce/steering.json --repeat "RFP, read"

A row is replaced whole, so that no cell mixes two machines' runs. Other rows stay.
With --repeat the table is left as it is, and that row's runs go to repeats.json, to be set against the recorded ones.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from trainer.reproduction import report
from trainer.reproduction.runner import TABLES
from trainer.reproduction.trials import Trial

RESULTS = Path(__file__).resolve().parent / "results"


def _key(run: report.Report) -> tuple[str, str]:
    return run["row"], run["command"]


def merged(name: str, kept: report.Report, new: report.Report) -> dict[str, Any]:
    """``kept`` with those rows of ``new`` that are finished. Every run must be one that the table asks for today."""
    table = TABLES[name]
    seeds = range(table.first_seed, table.first_seed + table.seeds)
    trials = [Trial(entry, seed, Path(), {}) for entry in table.entries(False, ()) for seed in seeds]
    planned = {(trial.entry.row, trial.command): trial for trial in trials}  # One run can serve two rows.
    for run in [*kept["runs"], *new["runs"]]:
        trial = planned.get(_key(run))
        if trial is None or run.get("preparation", trial.preparation) != trial.preparation:
            raise ValueError(f"`{run['command']}` is not a run of the full table {name}.")
    today = report.defaults(trials)
    for source in (kept, new):
        for owner, values in source["defaults"].items() if source["runs"] else ():
            for field in [field for field, value in values.items() if today.get(owner, {}).get(field) != value]:
                raise ValueError(f"The default of {field} ({owner}) has changed. Make the whole table {name} again.")
    unfinished = {row for row, _ in planned.keys() - map(_key, new["runs"])}
    added = {_key(run): run for run in new["runs"] if run["row"] not in unfinished}
    staying = {_key(run): run for run in kept["runs"] if _key(run) not in added}
    if staying and not kept["defaults"]:
        raise ValueError(f"The recorded rows' defaults are unknown, so none can stay. Make the whole table {name}.")
    datasets: dict[str, Any] = {}
    for source, keys in ((kept, staying), (new, added)):
        folders = {str(planned[key].data) for key in keys}
        for data in source["datasets"]:
            if data["folder"] in folders and datasets.setdefault(data["folder"], data) != data:
                raise ValueError(f"{data['folder']} is not the recorded rows' dataset. Make all its rows again.")
    found = staying | added
    runs = [found[key] for key in planned if key in found]
    versions = {key: sorted({*kept["versions"].get(key, ()), *values}) for key, values in new["versions"].items()}
    return dict(new) | {
        "missing_runs": len({trial.command for trial in trials} - {run["command"] for run in runs}),
        "versions": versions,
        "datasets": [datasets[folder] for folder in sorted(datasets)],
        "cells": report.cells(runs, table.paper),
        "runs": runs,
    }


def repeat(row: str, kept: report.Report, new: report.Report) -> dict[str, Any]:
    """The runs of ``row`` in ``new``, which may have fewer seeds than ``kept``."""
    recorded = set(map(_key, kept["runs"]))
    runs = [run for run in new["runs"] if run["row"] == row]
    if not runs or not recorded.issuperset(map(_key, runs)):
        raise ValueError(f"The report has no runs of the row {row!r}, or not the recorded ones.")
    return {"row": row, "runs": [{key: run[key] for key in ("command", "figures", "hardware")} for run in runs]}


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8"))


def _record(path: Path) -> str:
    target, new = RESULTS / path.name, _read(path)
    if new["command"] != f"pref-train reproduce {path.stem}":
        raise ValueError(f"{path} was made by `{new['command']}`, not with the table's own sizes and methods.")
    result = merged(path.stem, _read(target) if target.exists() else new | {"runs": []}, new)
    if not result["runs"]:
        raise ValueError(f"No row of {path} is finished.")
    target.write_text(report.as_json(result), encoding="utf-8")
    return f"{target.name} has {len(result['runs'])} runs, and lacks {result['missing_runs']}."


def _record_repeat(path: Path, row: str) -> str:
    target, found = RESULTS / "repeats.json", repeat(row, _read(RESULTS / path.name), _read(path))
    target.write_text(json.dumps(_read(target) | {path.stem: found}, indent=1) + "\n", encoding="utf-8")
    return f"{target.name} has {len(found['runs'])} runs of {path.stem}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("report", type=Path, help="TABLE.json")
    parser.add_argument("--repeat", metavar="ROW", help="the full name of a row that was made again")
    given = parser.parse_args()
    try:
        if given.report.stem not in TABLES:
            raise ValueError(f"{given.report.name} is not named for a table: {', '.join(TABLES)}.")
        print(_record_repeat(given.report, given.repeat) if given.repeat else _record(given.report))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
