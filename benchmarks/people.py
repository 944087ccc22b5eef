"""Cross-validated accuracy of pref-train bt on people's labels.

    python benchmarks/people.py LIRE WALKER WORK

LIRE is human_feedback/metaworld_button-press-topdown-v2 in github.com/chwoong/LiRE (Choi et al., 2024). WALKER is
walker2d_human_train.npz, from github.com/jhejna/inverse-preference-learning, with the labels of Preference Transformer
(Kim et al., 2023). Datasets and runs go to the folder WORK. Defaults are chosen on LiRE's sequential pairs alone.
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence

from data_cards import Dataset, Episode, Facts, Pair, TaskInfo, encode_video, write_dataset
from data_cards.format.records import NO_ACTION, NO_STATE

RESULT = Path(__file__).resolve().parent / "results/people.json"
SCENE = (40, 38, 268, 266)
"""The part of a picture below its caption, whose index in a replay buffer would hint at the label."""


def pair(a: Episode, b: Episode, label: float) -> Pair:
    sides = {"episode_a": a.episode_id, "start_a": 0, "episode_b": b.episode_id, "start_b": 0, "length": len(a)}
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
