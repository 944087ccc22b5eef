"""The colour-swap tables of docs/maniskill.md. Finished runs are reused, so an interrupted call can be repeated.

pref-gen maniskill --swap-colors --seed 1
python benchmarks/colour_swap.py data/maniskill runs/colour-swap
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

import data_cards
import trainer
from data_cards.records import Episode, Floats

TWO, FOUR = "pick,push", "pick,push,place,pull"
METHODS: dict[str, Any] = {
    "ReCouPLe-EC": (trainer.ReCouPLeSettings, {}),
    "BT": (trainer.BTSettings, {}),
    "BT-Multi": (trainer.BTMultiSettings, {}),
    "RFP": (trainer.RFPSettings, {}),
    "EC, random reason": (trainer.ReCouPLeSettings, {"random_reasons": True}),
    "ReCouPLe-EC, flattened": (trainer.ReCouPLeSettings, {"pooling": "flatten"}),
    "BT-Multi, flattened": (trainer.BTMultiSettings, {"pooling": "flatten"}),
}
# BT fits each task alone, so one call covers both tables.
TASKS = {"BT": [FOUR], "ReCouPLe-EC, flattened": [TWO], "BT-Multi, flattened": [TWO]}
PROBES: dict[str, Callable[[Episode, slice], Floats]] = {
    "actions": lambda episode, segment: episode.actions[segment].ravel(),
    "lengths": lambda episode, segment: np.array([len(episode)], dtype=float),
    # A known leak, which shows that the probe can find one.
    "fingers": lambda episode, segment: episode.observations[segment, 7:9].ravel(),
}
FOLDS = 5
BT_SEEDS = 3  # Each is four models.


def probe(a: Floats, b: Floats, labels: Floats) -> float:
    """The better cross-validated accuracy of a linear and a Gaussian-kernel ridge fit of score(a) - score(b)."""
    both = np.concatenate([a, b], dtype=float)
    both = (both - both.mean(0)) / (both.std(0) + 1e-6) / np.sqrt(both.shape[1])
    count, signs, scores = len(labels), 2 * labels - 1, []
    for kernel in (both @ both.T, np.exp(-cdist(both, both, "sqeuclidean"))):
        gram = kernel[:count, :count] + kernel[count:, count:] - kernel[:count, count:] - kernel[count:, :count]
        guesses = np.zeros(count)
        for fold in range(FOLDS):
            held = np.arange(count) % FOLDS == fold
            weights = np.linalg.solve(gram[~held][:, ~held] + 0.1 * np.eye((~held).sum()), signs[~held])
            guesses[held] = gram[held][:, ~held] @ weights
        scores.append(float((np.sign(guesses.round(9)) * signs + 1).mean() / 2))
    return round(max(scores), 3)


def leaks(dataset: data_cards.Dataset, task: str) -> dict[str, float]:
    splits = ("train", "validation")
    episodes = {e.episode_id: e for split in splits for e in dataset.episodes(split, tasks=[task])}
    pairs = [pair for split in splits for pair in dataset.pairs(split, tasks=[task])]
    return {
        name: probe(
            np.array([seen(episodes[p.episode_a], slice(p.start_a, p.start_a + p.length)) for p in pairs]),
            np.array([seen(episodes[p.episode_b], slice(p.start_b, p.start_b + p.length)) for p in pairs]),
            np.array([pair.label for pair in pairs]),
        )
        for name, seen in PROBES.items()
    }


def measure(data: Path, runs: Path, method: str, tasks: str, seed: int) -> dict[str, Any]:
    name = f"{method}-{tasks}-{seed}".lower().replace(" ", "").replace(",", "-")
    settings, extra = METHODS[method]
    run = trainer.train(settings(data=data, tasks=tasks, seed=seed, **extra), runs / name, resume=True)
    accuracy = {split: run.metrics["accuracy"][split] for split in ("validation", "test_swapped")}
    return {"method": method, "tasks": tasks, "seed": seed} | accuracy


def print_tables(rows: list[dict[str, Any]]) -> None:
    for tasks in (TWO, FOUR):
        for method in METHODS:
            if chosen := [row for row in rows if (row["method"], row["tasks"]) == (method, tasks)]:
                cells = [
                    f"{np.mean(values):.3f} ± {np.std(values, ddof=1):.3f}"
                    for split in ("validation", "test_swapped")
                    for values in ([row[split][task] for row in chosen] for task in tasks.split(","))
                ]
                print(f"| {method} | {tasks} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "colour_swap.json")
    given = parser.parse_args()
    dataset = data_cards.open_dataset(given.data)
    generator = dataset.manifest.generator
    if "test_swapped" not in dataset.splits or not set(FOUR.split(",")) <= set(dataset.tasks()):
        parser.error("the dataset needs all four tasks and --swap-colors")
    given.out.parent.mkdir(parents=True, exist_ok=True)
    probes = {task: leaks(dataset, task) for task in dataset.tasks()}
    print(json.dumps(probes), flush=True)
    rows = [
        measure(given.data, given.runs, method, tasks, seed)
        for method in METHODS
        for seed in range(min(given.seeds, BT_SEEDS) if method == "BT" else given.seeds)
        for tasks in TASKS.get(method, [TWO, FOUR])
    ]
    results = {"dataset": generator.command, "counts": generator.counts, "probes": probes, "runs": rows}
    given.out.write_text(json.dumps(results, indent=1) + "\n")
    print_tables(rows)


if __name__ == "__main__":
    main()
