"""From the default dataset's folder to the tensors of its training pairs. Imports and caches are warm."""

import time
from collections.abc import Callable
from statistics import median

import torch

DATA = "data/metaworld"


def _timed(load: Callable[[], int], repeats: int) -> dict[str, float]:
    pairs, seconds = load(), []
    for _ in range(repeats):
        began = time.perf_counter()
        load()
        seconds.append(time.perf_counter() - began)
    return {"seconds": median(seconds), "pairs": pairs}


def by_rows(whole: bool) -> dict[str, float]:
    """Each episode is read once, ``whole`` or in the needed columns, and segments are views of it."""
    from datasets import load_dataset

    def load() -> int:
        steps = {}
        episodes = load_dataset(DATA, "episodes", split="train", cache_dir="datasets-cache")
        for row in episodes if whole else episodes.select_columns(["episode_id", "observations", "actions"]):
            steps[row["episode_id"]] = torch.cat(
                [torch.tensor(row["observations"])[:-1], torch.tensor(row["actions"])], dim=1
            )
        pairs = []
        for row in load_dataset(DATA, split="train", cache_dir="datasets-cache"):
            a, b = (steps[row[f"episode_{s}"]][row[f"start_{s}"] : row[f"start_{s}"] + row["length"]] for s in "ab")
            pairs.append((a, b, row["label"], row["reason"]))
        return len(pairs)

    return _timed(load, 1)


def ours() -> dict[str, float]:
    """Checksums and the checks of every pair and array are included."""
    from data_cards import open_dataset
    from trainer.core.steps import Steps

    def load() -> int:
        dataset = open_dataset(DATA)
        steps = Steps(dataset.episodes("train", arrays=["observations"]), torch.device("cpu"))
        torch.cat([steps.column("observations"), steps.column("actions")], dim=1)
        return len(steps.segments(dataset.pairs("train"))[0])

    return _timed(load, 5)
