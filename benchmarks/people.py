"""Cross-validated accuracy of pref-train bt on people's labels.

    python benchmarks/people.py LIRE WALKER WORK

LIRE is human_feedback/metaworld_button-press-topdown-v2 in github.com/chwoong/LiRE (Choi et al., 2024). WALKER is
walker2d_human_train.npz, from github.com/jhejna/inverse-preference-learning, with the labels of Preference Transformer
(Kim et al., 2023). Datasets and runs go to the folder WORK. Defaults are chosen on LiRE's sequential pairs alone.
"""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence

import trainer
from data_cards import Dataset, Episode, Facts, Pair, TaskInfo, encode_video, open_dataset, write_dataset
from data_cards.format.records import NO_ACTION, NO_STATE

RESULT = Path(__file__).resolve().parent / "results/people.json"
ROWS = {"Default": {}, "`--bounded`": {"bounded": True}}
SEEDS = {f"Default, `--seed {seed}`": {"seed": seed} for seed in (1, 2)}
ENCODERS = {
    "Frozen ResNet-18": {"image_encoder": "microsoft/resnet-18", "context": 0},
    "Frozen ResNet-18, `--context 4`": {"image_encoder": "microsoft/resnet-18", "context": 4},
    "Frozen DINOv2-small": {"image_encoder": "facebook/dinov2-small", "context": 0},
    "Frozen DINOv2-small, `--context 4`": {"image_encoder": "facebook/dinov2-small", "context": 4},
}
SCENE = (40, 38, 268, 266)
"""The part of a picture below its caption, whose index in a replay buffer would hint at the label."""


def pair(a: Episode, b: Episode, label: float) -> Pair:
    sides = {"episode_a": a.episode_id, "start_a": 0, "episode_b": b.episode_id, "start_b": 0}
    sides |= {"length": len(a), "length_b": len(b)}
    return Pair(task=a.task, instruction=a.task, label=float(label), annotator="people", **sides)


def lire(sheet: Path, out: Path) -> Dataset:
    """A line of ``sheet`` has two clips, and 1 if the first is better, 2 for a tie or 3 if the second is."""
    rows, episodes, videos = np.loadtxt(sheet, int), {}, {}
    for clip in np.unique(rows[:, :2]).tolist():
        with Image.open(sheet.with_name(f"render_{clip}.gif")) as gif:
            frames = np.stack([frame.convert("RGB").crop(SCENE) for frame in ImageSequence.Iterator(gif)])
        nothing = np.zeros((len(frames), 1))
        episodes[clip] = Episode(task="press", policy="replay", observations=nothing, actions=nothing, seed=clip)
        videos[episodes[clip].episode_id] = encode_video(frames)
    pairs = [pair(episodes[a], episodes[b], (3 - answer) / 2) for a, b, answer in rows.tolist()]
    tasks = {"press": TaskInfo(instruction="press", observation_fields=[NO_STATE], action_fields=[NO_ACTION])}
    return write_dataset(out, {"train": episodes.values()}, pairs, tasks=tasks, videos=videos, facts=Facts(fps=20))


def walker(file: Path, out: Path) -> Dataset:
    """There, label 1 means that the second segment won."""
    arrays = dict(np.load(file))
    first, second = (
        [
            Episode(task="walk", policy="d4rl", observations=observations, actions=actions)
            for observations, actions in zip(arrays[f"obs_{side}"], arrays[f"action_{side}"], strict=True)
        ]
        for side in (1, 2)
    )
    return write_dataset(out, {"train": first + second}, list(map(pair, first, second, 1 - arrays["label"])))


def figures(dataset: Dataset, row: int, **settings: object) -> dict[str, object]:
    run = dataset.root.with_name(f"{dataset.root.name}-{row}")
    metrics = trainer.train(trainer.BTSettings(data=dataset.root, **settings), run, resume=True).metrics
    return metrics["held_out"] | {"verdict": metrics["verdict"]}


if __name__ == "__main__":
    clips, file, work = map(Path, sys.argv[1:])
    sources = {
        "sequential": partial(lire, clips / "_SeqRank.txt"),
        "independent": partial(lire, clips / "_Independent.txt"),
        "walker": partial(walker, file),
    }
    results = {}
    for name, make in sources.items():
        dataset = open_dataset(work / name) if (work / name).exists() else make(work / name)
        rows = (ROWS | (ENCODERS if name == "sequential" else SEEDS)).items()
        results[name] = {row: figures(dataset, number, **settings) for number, (row, settings) in enumerate(rows)}
    RESULT.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
