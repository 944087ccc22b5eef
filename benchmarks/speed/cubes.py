"""Planned and stored ManiSkill episodes in which a Panda picks up a cube. Start-up is left out on both sides."""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import numpy as np

from data_cards.base.files import write_atomically
from datagen import ManiSkillSettings
from datagen.maniskill.shards import PAIRS_PER_SHARD, RenderPlan, make_shard, plan_shards
from datagen.maniskill.vulkan import find_driver

SIZE = 128


def stock(obs_mode: str) -> dict[str, float]:
    """ManiSkill's own script. A run of one episode measures its start-up, which a longer run then loses."""
    find_driver().activate()
    from mani_skill.examples.motionplanning.panda import run

    def timed(episodes: int) -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as folder:
            sys.argv = [*f"run -e PickCube-v1 -b cpu --obs-mode {obs_mode} -n {episodes} --record-dir".split(), folder]
            began = time.perf_counter()
            stored = Path(run._main(run.parse_args())).with_suffix(".json")
            seconds = time.perf_counter() - began
            return seconds, fmean(episode["elapsed_steps"] for episode in json.loads(stored.read_text())["episodes"])

    timed(1)
    count = 5 if obs_mode == "rgb" else 30
    (short, _), (long, steps) = timed(1), timed(1 + count)
    return {"seconds": (long - short) / count, "steps": steps}


def ours(obs_mode: str) -> dict[str, float]:
    """A worker's whole shard, with its fresh scene, and the writing of its files."""
    camera = RenderPlan(find_driver(), SIZE, "simplified") if obs_mode == "rgb" else None
    warm_up, plan = plan_shards(ManiSkillSettings(tasks="pick", pairs=PAIRS_PER_SHARD, eval_pairs=1), camera)
    make_shard(warm_up)
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        files = make_shard(plan).files
        for file in files:
            write_atomically(Path(folder, file.path), file.content)
        seconds = time.perf_counter() - began
        import pyarrow.parquet as pq

        states = pq.read_table(Path(folder, files[0].path))["sim_states"].to_pylist()
    facts = {"seconds": seconds / len(states), "steps": fmean(len(episode) - 1 for episode in states)}
    return facts | {"psnr_db": _psnr(camera, np.array(states[0], dtype=np.float32))} if camera else facts


def _psnr(camera: RenderPlan, states: np.ndarray) -> float:
    from datagen.maniskill.rendering import shared_renderer

    simple, full = (shared_renderer(camera.driver, SIZE, mesh).render(states, "red") for mesh in ("simplified", "full"))
    return float(10 * np.log10(255**2 / np.mean((simple.astype(float) - full) ** 2)))
