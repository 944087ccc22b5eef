"""The tables of docs/results.md that are not among those of pref-train reproduce.

    python benchmarks/metaworld_tables.py TABLE [--work runs/tables]

Datasets and runs that are already in the work folder are reused, so an interrupted call can be repeated.
Settings were chosen on generator seed 0; everything here uses seed 1.
The manual has no copy of ``offline``, a smaller relative of ``pref-train reproduce ppl``, so give that one --results.
"""

import argparse
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import annotators
import data_cards
import datagen
import trainer
from trainer.core.settings import RunSettings
from trainer.core.sharing import sharing

RESULTS = Path(__file__).resolve().parent / "results"
SEEDS = (0, 1, 2)
BENCHMARK_TASKS = ("bin-picking", "button-press", "door-open", "drawer-open", "plate-slide", "sweep-into")
CONDITIONS: dict[str, dict[str, Any]] = {
    "equal noise": {},
    "unequal noise": {"noise": "0.5,0.15"},
    "random transitions": {"disturbance": 0.5},
}
REWARD_METHODS = {"ReCouPLe-IC": trainer.ReCouPLeSettings, "BT-Multi": trainer.BTMultiSettings}
SHORT_RUN = 1200
QUICK_EVALUATION: dict[str, Any] = {"eval_episodes": 50, "eval_cloning": False}


@dataclass(frozen=True)
class Cell:
    """One run. Its figures join those of the other seeds under ``row``."""

    row: str
    settings: RunSettings
    column: str = ""


def dataset(name: str, **settings: Any) -> str:
    return str(datagen.generate_metaworld(datagen.MetaWorldSettings(seed=1, **settings), f"data/{name}").root)


def paper_data() -> str:
    return dataset("transfer", reasons="softmax")


def benchmark_data(task: str, condition: str = "equal noise") -> str:
    # Policies are measured in the simulator, so a token validation split will do.
    sizes = {"eval_episodes": 4, "eval_pairs": 20}
    return dataset(slug(f"{task} {condition}"), tasks=task, behavior="heterogeneous", **sizes, **CONDITIONS[condition])


def offline() -> Iterator[Cell]:
    for task in BENCHMARK_TASKS:
        data = benchmark_data(task)
        for seed in SEEDS:
            shared = {"data": data, "seed": seed, **QUICK_EVALUATION}
            yield Cell("SFT", trainer.SFTSettings(**shared), task)
            tuned: dict[str, Any] = {"lambda_loser": 0.5} if task == "bin-picking" else {}
            yield Cell("PPL", trainer.PPLSettings(**shared, **tuned), task)
            yield Cell("PPL, labels shuffled", trainer.PPLSettings(shuffle_labels=True, **shared, **tuned), task)


def policy_labels() -> Iterator[Cell]:
    for seed, task, condition in itertools.product(SEEDS, ("button-press", "drawer-open"), CONDITIONS):
        data = benchmark_data(task, condition)
        for labels in ("regret", "policy-regret"):
            row = f"{task}, {condition}, `{labels}`"
            shared = {"data": data, "labels": labels, "seed": seed, **QUICK_EVALUATION}
            yield Cell(row, trainer.CPLSettings(**shared), "CPL")
            yield Cell(row, trainer.PPLSettings(**shared), "PPL")
            yield Cell(row, trainer.PPLSettings(policy_labels="deterministic", **shared), "PPL, pseudo-labels")


def heldout_policy() -> Iterator[Cell]:
    data = paper_data()
    for seed in SEEDS:
        rewards = {
            "ReCouPLe-IC": train(trainer.ReCouPLeSettings(data=data, seed=seed)).path,
            "BT-Multi": train(trainer.BTMultiSettings(data=data, seed=seed)).path,
            "The true reward": "true",
        }
        for row, reward in rewards.items():
            evaluation = QUICK_EVALUATION | {"eval_cloning": reward == "true"}
            yield Cell(row, trainer.PIQLSettings(data=data, tasks="push", reward=str(reward), seed=seed, **evaluation))


