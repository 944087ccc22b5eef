"""Do true log-probs help ``improve``? Run it after the table few-labels, whose data, answers and starts it takes.

    python benchmarks/log_probs.py runs/reproduce

Here each step is also weighted by ρ = min(1, π / b), as a geometric mean over the steps of its return. That is the
usual correction of n-step returns for actions that the policy π would not have taken.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import trainer
from trainer.policies.improvement import Improver
from trainer.reproduction.few_labels import UNTUNED

RESULTS = Path(__file__).resolve().parent / "results/log-probs.json"
_STEPS = 8
_plain = Improver.critic_phase


def corrected(self, name, number, steps, rewards, after):
    learner = self._learner()
    experience = learner.experience
    ratios = experience.log_probs_of(learner.actor, learner.stds()) - experience.log_probs()
    weights = ratios[experience.window(experience.rows, 0, _STEPS)].mean(1).clamp(max=0).exp()
    return _plain(self, name, number, steps, rewards, after, weights)


def main(root: Path) -> None:
    found = {}
    for task in UNTUNED:
        given = {"data": root / f"data/{task}-few-labels", "labels": "answers-200-wrong-0-0"}
        settings = trainer.ImproveSettings(**given, select="none", eval_episodes=50, eval_cloning=False)
        with tempfile.TemporaryDirectory() as folder, patch.object(Improver, "critic_phase", corrected):
            found[task] = 100 * trainer.train(settings, Path(folder, "run")).metrics["success"][task]
    RESULTS.write_text(json.dumps(found, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
