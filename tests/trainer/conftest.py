"""A toy robot whose columns a test can rescale, shift or spoil."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from data_cards import Episode, Pair, write_dataset

STEPS = 12


@dataclass
class Robot:
    """It should do what its first two observations say. Half of its policies are biased, and the nearer act wins."""

    folder: Path

    @staticmethod
    def best(observations):
        return observations[..., :2] / 2

    def arrays(self, seed, width=3, std=0.2, scale=1.0, offset=0.0):
        rng = np.random.default_rng(seed)
        observations = rng.uniform(-1, 1, (STEPS + 1, width))
        means = self.best(observations[:-1]) + 0.4 * (seed % 2)
        actions = rng.normal(means, std)
        return {
            "observations": observations,
            "rewards": -np.square(actions - self.best(observations[:-1])).sum(1),
            "actions": actions * scale + offset,
            "policy_means": means * scale + offset,
            "policy_stds": np.full_like(means, std) * scale,
            "log_probs": stats.norm.logpdf(actions * scale, means * scale, std * np.asarray(scale)).sum(1),
        }

    def write(self, name="toy", tasks=None, change=None, without=(), label=None, reasons=(None,), **options):
        """``change(arrays, split, number)`` edits an episode after it was judged. ``tasks`` has sentence and width."""
        episodes, pairs = {"train": [], "validation": []}, []
        for task, (instruction, width) in (tasks or {"follow": ("follow the signal", 3)}).items():
            for split, seeds in (("train", range(40)), ("validation", range(100, 116))):
                judged = []
                for number, seed in enumerate(seeds):
                    arrays = self.arrays(seed, width, **options)
                    score = arrays["rewards"].sum()
                    if change:
                        change(arrays, split, number)
                    kept = {key: array for key, array in arrays.items() if key not in without}
                    judged.append((Episode(task=task, policy=f"p{seed % 2}", **kept), score))
                episodes[split] += [episode for episode, _ in judged]
                for ((a, score_a), (b, score_b)), reason in zip(
                    itertools.combinations(judged, 2), itertools.cycle(reasons)
                ):
                    ids = {"episode_a": a.episode_id, "start_a": 0, "episode_b": b.episode_id, "start_b": 0}
                    given = (label or {}).get(split, float(score_a > score_b))
                    words = {"task": task, "instruction": instruction, "reason": reason, "annotator": "rule"}
                    pairs.append(Pair(**ids, **words, length=STEPS, label=given))
        return write_dataset(self.folder / "data" / name, episodes, pairs)


@pytest.fixture
def robot(tmp_path, monkeypatch):
    """Cards and curves, which take most of a small run's time, are left undrawn."""
    from data_cards.card.user_text import END, START

    monkeypatch.setattr("data_cards.card.body.dataset_body", lambda draft: f"{START}\n{END}")
    monkeypatch.setattr("trainer.runs.curves.plot", lambda *arguments: None)
    return Robot(tmp_path)
