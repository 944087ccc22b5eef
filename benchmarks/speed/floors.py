"""Whole commands, and the work that no way of writing them could leave out. Both sides include starting Python."""

import os
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

GENERATE = "pref-gen metaworld --tasks door-open --behavior heterogeneous --no-values"
DATA, RUN = "data/door-open", "runs/door-open"


def prepare() -> dict[str, float]:
    if not Path(RUN).exists():
        command(f"{GENERATE} --out {DATA}")
        command(f"pref-train bt --data {DATA} --steps 1 --out {RUN}")
    return {}


def command(line: str) -> dict[str, float]:
    """``OUT`` is a name that is free, and ``SOURCE`` the folder in ``$LEROBOT_DIR``."""
    names = {"OUT": lambda: f"out/{time.time_ns()}", "SOURCE": _source}
    program, *words = (names[word]() if word in names else word for word in shlex.split(line))
    began, before = time.perf_counter(), sum(os.times()[2:4])
    subprocess.run([Path(sys.executable).with_name(program), *words], check=True)
    return {"seconds": time.perf_counter() - began, "processor_seconds": sum(os.times()[2:4]) - before}


def floor(name: str) -> dict[str, float]:
    return command(shlex.join(["python", __file__, name]))


def _source() -> str:
    return os.environ.get("LEROBOT_DIR") or sys.exit("Set LEROBOT_DIR to the full path of a LeRobot dataset.")


def decoding() -> None:
    """Every frame of the source's videos, a file to a core. None is converted to RGB."""
    import av

    def decode(file: Path) -> int:
        with av.open(file) as container:
            container.streams.video[0].codec_context.thread_count = 1
            return sum(1 for _ in container.decode(video=0))

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        print(sum(threads.map(decode, Path(_source()).glob("videos/**/*.mp4"))), "frames")


def arithmetic() -> None:
    """Loading torch, reading the steps, and a pass over them by layers of the run's own shapes."""
    import pyarrow.parquet as pq
    import torch
    from safetensors.torch import load_file

    shards = (pq.ParquetFile(file).read(["observations", "actions"]) for file in Path(DATA).glob("episodes/*"))
    layers = [weight for weight in load_file(f"{RUN}/model.safetensors").values() if weight.ndim == 2]
    for steps in (len(shard["actions"].combine_chunks().values) for shard in shards):
        for weight in layers:
            (torch.ones(steps, weight.shape[1]) @ weight.T).relu_()


def physics() -> None:
    """``mj_step`` for each stored step, on one core. Finding the policies is no part of it."""
    import mujoco
    import numpy as np

    from data_cards import open_dataset
    from datagen.metaworld.env import MetaWorldEnv

    dataset, sim = open_dataset(DATA), (env := MetaWorldEnv("door-open")).sim
    for episode in (episode for split in dataset.splits for episode in dataset.iter_episodes(split, arrays=())):
        env.reset(seed=episode.seed)
        for action in episode.actions:
            target = np.clip(sim.data.mocap_pos + action[:3] * sim.action_scale, sim.mocap_low, sim.mocap_high)
            sim.data.mocap_pos[:], sim.data.ctrl[:] = target, (action[3], -action[3])
            mujoco.mj_step(sim.model, sim.data, sim.frame_skip)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
