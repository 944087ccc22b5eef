"""Printing a run's metrics."""

from pathlib import Path
from typing import Any

from data_cards.base.console import notice, print_json, print_table, printable
from trainer.runs.measures import accuracy_tables, measures, reward_details, unscored


def print_metrics(run: Path, metrics: dict[str, Any], *, json: bool, of_clone: bool = False) -> None:
    if json:
        print_json({"run": str(run), **metrics})
    elif "accuracy" in metrics:
        print(f"The reward model in {run}:\n")
        for title, columns, rows in (*accuracy_tables(metrics), *reward_details(metrics)):
            print_table(printable(title), columns, rows)
        if sentence := unscored(metrics):
            print(printable(sentence))
    elif measured := list(measures(metrics)):
        for name, means in measured:
            header = ["task", name, "95% interval", *["plain cloning"] * (f"cloning_{name}" in metrics)]
            subject = f"the clone in {run}" if of_clone else run
            title = f"{name.capitalize()} of {subject}, over {metrics['episodes']} new starts"
            print_table(title, header, [row[: len(header)] for row in means])
    else:
        print(f"Trained {run}. It was not evaluated in a simulator.")
    if "labels" in metrics and not json:
        print(f"It learned from the label set {metrics['labels']!r}.")
    for warning in metrics.get("warnings", ()):
        notice(f"warning: {printable(warning)}")
