"""Writers of small files in other libraries' layouts. A frame's colour says which episode and step it shows."""

import io
import json
from fractions import Fraction

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

SENTENCES = ["Lift the cup.", "Lift the cup!"]


def length(number):
    return 6 + 2 * (number % 4)


def states(number, width=2):
    """With the one after the last action."""
    return 100.0 * number + np.arange(length(number) + 1)[:, None] + np.arange(width) / 8


def actions(number):
    return -states(number)[:-1] / 1000


def rewards(number):
    return np.arange(length(number)) / 10 + number


def frames(number):
    steps = np.arange(length(number) + 1)
    colors = np.c_[20 + 15 * steps, np.full_like(steps, 30 + 17 * (number % 12)), np.full_like(steps, 128)]
    pixels = np.tile(colors[:, None, None].astype(np.uint8), (1, 32, 48, 1))
    pixels[:, 16:, :, 2] = 40
    return pixels


def encoded(frame, kind):
    Image.fromarray(frame).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def write_video(path, pixels, fps=30):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=Fraction(fps), options={"crf": "12", "g": "5"})
        stream.height, stream.width = pixels.shape[1:3]
        for frame in pixels:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)


def lerobot(folder, version, count=12):
    """One camera is a video, and the other is in the table."""
    shared, top = version == "v3.0", "observation.images.top"
    features = {
        "action": {"dtype": "float32", "shape": [2], "names": {"motors": ["lift.pos", "grip.pos"]}},
        "observation.state": {"dtype": "float32", "shape": [2], "names": ["lift", "grip"]},
        top: {"dtype": "video", "shape": [32, 48, 3]},
        "observation.images.Wrist_Cam": {"dtype": "image", "shape": [32, 48, 3]},
        **{
            name: {"dtype": "float32", "shape": [1]} for name in ("next.reward", "episode_index", "frame_index", "note")
        },
    }
    place = "chunk-{chunk_index:03d}/file-{file_index:03d}" if shared else "episode_{episode_index:06d}"
    info = {"codebase_version": version, "fps": 30, "features": features, "chunks_size": 1000}
    info |= {"data_path": f"data/{place}.parquet", "video_path": f"videos/{{video_key}}/{place}.mp4"}
    (folder / "meta").mkdir(parents=True)
    (folder / "meta/info.json").write_text(json.dumps(info))
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    listed = []
    groups = [range(first, min(first + 8, count)) for first in range(0, count, 8)] if shared else np.c_[:count].tolist()
    for index, group in enumerate(groups):
        name, rows = place.format(chunk_index=0, file_index=index, episode_index=index), []
        for number in group:
            listed.append({"episode_index": number, "tasks": [SENTENCES[number % 2]], "length": length(number)})
            for prefix in ("data", f"videos/{top}") if shared else ():
                times = {"from_timestamp": len(rows) / 30 - 1e-6, "to_timestamp": (len(rows) + length(number)) / 30}
                listed[-1] |= {f"{prefix}/{k}": v for k, v in ({"chunk_index": 0, "file_index": index} | times).items()}
            for step in range(length(number)):
                rows.append({"episode_index": number, "frame_index": step, "next.reward": rewards(number)[step]})
                rows[-1] |= {"action": actions(number)[step], "observation.state": states(number)[step]}
                rows[-1]["observation.images.Wrist_Cam"] = {"bytes": encoded(frames(number)[step], "PNG")}
        write_table(folder / f"data/{name}.parquet", rows)
        write_video(folder / f"videos/{top}/{name}.mp4", np.concatenate([frames(number)[:-1] for number in group]))
    if shared:
        write_table(folder / "meta/episodes/chunk-000/file-000.parquet", listed)
    else:
        (folder / "meta/episodes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in listed))
    return folder


def robomimic(path, count=12):
    with h5py.File(path, "w") as file:
        for number in range(count):
            group = file.create_group(f"data/demo_{number}")
            for name, rows in (("obs", slice(-1)), ("next_obs", slice(1, None))):
                group[f"{name}/object"], group[f"{name}/top"] = states(number)[rows], frames(number)[rows]
            group["actions"], group["rewards"] = actions(number), rewards(number)
        file["data"].attrs["env_args"] = json.dumps({"env_name": "Lift", "env_kwargs": {"control_freq": 30}})
        file["mask/valid"] = np.array([b"demo_10", b"demo_2", b"demo_3"])
    return path


def minari(folder, count=12, space=None):
    (folder / "data").mkdir(parents=True)
    space = json.dumps(space or {"type": "Box", "low": [-2, -2], "high": [2, float("inf")]})
    metadata = {"data_format": "hdf5", "action_space": space, "dataset_id": "lift/mixed-v0"}
    (folder / "data/metadata.json").write_text(json.dumps(metadata))
    with h5py.File(folder / "data/main_data.hdf5", "w") as file:
        for number in range(count):
            group, steps = file.create_group(f"episode_{number}"), length(number)
            group["observations/arm"], group["actions"], group["rewards"] = (
                states(number),
                actions(number),
                rewards(number),
            )
            pictures = group.create_dataset("observations/top", (steps + 1,), h5py.vlen_dtype(np.uint8))
            for step, frame in enumerate(frames(number)):
                pictures[step] = np.frombuffer(encoded(frame, "PNG"), np.uint8)
            group["terminations"] = np.arange(steps) == (steps - 1 if number % 2 else -1)
            group["infos/success"] = np.arange(steps + 1) >= 8
            group.attrs["seed"] = 50 + number
    return folder
