"""A LeRobot v2.1 dataset of a hand that reaches for a target. In some episodes it shakes for a stretch."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from data_cards import encode_video

FPS, SIZE, CAMERA, TASK = 30, 48, "observation.images.top", "Reach the green square."


def episode(rng: np.random.Generator, spoiled: bool) -> tuple[dict[str, np.ndarray], np.ndarray, slice]:
    """Its columns, its frames, and a stretch of two seconds, in which the hand shakes if it is ``spoiled``."""
    steps, (hand, target) = int(rng.integers(200, 260)), rng.uniform(0.15, 0.85, (2, 2))
    stretch = slice(first := int(rng.integers(20, steps - 80)), first + 2 * FPS)
    moves = (target - hand) / steps * 50 + rng.normal(0, 0.05, (steps, 2))
    if spoiled:
        moves[stretch] += rng.normal(0, 0.6, (2 * FPS, 2))
    places = (hand + moves.cumsum(0) / 50).clip(0.1, 0.9)
    frames = np.full((steps, SIZE, SIZE, 3), 200, np.uint8)
    for frame, place in zip(frames, places, strict=True):
        for (x, y), color in ((target, (0, 160, 0)), (place, (200, 0, 0))):
            frame[int(y * SIZE) - 3 : int(y * SIZE) + 3, int(x * SIZE) - 3 : int(x * SIZE) + 3] = color
    states = np.c_[places, np.tile(target, (steps, 1))]
    return {"observation.state": states.astype(np.float32), "action": moves.astype(np.float32)}, frames, stretch


def write(folder: Path, count: int, seed: int) -> dict[int, tuple[bool, slice]]:
    """Gives whether each episode is spoiled, as two in five are, and its stretch."""
    rng, planted, listed, stats, first = np.random.default_rng(seed), {}, [], [], 0
    for place in ("meta", "data/chunk-000", f"videos/chunk-000/{CAMERA}"):
        (folder / place).mkdir(parents=True)
    for number in range(count):
        columns, frames, stretch = episode(rng, spoiled := number % 5 in (1, 3))
        steps = np.arange(len(frames))
        columns |= {"timestamp": (steps / FPS).astype(np.float32), "frame_index": steps, "index": first + steps}
        columns |= {"episode_index": np.full_like(steps, number), "task_index": np.zeros_like(steps)}
        table = pa.table({name: list(rows) for name, rows in columns.items()})
        pq.write_table(table, folder / f"data/chunk-000/episode_{number:06d}.parquet")
        (folder / f"videos/chunk-000/{CAMERA}/episode_{number:06d}.mp4").write_bytes(encode_video(frames, fps=FPS))
        values = {name: rows.reshape(len(rows), -1) for name, rows in columns.items()}
        values[CAMERA] = frames[0].reshape(-1, 3, 1, 1) / 255
        kinds = ("min", "max", "mean", "std")
        own = {n: {k: getattr(v, k)(0).tolist() for k in kinds} | {"count": [len(steps)]} for n, v in values.items()}
        stats.append({"episode_index": number, "stats": own})
        listed.append({"episode_index": number, "tasks": [TASK], "length": len(steps)})
        planted[number], first = (spoiled, stretch), first + len(steps)
    features = {n: {"dtype": str(rows.dtype), "shape": [rows[0].size], "names": None} for n, rows in columns.items()}
    features[CAMERA] = {"dtype": "video", "shape": [SIZE, SIZE, 3], "names": ["height", "width", "channels"]}
    info = {"codebase_version": "v2.1", "robot_type": None, "fps": FPS, "chunks_size": 1000, "features": features}
    info |= {"total_episodes": count, "total_frames": first, "total_tasks": 1, "total_videos": count, "total_chunks": 1}
    info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    (folder / "meta/info.json").write_text(json.dumps(info | {"splits": {"train": f"0:{count}"}}))
    for name, rows in {"episodes": listed, "episodes_stats": stats, "tasks": [{"task_index": 0, "task": TASK}]}.items():
        (folder / f"meta/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return planted
