"""Whether grades for half of a robot's episodes find the spoiled ones in the other half, with default settings.

    pref-gen import LEROBOT_DIR --image-size 96 --out DATA
    python benchmarks/spoiled.py DATA WORK

LEROBOT_DIR has 60 episodes of github.com/YifanTian07/G1-policy-train: 1 to 66, less 3, 6, 9, 47, 58 and 61. A fifth
are spoiled here, and the script grades those 1 and the others 5. Datasets and runs go to the folder WORK. The defaults
were chosen on other draws from the same episodes.
"""

import json
import sys
from pathlib import Path

import numpy as np

import annotators
import trainer
from data_cards import Dataset, Episode, decode_video, encode_video, open_dataset, write_dataset

RESULT = Path(__file__).resolve().parent / "results/spoiled.json"
DRAWS = 1, 2, 3
KINDS = "cut short", "frozen", "reversed"


def shown_steps(kind: str, length: int, rng: np.random.Generator) -> np.ndarray:
    """A cut keeps the first 30% to 60%. A freeze holds one step for as long, and then goes on."""
    steps, part = np.arange(length), int(length * rng.uniform(0.3, 0.6))
    if kind == "frozen":
        start = rng.integers(length - part)
        steps[start : start + part] = start
    return {"cut short": steps[:part], "reversed": steps[::-1]}.get(kind, steps)


def spoiled(source: Dataset, draw: int, out: Path) -> Dataset:
    """Each half has the same kinds. Those with even numbers are graded, in the label set ``half``."""
    rng, episodes, videos = np.random.default_rng(draw), [], {}
    whole = [episode for split in source.splits for episode in source.episodes(split)]
    filmed = {name: video for split in source.splits for name, video in source.iter_videos(split)}
    for number, place in enumerate(rng.permutation(len(whole))):
        kind, old = KINDS[number // 2 % 3] if number < len(whole) // 5 else "intact", whole[place]
        steps = shown_steps(kind, len(old), rng)
        arrays = {"observations": old.observations[steps], "actions": old.actions[steps]}
        episodes.append(Episode(task=old.task, policy=kind, attributes={"source_index": number}, **arrays))
        frames = decode_video(filmed[old.episode_id])[steps]
        videos[episodes[-1].episode_id] = encode_video(frames, fps=source.manifest.facts.fps)
    write_dataset(out, {"train": episodes}, tasks=source.manifest.tasks, videos=videos, facts=source.manifest.facts)
    grades = (f"{n},{5 if episodes[n].policy == 'intact' else 1}\n" for n in range(0, len(episodes), 2))
    (sheet := out.with_suffix(".csv")).write_text("source_index,grade\n" + "".join(grades), encoding="utf-8")
    return annotators.import_labels(out, "half", sheet)


def figures(dataset: Dataset, run: trainer.Run) -> dict[str, object]:
    """The rank of each spoiled episode among the ungraded ones, from 1 for the worst."""
    kinds = {e.episode_id: e.policy for e in dataset.episodes() if e.attributes["source_index"] % 2}
    order = [kinds[each.episode_id] for each in reversed(trainer.score_episodes(run)) if each.episode_id in kinds]
    ranks = {kind: [rank for rank, own in enumerate(order, 1) if own == kind] for kind in KINDS}
    return {"ungraded": len(order), "ranks": ranks}


if __name__ == "__main__":
    source, work, results = open_dataset(sys.argv[1]), Path(sys.argv[2]), []
    for draw in DRAWS:
        dataset = spoiled(source, draw, work / f"spoiled-{draw}")
        results.append(figures(dataset, trainer.train(trainer.BTSettings(data=dataset.root), work / f"run-{draw}")))
    RESULT.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
