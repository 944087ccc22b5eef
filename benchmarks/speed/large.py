"""Training, scoring and export on large datasets, under a memory budget.

The datasets are not simulated. Each is many copies of a small real one, with shifted observations, segments that start
elsewhere, and the same videos and labels. They cost what real ones would, and a model's accuracy on them means nothing.
"""

import os
import re
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import data_cards
import datagen
import trainer
from data_cards.format.records import Episode, Pair
from data_cards.format.schema import encode_episodes, encode_videos
from data_cards.store.writer import open_writer

STATES, FRAMES = Path("data/ten-times"), Path("data/ten-gigabytes")
_SHARD_COPIES = 5
_NO_CARD: Any = SimpleNamespace(next_card=lambda draft: b"Copies.\n", mark_unfinished=lambda root: None)


def make_states() -> dict[str, float]:
    """3.4 million steps and 141,000 pairs."""
    _multiply(STATES, 300, reasons="softmax", episodes=9, eval_episodes=3, pairs=130, eval_pairs=20)
    return {}


def make_frames() -> dict[str, float]:
    """13 GB of frames, and enough pairs that training sees most of them."""
    sizes = {"episodes": 3, "eval_episodes": 2, "pairs": 100, "eval_pairs": 2}
    _multiply(FRAMES, 350, ("train",), tasks="push", obs="rgb", cameras="corner", **sizes)
    return {}


def _multiply(out: Path, copies: int, splits: tuple[str, ...] = (), **settings: Any) -> None:
    """The label set ``few`` has the pairs of the first copy."""
    if (out / "manifest.json").exists():
        return
    small = datagen.generate_metaworld(datagen.MetaWorldSettings(values=False, **settings), f"{out}-seed", workers=1)
    manifest, rng = small.manifest.model_copy(update={"files": {}, "label_sets": {}}), np.random.default_rng(0)
    batches: dict[str, list[tuple[str, list[Pair]]]] = {"pairs": [], "few": []}
    with open_writer(out, manifest, _NO_CARD, overwrite=True) as writer:
        for split, task in [(name, each) for name in splits or small.splits for each in small.tasks(name)]:
            episodes, pairs = small.episodes(split, tasks=[task]), small.pairs(split, tasks=[task])
            videos, copied = dict(small.iter_videos(split)), list[Pair]()
            for _ in range(copies // _SHARD_COPIES):
                made = [{e.episode_id: _shifted(e, rng) for e in episodes} for _ in range(_SHARD_COPIES)]
                index = writer.next_index("episodes", split)
                writer.add_file(encode_episodes(split, index, [e for copy in made for e in copy.values()]))
                if videos:
                    clips = {e.episode_id: videos[source] for copy in made for source, e in copy.items()}
                    writer.add_file(encode_videos(split, index, clips))
                copied += [_moved(pair, copy, rng) for copy in made for pair in pairs]
            batches["pairs"].append((split, copied))
            batches["few"].append((split, copied[: len(pairs)]))
        for name, labelled in batches.items():
            writer.add_labels(name, small.manifest.label_sets["pairs"], labelled)
        writer.commit()


def _shifted(episode: Episode, rng: np.random.Generator) -> Episode:
    shift = 1e-3 * rng.standard_normal(episode.observations.shape[1], np.float32)
    return replace(episode, observations=episode.observations + shift, episode_id="")


def _moved(pair: Pair, copy: dict[str, Episode], rng: np.random.Generator) -> Pair:
    a, b = copy[pair.episode_a], copy[pair.episode_b]
    start_a, start_b = (int(rng.integers(len(episode) - pair.length + 1)) for episode in (a, b))
    return replace(pair, episode_a=a.episode_id, start_a=start_a, episode_b=b.episode_id, start_b=start_b, pair_id="")


def _measured(work: Callable[[Path], object], gb: float | None) -> dict[str, float]:
    """``resident_mb`` is the kernel's own record of the peak, which counts the pages of mapped files."""
    with tempfile.TemporaryDirectory(dir=".") as folder, data_cards.memory_budget(gb):
        began, processor = time.perf_counter(), time.process_time()
        work(Path(folder))
        seconds, processor = time.perf_counter() - began, time.process_time() - processor
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return {"seconds": seconds, "processor_seconds": processor, "resident_mb": int(peak) * 1024 / 1e6}


def _trained(settings: Any, gb: float | None) -> dict[str, float]:
    """Imports are left out of the time, where they would hide a difference."""
    import trainer.policies.training

    if "language_model" in type(settings).model_fields:
        trainer.core.pretrained.embed_sentences(["loaded"], settings.language_model)
    return _measured(lambda folder: trainer.train(settings, folder / "run"), gb)


def states(gb: float | None) -> dict[str, float]:
    return _trained(trainer.ReCouPLeSettings(data=STATES, steps=1000, device="cpu"), gb)


def policy(gb: float | None) -> dict[str, float]:
    steps = {"cloning_steps": 500, "reward_steps": 100, "steps": 500}
    return _trained(trainer.PIQLSettings(data=STATES, labels="pairs", eval_episodes=0, device="cpu", **steps), gb)


def frames(gb: float | None) -> dict[str, float]:
    """100 updates draw on every episode. ``decoded_gb`` is what they keep."""
    import torch

    from trainer.core.steps import Segments, Steps

    facts = _trained(trainer.BTMultiSettings(data=FRAMES, steps=100, eval_labels="few", device="cpu"), gb)
    dataset = data_cards.open_dataset(FRAMES)
    seen = Segments(dataset.pairs(), Steps(dataset.episodes(arrays=()), torch.device("cpu"))).framed_rows()
    return facts | {"decoded_gb": len(seen) * 128 * 128 * 3 / 1e9}


def export(gb: float | None) -> dict[str, float]:
    """0.9 GB."""
    return _measured(lambda folder: data_cards.export_pairs(STATES, folder / "pairs.npz", tasks=["pick-place"]), gb)


def score(gb: float | None) -> dict[str, float]:
    run = os.fspath(STATES) + "-run"
    trainer.train(trainer.BTMultiSettings(data=f"{STATES}-seed", steps=1, device="cpu"), run, resume=True)
    return _measured(lambda folder: trainer.score_episodes(run, data=STATES, out=folder / "scores.csv"), gb)
