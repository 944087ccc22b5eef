"""How often pref-train bt calls 100 labels on 60 episodes better than chance, over 20 draws of the labels.

    python benchmarks/verdicts.py WORK

The dataset and runs go to the folder WORK.
"""

import json
import sys
from pathlib import Path

import annotators
import datagen
import trainer

RESULT = Path(__file__).resolve().parent / "results/verdicts.json"
DRAWS, MISTAKES = 20, {"Coin flips": 0.5, "True labels, 10% wrong": 0.1}
DATA = datagen.MetaWorldSettings(
    tasks="drawer-open", behavior="heterogeneous", episodes=60, eval_episodes=6, pairs=1000, values=False, seed=1
)


def verdict(data: Path, rate: float, draw: int) -> dict[str, object]:
    name = f"wrong-{round(100 * rate)}-{draw}"
    asking = annotators.AnnotateSettings(teacher="mistake", mistake_rate=rate, budget=100, split="train", seed=draw)
    annotators.annotate(data, name, asking)
    metrics = trainer.train(trainer.BTSettings(data=data, labels=name, seed=draw), data.with_name(name)).metrics
    return {"verdict": metrics["verdict"], "accuracy": metrics["held_out"]["accuracy"]}


if __name__ == "__main__":
    data = datagen.generate_metaworld(DATA, Path(sys.argv[1]) / "data", workers=1).root
    results = {name: [verdict(data, rate, draw) for draw in range(DRAWS)] for name, rate in MISTAKES.items()}
    RESULT.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
