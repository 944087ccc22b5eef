"""How far two estimates of V agree, without and with --value-retries. Writes benchmarks/results/value-noise.json.

python benchmarks/value_noise.py
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from annotators.pairs import all_segments
from annotators.teachers.simulated import negative_regret
from data_cards.card.statistics import reversed_share
from data_cards.format.records import SECOND_VALUES, Episode
from datagen.metaworld.behavior import BiasedExpert
from datagen.metaworld.env import shared_env
from datagen.metaworld.rollout import MetaWorldRecorder
from datagen.metaworld.simulator import task_info

TASKS = ("bin-picking", "door-open", "pick-place", "sweep-into")
SEEDS = range(1000, 1030)


def scores(episodes: list[Episode]) -> list[float]:
    return [negative_regret(each) for each in all_segments(episodes, task_info(episodes[0].task), 64, 32)]


def measure(task: str, retries: int) -> dict[str, float]:
    env = shared_env(task)
    episodes = [
        MetaWorldRecorder(env, s, 32, retries, twice=True).record(BiasedExpert("b", 0.3, 0.5, s), 250) for s in SEEDS
    ]
    first = scores(episodes)
    second = scores([replace(each, values=np.array(each.attributes[SECOND_VALUES], np.float32)) for each in episodes])
    return {"impossible": float(np.mean(np.array(first) > 0)), "reversed": reversed_share(first, second) or 0}


if __name__ == "__main__":
    results = {task: {str(retries): measure(task, retries) for retries in (0, 2)} for task in TASKS}
    (Path(__file__).parent / "results/value-noise.json").write_text(json.dumps(results, indent=1) + "\n")
