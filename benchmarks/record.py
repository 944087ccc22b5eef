"""Adds the runs of a report of pref-train reproduce to benchmarks/results, so that a table can be made in parts.

    python benchmarks/record.py runs/reproduce/ppl.json

A run is replaced with all its seeds or not at all, so that no cell mixes two machines' runs. Other runs stay.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from trainer.reproduction import report
from trainer.reproduction.runner import TABLES
from trainer.reproduction.tables import Trial

RESULTS = Path(__file__).resolve().parent / "results"


def _key(run: report.Report) -> tuple[str, str]:
    return run["row"], run["command"]


def merged(name: str, kept: report.Report, new: report.Report) -> dict[str, Any]:
    """``kept`` with the runs of ``new`` that have all their seeds. Each must be one that the table asks for today."""
    table = TABLES[name]
    trials = [Trial(entry, seed, Path(), {}) for entry in table.entries(False, ()) for seed in table.seeds_of(entry)]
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
    unfinished = {id(planned[key].entry) for key in planned.keys() - map(_key, new["runs"])}
    added = {_key(run): run for run in new["runs"] if id(planned[_key(run)].entry) not in unfinished}
    staying = {_key(run): run for run in kept["runs"] if _key(run) not in added}
    if staying and not kept["defaults"]:
        raise ValueError(f"The recorded rows' defaults are unknown, so none can stay. Make the whole table {name}.")
    datasets: dict[str, Any] = {}
    for source, keys in ((kept, staying), (new, added)):
        folders = {str(each.data) for key in keys for each in (planned[key], *planned[key].earlier)}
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


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8"))


def _record(path: Path) -> str:
    target, new = RESULTS / path.name, _read(path)
    if new["command"] != f"pref-train reproduce {path.stem}":
        raise ValueError(f"{path} was made by `{new['command']}`, not with the table's own sizes and methods.")
    result = merged(path.stem, _read(target) if target.exists() else new | {"runs": []}, new)
    if not result["runs"]:
        raise ValueError(f"No run of {path} is finished for all its seeds.")
    target.write_text(report.as_json(result), encoding="utf-8")
    return f"{target.name} has {len(result['runs'])} runs, and lacks {result['missing_runs']}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("report", type=Path, help="TABLE.json")
    given = parser.parse_args()
    try:
        if given.report.stem not in TABLES:
            raise ValueError(f"{given.report.name} is not named for a table: {', '.join(TABLES)}.")
        print(_record(given.report))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
