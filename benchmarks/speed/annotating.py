"""``pref-gen annotate --budget 100`` on 50 tasks with three label sets, from typing to the prompt."""

import compileall
import itertools
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import median

DATA = Path("data/fifty-tasks")


def prepare(tasks: int = 50) -> dict[str, float]:
    """Each task is a rescaled copy of one real one, of a third of the default size."""
    import annotators
    import data_cards
    import datagen

    if (DATA / "pairs_policy-regret").exists():
        return {}
    settings = datagen.MetaWorldSettings(tasks="push", episodes=90, eval_episodes=22, pairs=1300, eval_pairs=170)
    real = datagen.generate_metaworld(settings, f"{DATA}-seed")
    episodes, pairs = {split: [] for split in real.splits}, []
    for split, number in itertools.product(real.splits, range(tasks)):
        task, scale = f"push-{number}", 1 + number / 4096
        copies = {
            e.episode_id: replace(e, task=task, observations=e.observations * scale, episode_id="")
            for e in real.episodes(split)
        }
        episodes[split] += copies.values()
        for pair in real.pairs(split):
            a, b = copies[pair.episode_a].episode_id, copies[pair.episode_b].episode_id
            pairs.append(replace(pair, task=task, episode_a=a, episode_b=b, pair_id=""))
    described = {f"push-{number}": real.manifest.tasks["push"] for number in range(tasks)}
    data_cards.write_dataset(DATA, episodes, pairs, tasks=described)
    for name in ("regret", "policy-regret"):
        annotators.annotate(DATA, name, annotators.AnnotateSettings(teacher=name), overwrite=True)
    return {}


def annotate(times: int = 3) -> dict[str, float]:
    """The first label set after a download."""
    for package in ("annotators", "data_cards", "datagen"):  # As installing does.
        compileall.compile_dir(Path(find_spec(package).origin).parent, quiet=1)
    program, source, seconds = Path(sys.executable).with_name("pref-gen"), _copy(DATA, "source"), []
    subprocess.run([program, "card", source], check=True)  # The data may be left from an older prefkit.
    shutil.rmtree(source / ".prefkit")
    for _ in range(times):
        command = [program, "annotate", _copy(source, "copy"), "--name=few", "--teacher=oracle", "--budget=100"]
        began = time.perf_counter()
        subprocess.run(command, check=True)
        seconds.append(time.perf_counter() - began)
    return {"seconds": median(seconds)}


def _copy(folder: Path, name: str) -> Path:
    shutil.rmtree(copy := DATA.with_name(f"{DATA.name}-{name}"), ignore_errors=True)
    return shutil.copytree(folder, copy, copy_function=os.link)  # prefkit replaces files, and never writes into one.
