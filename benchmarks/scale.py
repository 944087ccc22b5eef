"""What a shard costs a worker and the driver, and so what a million pairs cost. Writes benchmarks/results/scale.json.

python benchmarks/scale.py

A worker makes one real training shard. The driver then makes two datasets, of different sizes, from jittered copies of
it: the difference between them, for each shard, leaves out what a dataset costs however small it is.
"""

import json
import logging
import multiprocessing
import os
import pickle
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import datagen
from data_cards.format.schema import Shard, encode_episodes, encode_videos, table_to_episodes
from data_cards.store.writer import DatasetWriter
from datagen.cluster import choose_pool
from datagen.workers import Job, Pool, WorkerPool

SIZES = (1, 4)
"""Of the two datasets, as multiples of the default."""
RECEIVED = 200


def metaworld(size: float, **more: Any) -> Callable[..., Any]:
    sizes = {"episodes": int(270 * size), "pairs": int(4000 * size), "eval_episodes": 2, "eval_pairs": 1}
    settings = datagen.MetaWorldSettings(tasks="pick-place", reasons="softmax", **sizes, **more)
    return partial(datagen.generate_metaworld, settings)


def maniskill(size: float, **more: Any) -> Callable[..., Any]:
    settings = datagen.ManiSkillSettings(tasks="pick", pairs=int(500 * size), eval_pairs=1, **more)
    return partial(datagen.generate_maniskill, settings)


def gym(size: float) -> Callable[..., Any]:
    sizes = {"episodes": int(200 * size), "pairs": int(2000 * size), "eval_episodes": 2, "eval_pairs": 1}
    return partial(datagen.generate_gym, datagen.GymSettings(env_id="Pendulum-v1", **sizes))


CASES: dict[str, Callable[[float], Callable[..., Any]]] = {
    "Meta-World": metaworld,
    "With `--no-values`": partial(metaworld, values=False),
    "ManiSkill": maniskill,
    "With `--obs state`": partial(maniskill, obs="state"),
    "Gymnasium": gym,
}


def timed(job: Job[Shard]) -> tuple[Shard, float]:
    began = time.process_time()
    return job.function(*job.arguments), time.process_time() - began


def copy_of(shard: Shard, index: int) -> Shard:
    """With other ids and values, so that the audit meets no episode twice."""
    rng = np.random.default_rng(index)
    episodes, *cameras = (pq.read_table(pa.BufferReader(file.content), use_threads=False) for file in shard.files)
    copies = [
        replace(
            episode,
            seed=episode.seed + index,
            observations=episode.observations + rng.normal(0, 1e-4, episode.observations.shape).astype(np.float32),
            episode_id="",
        )
        for episode in table_to_episodes(episodes)
    ]
    files = [encode_episodes("train", index, copies)]
    for file, table in zip(shard.files[1:], cameras, strict=True):
        videos = {copy.episode_id: video["bytes"].as_py() for copy, video in zip(copies, table["video"], strict=True)}
        files.append(encode_videos("train", index, videos, file.path.partition("/")[0]))
    return Shard(files, shard.counts)


@dataclass
class Sample:
    """The real work behind a case."""

    job: Job[Shard]
    shard: Shard
    seconds: float
    validation: Shard


class Replay(Pool):
    """Hands the driver copies of a real shard, which it first has a worker make, and times what the driver does."""

    shares_disk = True

    def __init__(self, sample: Sample | None = None) -> None:
        self.sample, self.costs, self.left_at = sample, Counter[str](), 0.0

    def __exit__(self, *exception: object) -> None:
        self.left_at = time.process_time()

    def map(self, jobs: Sequence[Job[Any]]) -> list[Any]:
        return [job.function(*job.arguments) for job in jobs]

    def run(self, jobs: Sequence[Job[Any]]) -> Iterator[tuple[Job[Any], Any]]:
        (validation,), train = ([job for job in jobs if split in job.name] for split in ("validation", "train"))
        if self.sample is None:
            with WorkerPool(1) as pool:  # The validation shard pays for the worker's imports.
                first, second = pool.map([Job(job.name, timed, (job,)) for job in (validation, train[0])])
            self.sample = Sample(train[0], *second, first[0])
        yield validation, self.sample.validation
        for index, job in enumerate(train):
            shard, began = copy_of(self.sample.shard, index), time.process_time()
            yield job, shard
            self.costs.update(writing=time.process_time() - began, shards=1)


def drive(case: str, size: float, pool: Replay) -> Counter[str]:
    """What the driver spends on one dataset."""
    commit = DatasetWriter.commit

    def timed_commit(writer: DatasetWriter) -> Any:
        began = time.process_time()
        dataset = commit(writer)
        pool.costs.update(labels=began - pool.left_at, audit=time.process_time() - began)
        return dataset

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("datagen.generate.choose_pool", lambda *_: pool),
        mock.patch.object(DatasetWriter, "commit", timed_commit),
    ):
        files = (dataset := CASES[case](size)(folder)).manifest.files
    pool.costs.update(
        pairs=sum(files[path].rows for path in dataset.manifest.shards("pairs", "train")),
        stored=sum(file.size for path, file in files.items() if "/train-" in path),
    )
    return pool.costs


def measure(case: str) -> tuple[Sample, dict[str, float]]:
    drive(case, 0.2, first := Replay())  # This also does the driver's imports.
    assert first.sample is not None
    costs = []
    for size in SIZES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
            costs.append(fresh.submit(drive, case, size, Replay(first.sample)).result())
    small, large = costs
    each = {key: (large[key] - small[key]) / (large["shards"] - small["shards"]) for key in large if key != "shards"}
    # The copies' jitter makes them compress worse, so episodes and videos count as the real shard has them.
    sent, copy = (
        sum(len(file.content) for file in s.files) for s in (first.sample.shard, copy_of(first.sample.shard, 0))
    )
    each["stored"] += sent - copy
    return first.sample, each | {"worker": first.sample.seconds, "sent": sent}


def receiving(samples: dict[str, Sample]) -> dict[str, float]:
    """The driver's seconds to send a shard's job through Ray, and to get the shard back."""
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # The latter: loopback.
    import ray

    node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 200_000_000, "_node_ip_address": "127.0.0.1"}
    ray.init("local", **node, include_dashboard=False, logging_level=logging.ERROR)
    found = {}
    try:
        with choose_pool("ray", None, None) as pool:
            for case, sample in samples.items():
                arguments = pool.share(pickle.dumps(sample.shard)), *sample.job.arguments
                jobs = [Job(str(n), lambda content, *_: pickle.loads(content), arguments) for n in range(RECEIVED)]
                pool.map(jobs[:2])
                began = time.process_time()
                deque(pool.run(jobs), maxlen=0)
                found[case] = (time.process_time() - began) / RECEIVED
    finally:
        ray.shutdown()
    return found


def main() -> None:
    measured = {case: measure(case) for case in CASES}
    received = receiving({case: sample for case, (sample, _) in measured.items()})
    results = {
        case: {key: float(f"{value:.4g}") for key, value in (costs | {"receiving": received[case]}).items()}
        for case, (_, costs) in measured.items()
    }
    (Path(__file__).parent / "results/scale.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    import scale  # Under a name by which a worker can import it too.

    scale.main()
