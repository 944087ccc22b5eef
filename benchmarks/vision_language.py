"""How a small vision-language model's labels compare with the oracle's.

    python benchmarks/vision_language.py WORK
    python benchmarks/vision_language.py WORK --name llama-cpp --endpoint http://127.0.0.1:8080/v1 --pairs 10

Each command records one row. A run that was cut short goes on, and a label set that WORK has already is only read.
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

import annotators
import data_cards
import datagen
from datagen.registry import redrawing

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
RESULTS = Path(__file__).parent / "results/vision-language.json"


def pendulum(folder: Path) -> data_cards.Dataset:
    settings = datagen.GymSettings(
        env_id="Pendulum-v1",
        instruction="Swing the pendulum up and hold it upright",
        episodes=100,
        eval_episodes=2,
        pairs=100,
        eval_pairs=2,
        segment_length=16,
    )
    return datagen.generate_gym(settings, folder, workers=1)


def measure(work: Path, name: str, pairs: int, endpoint: str | None) -> dict[str, object]:
    dataset = data_cards.open_dataset(work) if (work / "manifest.json").exists() else pendulum(work)
    if name not in dataset.label_sets:
        settings = annotators.AnnotateSettings(
            teacher="vlm", model=MODEL, endpoint=endpoint, grid=True, max_tokens=48, budget=pairs
        )
        dataset = annotators.annotate(dataset, name, settings, render=redrawing(dataset))
    (trust,) = (found for found in data_cards.audit_dataset(dataset).models if found.labels == name)
    record = dataset.manifest.label_sets[name].settings
    reasons = sum(bool(pair.reason) for pair in dataset.pairs("train", name))
    return {key: record[key] for key in ("command", "calls", "unparsed")} | {"reasons": reasons} | asdict(trust)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--name", default="transformers")
    parser.add_argument("--pairs", type=int, default=100)
    parser.add_argument("--endpoint")
    given = parser.parse_args()
    row = measure(given.work, given.name, given.pairs, given.endpoint)
    rows = json.loads(RESULTS.read_text(encoding="utf-8")) if RESULTS.exists() else {}
    RESULTS.write_text(json.dumps(rows | {given.name: row}, indent=2) + "\n", encoding="utf-8")
