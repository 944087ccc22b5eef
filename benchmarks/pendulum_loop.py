"""Pendulum from random actions: pref-train loop beside the `imitation` library, by the number of answers.

    python -m venv ENV && ENV/bin/pip install imitation==1.0.1
    python benchmarks/pendulum_loop.py ENV/bin/python WORK_FOLDER

Both ask a teacher who prefers the higher return, about segments of 32 steps, and are measured on the same 100 starts.
Settings were tried on seed 0 alone.
It writes benchmarks/results/pendulum-loop.json, and goes on from what the folder holds.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import data_cards
import datagen
import trainer
from trainer.policies.evaluation import start_seeds

HERE = Path(__file__).resolve().parent
SEEDS, LENGTH = (1, 2, 3), 32
OURS, THEIRS = (50, 100, 200), (100, 200)


def ours(budget: int, seed: int) -> trainer.Run:
    data = datagen.generate_gym(
        datagen.GymSettings(env_id="Pendulum-v1", segment_length=LENGTH, seed=seed), f"data/{seed}"
    )
    settings = trainer.LoopSettings(data=data.root, teacher="oracle", budget=budget, seed=seed)
    return trainer.train(settings, f"runs/{budget}-{seed}", resume=True)


def theirs(python: str, budget: int, seed: int) -> dict[str, float]:
    request, result = Path("request.json"), Path(f"imitation-{budget}-{seed}.json")
    if not result.exists():
        (starts,) = start_seeds(trainer.load_policy(f"runs/{OURS[-1]}-{seed}"), "run", seed, 100).values()
        request.write_text(
            json.dumps({"training": {"budget": budget, "length": LENGTH, "seed": seed}, "starts": starts})
        )
        subprocess.run([python, HERE / "pendulum_imitation.py", request, result], check=True)
    return json.loads(result.read_text())


def figures(run: trainer.Run) -> dict[str, float]:
    """The steps include those of the random episodes."""
    given = sum(map(len, data_cards.open_dataset(run.config["settings"]["data"]).episodes()))
    return {"return": run.metrics["return"]["pendulum"], "environment_steps": given + run.metrics["environment_steps"]}


if __name__ == "__main__":
    other_python = str(Path(sys.argv[1]).absolute())
    Path(sys.argv[2]).mkdir(parents=True, exist_ok=True)
    os.chdir(sys.argv[2])
    results = {
        "`loop`": {budget: [figures(ours(budget, seed)) for seed in SEEDS] for budget in OURS},
        "`imitation`": {budget: [theirs(other_python, budget, seed) for seed in SEEDS] for budget in THEIRS},
    }
    (HERE / "results/pendulum-loop.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
