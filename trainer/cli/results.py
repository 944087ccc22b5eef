"""Printing a run's metrics."""

from pathlib import Path
from typing import Any

from data_cards.base.console import notice, print_json, print_table, printable


def print_metrics(run: Path, metrics: dict[str, Any], *, json: bool, of_clone: bool = False) -> None:
    if json:
        print_json({"run": str(run), **metrics})
    elif "accuracy" in metrics:
        rows = [
            (split, task, metrics["accuracy"].get(split, {}).get(task), count, metrics["ties"][split][task])
            for split, counts in metrics["pairs"].items()
            for task, count in counts.items()
        ]
        print_table(f"Accuracy of {run}", ["split", "task", "accuracy", "pairs", "ties left out"], rows)
    elif metrics["success"]:
        cloning = metrics.get("cloning_success", {})
        rows = [
            (task, success, "{:.2f}-{:.2f}".format(*metrics["interval"][task]), *([cloning[task]] if cloning else []))
            for task, success in metrics["success"].items()
        ]
        header = ["task", "success", "95% interval", *(["plain cloning"] if cloning else [])]
        subject = f"the clone in {run}" if of_clone else run
        print_table(f"Success of {subject}, over {metrics['episodes']} new starts", header, rows)
    else:
        print(f"Trained {run}. It was not evaluated in a simulator.")
    for warning in metrics.get("warnings", ()):
        notice(f"warning: {printable(warning)}")
