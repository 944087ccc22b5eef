"""A million pairs of one task. Time is the processor's, and memory is this process's peak as the kernel counts it."""

import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from annotators import ProposeSettings, propose
from annotators.pairs import all_segments, disjoint_queries, neighbour_queries, random_queries
from annotators.teachers.simulated import EXACT_TEACHERS
from annotators.teachers.teacher import label_queries
from data_cards import Dataset, Episode, Pair, TaskInfo, write_dataset
from data_cards.card.dataset import edit_dataset
from data_cards.format.manifest import LabelSetInfo

PAIRS = 1_000_000
_INFO = TaskInfo(instruction="walk", observation_fields=list("abcdef"), action_fields=["x"])


def _walks(count: int) -> list[Episode]:
    """Random walks of 250 steps. They are narrow, so that the memory is that of the pairs."""
    rng, episodes = np.random.default_rng(0), []
    for _ in range(count):
        steps = rng.standard_normal((251, 6), dtype=np.float32)
        arrays = {"observations": steps.cumsum(axis=0), "actions": steps[1:, :1].copy(), "rewards": steps[1:, 1].copy()}
        episodes.append(Episode(task="walk", policy="random", **arrays))
    return episodes


def _measured(work: Callable[[], int]) -> dict[str, float]:
    began = time.process_time()
    pairs = work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return {"seconds": time.process_time() - began, "pairs": pairs, "process_mb": peak}


def drawn(way: str) -> dict[str, float]:
    """From 250,000 segments, which is a hundred times the default. Disjoint pairs need two segments each."""
    episodes, rng = _walks(10_800 if way == "disjoint" else 10_500), np.random.default_rng(0)
    segments = all_segments(episodes, _INFO, 64, 1 if way == "disjoint" else 8)
    ways = {
        "random": lambda: random_queries(segments, PAIRS, rng),
        "disjoint": lambda: disjoint_queries(segments, PAIRS, rng),
        "neighbours": lambda: neighbour_queries(segments, PAIRS, range(6)),
    }
    return _measured(lambda: len(ways[way]()))


def every_way() -> dict[str, float]:
    """The slowest way's time, and the peak of all."""
    found = [drawn(way) for way in ("random", "disjoint", "neighbours")]
    return {key: max(facts[key] for facts in found) for key in found[0]}


def stored(labelled: bool) -> dict[str, float]:
    """Through to the card: as ``pref-gen propose`` does it, or with the oracle's labels as a generator does."""
    with tempfile.TemporaryDirectory() as folder:
        root = write_dataset(Path(folder, "walks"), {"train": _walks(2700)}, [], tasks={"walk": _INFO}).root

        def work() -> int:
            if not labelled:
                dataset = propose(root, ProposeSettings(pairs=PAIRS, segment_length=64))
                return sum(dataset.manifest.files[path].rows for path in dataset.manifest.shards("queries"))
            with edit_dataset(root) as draft:
                draft.add_labels("pairs", LabelSetInfo(origin="teacher", annotator="oracle"), _labelled(draft.dataset))
            return sum(draft.manifest.files[path].rows for path in draft.manifest.shards("pairs"))

        return _measured(work)


def _labelled(dataset: Dataset) -> Iterator[tuple[str, list[Pair]]]:
    segments = all_segments(dataset.episodes("train"), dataset.manifest.tasks["walk"], 64, 32)
    queries = random_queries(segments, PAIRS, np.random.default_rng(0))
    yield "train", label_queries(queries, EXACT_TEACHERS["oracle"], annotator="oracle")
