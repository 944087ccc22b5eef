"""Probes for what could give the colour swap's label away without a look at the scene.

python benchmarks/leaks.py runs/reproduce/data/cubes
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist

import data_cards
from data_cards.format.records import Episode, Floats

PROBES: dict[str, Callable[[Episode, slice], Floats]] = {
    "actions": lambda episode, segment: episode.actions[segment].ravel(),
    "lengths": lambda episode, segment: np.array([len(episode)], dtype=float),
    # A known leak, which shows that the probe can find one.
    "fingers": lambda episode, segment: episode.observations[segment, 7:9].ravel(),
}
FOLDS = 5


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
            np.array([seen(episodes[p.episode_b], slice(p.start_b, p.start_b + p.lengths[1])) for p in pairs]),
            np.array([pair.label for pair in pairs]),
        )
        for name, seen in PROBES.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "leaks.json")
    given = parser.parse_args()
    dataset = data_cards.open_dataset(given.data)
    generator = dataset.manifest.generator
    probes = {task: leaks(dataset, task) for task in dataset.tasks()}
    results = {"dataset": generator.command, "counts": generator.counts, "probes": probes}
    given.out.write_text(json.dumps(results, indent=1) + "\n")
    print(json.dumps(probes))


if __name__ == "__main__":
    main()
