"""Does curation pay? Run it after the table cameras, whose data, answers, clones and starts it takes.

    python benchmarks/curation.py runs/reproduce

A pixel reward is fitted to the 200 answers, and ``curate --keep`` chooses episodes and weights by it. Then the camera
policy, encoder included, is cloned anew on each choice, with as many updates as the clone of everything had.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import trainer
from data_cards.exchange.curated import KAPPA
from trainer.core.loop import sharing
from trainer.policies.evaluation import simulator_pool, success
from trainer.policies.experience import Experience, weighted_rows
from trainer.policies.plan import add_teacher_labels
from trainer.reproduction.few_labels import CAMERA_TASKS, SEEING, answers
from trainer.rewards.curation import progress_signals, worst

RESULTS = Path(__file__).resolve().parent / "results/curation.json"
SEED = 0
_plain = Experience.phase


def lerobot_weights(signals: np.ndarray) -> np.ndarray:
    """(episodes, T) by LeRobot's rule: 1 where the signal rises by over kappa in a chunk, and 0 where it falls."""
    steps = np.arange(signals.shape[1])
    rises = signals[:, np.minimum(steps + SEEING["chunk"], steps[-1])] - signals
    soft = ((rises - max(rises.mean(), 0) + 2 * rises.std()) / (4 * rises.std())).clip(0, 1)
    return np.where(rises > KAPPA, 1, np.where(rises < 0, 0, soft))


def choices(rewards: np.ndarray) -> dict[str, np.ndarray]:
    """The weight of each step, from the learned ``rewards`` (episodes, T)."""
    lowest, low, high = np.quantile(scores := rewards.mean(1), [0, 0.05, 0.95])
    top_quarter = scores >= high - min(high - lowest, 2 * (high - low)) / 4  # Of the range, without its strays.
    excluded = worst(dict(enumerate(scores)), {}, top_quarter.mean())
    kept = np.ones_like(rewards) * [[number not in excluded] for number in range(len(rewards))]
    weights = lerobot_weights(np.array([*progress_signals(dict(enumerate(rewards)), excluded).values()]))
    return {
        "Random subset": np.random.default_rng(SEED).permutation(kept),
        "Kept": kept,
        "Kept, weighted": kept * weights,
    }


def cloned(given: dict, weights: np.ndarray, folder: Path) -> trainer.Policy:
    def weighted(experience, name, actor, draw, *rest):
        rows = experience.sight.rows if name.endswith("encoder") else experience.rows
        draw_places = weighted_rows(torch.from_numpy(weights).flatten()[rows], len(draw()[0]))
        return _plain(experience, name, actor, lambda: (rows[draw_places()],), *rest)

    settings = trainer.SFTSettings(**given, **SEEING, steps=1, eval_episodes=0)
    with patch.object(Experience, "phase", weighted), patch("trainer.core.loop.shared", lambda key: None):
        return trainer.load_policy(trainer.train(settings, folder), clone=True)


def figures(data: Path, task: str, folder: Path) -> dict[str, float]:
    labels = answers(200)
    dataset = add_teacher_labels(data, labels.name_for(SEED), labels.settings_for(SEED))
    given = {"data": data, "labels": labels.name_for(SEED), "seed": SEED, "device": "cpu"}
    reward = trainer.load_reward(trainer.train(trainer.BTSettings(**given, folds=0), folder / "reward"))
    weights = choices(np.array([*reward.step_rewards(dataset, task).values()]))
    with sharing(task):
        policies = {name: cloned(given, each, folder / name) for name, each in weights.items()}
    with simulator_pool(policies["Kept"].spec) as pool:
        found = {name: 100 * success(each, 50, SEED, pool)["success"][task] for name, each in policies.items()}
    return found | {"Percent kept": 100 * float(weights["Kept"].mean())}


def main(root: Path) -> None:
    found = {}
    for task in CAMERA_TASKS:
        with tempfile.TemporaryDirectory() as folder:
            found[task] = figures(root / f"data/{task}-cameras", task, Path(folder))
        RESULTS.write_text(json.dumps(found, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
