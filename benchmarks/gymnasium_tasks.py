"""Pendulum and CartPole, from Stable-Baselines3 checkpoints of mixed skill to a reward and a better policy.

    python benchmarks/gymnasium_tasks.py WORK_FOLDER

It writes benchmarks/results/gymnasium.json, and goes on from what the folder holds.
"""

import json
import os
import sys
from pathlib import Path

from scipy.stats import spearmanr
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback

import annotators
import datagen
import trainer
from data_cards import Dataset

RESULT = Path(__file__).resolve().parent / "results/gymnasium.json"
SEED, TRAINING_SEEDS = 1, 3
REWARD = {"steps": 1000, "language_model": "google-t5/t5-small"}
AGENTS = {
    "Pendulum-v1": (SAC, {"learning_rate": 1e-3, "policy_kwargs": {"net_arch": [64, 64]}}, 1000, (2, 4, 8)),
    "CartPole-v1": (PPO, {"n_steps": 1024}, 1024, (1, 3, 8)),
}
"""The algorithm, its settings, the steps between its checkpoints, and those that act."""


def generated(env_id: str) -> Dataset:
    kind, settings, interval, kept = AGENTS[env_id]
    files = [f"{env_id}/rl_model_{interval * number}_steps.zip" for number in kept]
    if not Path(files[-1]).exists():
        agent = kind("MlpPolicy", env_id, seed=SEED, device="cpu", **settings)
        agent.learn(interval * kept[-1], CheckpointCallback(interval, env_id))
    policies = ["random", *(f"sb3:{file},none" for file in files)]
    dataset = datagen.generate_gym(datagen.GymSettings(env_id=env_id, policy=policies, seed=SEED), f"data/{env_id}")
    coin = annotators.AnnotateSettings(teacher="mistake", mistake_rate=0.5)
    return dataset if "coin" in dataset.label_sets else annotators.annotate(dataset, "coin", coin)


def figures(dataset: Dataset, seed: int) -> dict[str, float]:
    def run(name: str, kind: type[trainer.RunSettings], **settings: object) -> trainer.Run:
        return trainer.train(kind(data=dataset.root, seed=seed, **settings), f"runs/{task}-{name}-{seed}", resume=True)

    (task,), found = dataset.tasks(), {}
    centred = {"objective": "centred", "select": "none"}
    metrics = run("ppl", trainer.PPLSettings, **centred).metrics
    found |= {"Cloning": metrics["cloning_return"][task], "PPL": metrics["return"][task]}
    found["CPL"] = run("cpl", trainer.CPLSettings, eval_cloning=False, **centred).metrics["return"][task]
    control = run("shuffled", trainer.PPLSettings, eval_cloning=False, shuffle_labels=True, fall_back=False, **centred)
    found["PPL, labels shuffled"] = control.metrics["return"][task]
    returns = {episode.episode_id: episode.rewards.sum() for episode in dataset.episodes("validation")}
    for column, labels in (("Rank correlation", "pairs"), ("The same, from coin flips", "coin")):
        scored = trainer.score_episodes(run(f"bt-{labels}", trainer.BTSettings, labels=labels, **REWARD))
        both = [(each.score, returns[each.episode_id]) for each in scored if each.episode_id in returns]
        found[column] = float(spearmanr(*zip(*both, strict=True))[0])
    return found


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    os.chdir(sys.argv[1])
    results = {env_id: [figures(generated(env_id), seed) for seed in range(TRAINING_SEEDS)] for env_id in AGENTS}
    RESULT.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
