"""A Meta-World step beside EnvPool's, and reading frames beside LeRobot's loader. Run it with ``make bench-peers``.

Both peers need NumPy 2, so their side is this file, run by the Python of ``$PEERS_VENV``.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

import numpy as np

TASKS = {"door-open": "DoorOpen", "pick-place": "PickPlace", "button-press": "ButtonPress", "hammer": "Hammer"}
EPISODES, LENGTH, FRAMES = 4, 499, 300
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (EPISODES, LENGTH, 4)).astype(np.float32)


def peer(name: str, *arguments: int) -> dict[str, float]:
    command = [Path(os.environ["PEERS_VENV"], "bin", "python"), __file__, name, *map(str, arguments)]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    return json.loads(printed.stdout.splitlines()[-1])


def _stepped(envs: list, actions: np.ndarray) -> dict[str, float]:
    """Resets are not timed."""
    seconds = 0.0
    for env in envs:
        for episode in actions:
            env.reset()
            began = time.perf_counter()
            for action in episode:
                env.step(action)
            seconds += time.perf_counter() - began
    return {"seconds": seconds / (len(envs) * EPISODES * LENGTH)}


def steps() -> dict[str, float]:
    from datagen import MetaWorldEnv

    return _stepped([MetaWorldEnv(task, horizon=500) for task in TASKS], ACTIONS)


def envpool() -> dict[str, float]:
    """Eight environments a call, on one thread, which spreads the cost of calling it from Python."""
    import envpool

    envs = [envpool.make_gymnasium(f"MetaWorld/{name}-v3", num_envs=8, num_threads=1) for name in TASKS.values()]
    return {"seconds": _stepped(envs, ACTIONS[:, :, None].repeat(8, axis=2))["seconds"] / 8}


def _rows(count: int, in_order: bool) -> list[int]:
    return list(range(FRAMES)) if in_order else np.random.default_rng(0).integers(count, size=FRAMES).tolist()


def frames(in_order: bool) -> dict[str, float]:
    """Full-size RGB frames of the first camera, as training reads them from an import of the same dataset."""
    from data_cards import import_source
    from data_cards.store.video import frame_count, iter_frames

    dataset = import_source(os.environ["LEROBOT_DIR"], "data/peers", overwrite=True)
    videos = [video for split in dataset.splits for _, video in dataset.iter_videos(split)]
    places = [(video, step) for video in videos for step in range(frame_count(video))]
    wanted = [places[row] for row in _rows(len(places), in_order)]
    began = time.perf_counter()
    if in_order:
        for video in dict(wanted):
            deque(iter_frames(video, [step for own, step in wanted if own is video]), maxlen=0)
    else:
        for video, step in wanted:
            next(iter_frames(video, [step]))
    return {"seconds": (time.perf_counter() - began) / FRAMES}


def lerobot(in_order: str) -> dict[str, float]:
    """``LeRobotDataset[row]`` with TorchCodec, which needs FFmpeg's libraries. Use a dataset of one camera."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    if not (root := Path("data/lerobot").resolve()).exists():
        shutil.copytree(os.environ["LEROBOT_DIR"], root)
        if json.loads((root / "meta/info.json").read_text())["codebase_version"] != "v3.0":
            convert = [sys.executable, "-m", "lerobot.scripts.convert_dataset_v21_to_v30", "--push-to-hub=false"]
            subprocess.run([*convert, "--repo-id=local/peers", f"--root={root}"], check=True)
    dataset = LeRobotDataset("local/peers", root, video_backend="torchcodec")
    dataset[0]
    began = time.perf_counter()
    for row in _rows(len(dataset), bool(int(in_order))):
        dataset[row]
    return {"seconds": (time.perf_counter() - began) / FRAMES}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