def labelled(data: str, name: str, **settings: Any) -> str:
    """The label set ``name``, with softmax reasons, made if it is not there."""
    if name not in data_cards.open_dataset(data).label_sets:
        annotators.annotate(data, name, annotators.AnnotateSettings(reasons="softmax", **settings))
    return name


def teachers() -> Iterator[Cell]:
    data = paper_data()
    for teacher in ("oracle", "regret", "policy-regret", "noisy", "myopic", "mistake", "skip", "equal"):
        labels = labelled(data, f"{teacher}-explained", teacher=teacher, split="train")
        for column, kind in REWARD_METHODS.items():
            yield Cell(f"`{teacher}`", kind(data=data, labels=labels, steps=SHORT_RUN), column)
    for percent in (50, 10):
        labels = labelled(data, f"oracle-{percent}", teacher="oracle", split="train", reason_fraction=percent / 100)
        settings = trainer.ReCouPLeSettings(data=data, labels=labels, steps=SHORT_RUN)
        yield Cell(f"`oracle`, reasons on {percent}%", settings, "ReCouPLe-IC")


def queries() -> Iterator[Cell]:
    data = paper_data()
    for seed in SEEDS:
        asking = {"teacher": "oracle", "budget": 150, "seed": seed}
        first = labelled(data, f"first-{seed}", **asking)
        for column, kind in REWARD_METHODS.items():
            shared = {"data": data, "seed": seed, "steps": SHORT_RUN // 3}
            order = Path(f"order-{kind.method}-{seed}.csv")
            if not order.exists():
                trainer.rank_pairs(train(kind(labels=first, **shared)).path, out=order)
            ranked = labelled(data, f"ranked-{kind.method}-{seed}", extend=first, order=order, **asking)
            random = labelled(data, f"random-{seed}", extend=first, **asking)
            yield Cell("150 random, then 150 random", kind(labels=random, **shared), column)
            yield Cell("150 random, then the 150 most uncertain", kind(labels=ranked, **shared), column)


TABLES: dict[str, Callable[[], Iterator[Cell]]] = {
    "offline": offline,
    "policy-labels": policy_labels,
    "heldout-policy": heldout_policy,
    "teachers": teachers,
    "queries": queries,
}


def slug(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text).strip("-")


def command(settings: RunSettings) -> str:
    return settings.command(f"pref-train {settings.method}")


def train(settings: RunSettings) -> trainer.Run:
    """Tables that ask for the same run share it. A kept run whose settings are not today's is an error."""
    name = command(settings).replace(" --labels regret", "").removeprefix("pref-train ")
    fully_given = type(settings)(**settings.model_dump(exclude_none=True))
    with sharing(settings.data):
        return trainer.train(fully_given, Path("runs", slug(name)), resume=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--work", type=Path, default=Path("runs/tables"), help="the folder for datasets and runs")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder for the table's JSON")
    arguments = parser.parse_args()
    out = arguments.results.resolve() / f"{arguments.table}.json"
    arguments.work.mkdir(parents=True, exist_ok=True)
    os.chdir(arguments.work)
    runs, datasets = [], {}
    for cell in TABLES[arguments.table]():
        metrics = train(cell.settings).metrics
        kept = {key: value for key, value in metrics.items() if key not in ("interval", "pairs", "ties")}
        runs.append({"row": cell.row, "column": cell.column, "command": command(cell.settings), **kept})
        print(runs[-1], flush=True)
        if (data := cell.settings.data) and data not in datasets:
            summary = data_cards.summarize(data_cards.open_dataset(data))
            success = {row["policy"]: row["success"] for row in summary["episodes"] if row["split"] == "train"}
            datasets[data] = {"command": summary["command"], "behavior_success": success}
    lines = ",\n".join(f"  {json.dumps(run)}" for run in runs)
    out.write_text(f'{{"datasets": {json.dumps(datasets, indent=1)},\n"runs": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    main()
