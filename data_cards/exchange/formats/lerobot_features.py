"""A LeRobot dataset's features: which are actions, states, cameras and outcomes, and how each is read."""

import io
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import av
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from data_cards.base.errors import PrefkitError
from data_cards.base.files import refuse_lfs_pointer
from data_cards.exchange.formats.archive import Array
from data_cards.store.video import copy_packets, iter_frames

_ACTIONS = ("action", "actions", r"actions?[./].+", r"actions?_\w+|\w+_actions?")
"""The first of these that any name matches gives the actions, or their parts."""
_STATES = (
    r"(observation|obs\b|state|agent_pos|environment_state|robot_state|proprio|qpos|qvel).*"
    r"|(joint|gripper|cartesian)_(position|velocity)"
)
"""LeRobot's own names, and those that ``lerobot-eval`` and openpi write."""
_REWARDS = ("next.reward", "reward", "rewards")
_SUCCESSES = ("next.success", "success", "is_success", "is_episode_successful")
_BOOKKEEPING = ("episode_index", "frame_index", "timestamp", "task_index", "index", "next.done")
_MATRIX_NUMBERS = 24 * 24
"""An array of two or more dimensions with this many numbers is a picture or a point cloud, and no state."""


class Features:
    """Found from what ``info.json`` declares and from the table's first row, as the two often differ."""

    def __init__(self, declared: Mapping[str, Mapping[str, Any]], row: Mapping[str, Any]) -> None:
        self._declared, names = declared, [*{**declared, **row}]
        self._arrays = {name: np.asarray(row[name], dtype=object) for name in names if name in row}
        kinds = {name: feature["dtype"] for name, feature in declared.items() if not _is_depth(feature)}
        self.videos = [name for name in kinds if kinds[name] == "video"]
        self.images = [name for name in kinds if name in row and _is_camera(kinds[name], row[name])]
        numeric = [
            name
            for name, array in self._arrays.items()
            if array.size
            and isinstance(array.flat[0], int | float)
            and (array.ndim < 2 or array.size < _MATRIX_NUMBERS)
            and not _is_depth(declared.get(name, {}))
        ]
        # These two are read even from a table that lacks them, which is then refused.
        usable = [n for n in names if n in numeric or (n in ("action", "observation.state") and n in declared)]
        self.states = [name for name in usable if re.fullmatch(_STATES, name)]
        others = [name for name in usable if name not in self.states]
        self.actions = next(filter(None, ([name for name in others if re.fullmatch(p, name)] for p in _ACTIONS)), [])
        scalars = [name for name in numeric if self._arrays[name].size == 1]
        self.reward, self.success = (next((n for n in kind if n in scalars), "") for kind in (_REWARDS, _SUCCESSES))
        self.endings = ["next.done", "next.truncated"] if {"next.done", "next.truncated"} <= set(scalars) else []
        self.numbers = [*self.actions, *self.states, *filter(None, (self.reward, self.success)), *self.endings]
        self.bookkeeping = [name for name in _BOOKKEEPING[:4] if name in row]
        self.unread = set(names) - {*self.numbers, *self.videos, *self.images, *_BOOKKEEPING}

    def column_names(self, name: str) -> list[str]:
        return _flat_names(self._declared.get(name, {}).get("names"))

    def action_names(self) -> list[str]:
        if len(self.actions) == 1:
            return self.column_names(self.actions[0])
        names = []
        for part in self.actions:
            width, given = self._arrays[part].size, self.column_names(part)
            short = re.sub(r"^actions?[./_]", "", part)
            names += [f"{short}.{column}" for column in (given if len(given) == width else range(width))]
        return names


def numbers(table: pa.Table, name: str) -> Array:
    """A column as (rows, width), in which integers stay integers. A missing number is NaN."""
    values = table[name].combine_chunks()
    values = getattr(values, "storage", values)  # The datasets library wraps matrices in types of its own.
    while hasattr(values, "value_lengths"):
        if values.null_count or len(values.value_lengths().unique()) > 1:
            raise ValueError(f"the rows of {name} differ in length")
        values = values.flatten()
    array = values.to_numpy(zero_copy_only=False)
    return array.astype(np.int64 if array.dtype.kind in "biu" else np.float64).reshape(len(table), -1)


def _is_depth(feature: Mapping[str, Any]) -> bool:
    info = {**(feature.get("video_info") or {}), **(feature.get("info") or {})}
    deep = re.match(r"gray(1\d|f)", str(info.get("video.pix_fmt")))
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map") or deep)


def _is_camera(kind: str, cell: Any) -> bool:
    if kind == "image":
        encoded = cell["bytes"] if isinstance(cell, dict) else None
        return not (encoded and _deep(Image.open(io.BytesIO(encoded))))
    shape = np.shape(cell) if kind == "uint8" else ()
    return len(shape) == 3 and 3 in (shape[0], shape[2]) and int(np.prod(shape)) >= _MATRIX_NUMBERS


def _flat_names(given: Any) -> list[str]:
    """From a list, from lists inside a list or a mapping, or from a mapping of each name to its column."""
    if isinstance(given, Mapping):
        columns = all(isinstance(value, int) for value in given.values())
        given = sorted(given, key=given.__getitem__) if columns else list(given.values())
    if isinstance(given, list):
        return [name for item in given for name in _flat_names(item)]
    return [] if given is None else [str(given)]


_CONTAINERS = {"format_whitelist": "mov,matroska"}
"""FFmpeg would also open a playlist, which can name any file."""


def frame_times(file: Path) -> Array:
    """When each frame is shown, in seconds and in order. Nothing is decoded."""
    with av.open(file, options=_CONTAINERS) as container:
        stream = container.streams.video[0]
        ticks = [packet.pts for packet in container.demux(stream) if packet.size and not packet.is_discard]
        return np.sort(np.array(ticks, dtype=np.int64)) * float(stream.time_base or 0)


def video_frames(file: Path, times: Array) -> Iterator[NDArray[np.uint8]]:
    """The RGB frames at ``times``, which are among the file's :func:`frame_times`."""
    with av.open(file, options=_CONTAINERS) as container:
        unit, frame = float(container.streams.video[0].time_base or 0), None
        for tick in np.rint(times / unit).astype(np.int64).tolist():
            if frame is None or frame.pts > tick:
                frames, frame = _frames_from(container, tick), None
            if frame is None or frame.pts < tick:
                frame = next((later for later in frames if (later.pts or 0) >= tick), None)
            if frame is None or frame.pts != tick:
                raise ValueError(f"its frame at {tick * unit:.3f} s does not decode")
            yield np.asarray(frame.to_ndarray(format="rgb24"), dtype=np.uint8)


def kept_video(file: Path, times: Array, fps: float, longest: int | None) -> bytes | None:
    """Those frames as an MP4 of the file's own packets, if they are a run from a keyframe with no side too long."""
    with av.open(file, options=_CONTAINERS) as container:
        stream = container.streams.video[0]
        if longest and max(stream.width, stream.height) > longest:
            return None
        ticks = np.rint(times / float(stream.time_base or 0)).astype(np.int64).tolist()
        container.seek(max(ticks[0], 0), stream=stream)
        later = itertools.dropwhile(lambda packet: (packet.pts or 0) < ticks[0], container.demux(stream))
        packets = [packet for packet in itertools.islice(later, len(ticks)) if packet.size]
        if sorted(packet.pts or 0 for packet in packets) != ticks or not packets[0].is_keyframe:
            return None
        video = copy_packets(stream, packets, fps)
    # A keyframe may yet rest on what came before it, such as new settings of the codec.
    return video if video and np.array_equal(next(iter_frames(video)), next(video_frames(file, times))) else None


def _frames_from(container: av.container.InputContainer, tick: int) -> Iterator[av.VideoFrame]:
    """Frames from ``tick`` or before. Those just before a keyframe may depend on the keyframe before it."""
    stream = container.streams.video[0]
    for place in (tick, tick - int(1 / (stream.time_base or 1)), 0):
        container.seek(max(place, 0), stream=stream)
        frames = container.decode(stream)
        if (first := next(frames, None)) is not None and (first.pts or 0) <= tick:
            return itertools.chain([first], frames)
    return iter(())


def cell_frame(cell: Any, root: Path) -> NDArray[np.uint8]:
    """One row's RGB frame, from an encoded image, the path of one under ``root``, or an array of pixels."""
    if not isinstance(cell, dict):
        pixels = np.array(cell, dtype=np.uint8)
        return pixels if pixels.shape[2] == 3 else np.moveaxis(pixels, 0, 2)
    with Image.open(io.BytesIO(cell["bytes"]) if cell["bytes"] else _image_file(cell["path"], root)) as image:
        if _deep(image):
            raise PrefkitError(f"A camera of {root} holds depth, not colour. Name the others with --cameras.")
        return np.asarray(image.convert("RGB"))


def inside(root: Path, name: str) -> Path:
    """The file that a dataset names, unless it is somewhere else."""
    if (relative := PurePosixPath(name)).is_absolute() or ".." in relative.parts:
        raise PrefkitError(f"{root} names the file {relative}, which is outside the dataset.")
    return root / relative


def _image_file(name: str, root: Path) -> Path:
    """LeRobot records where ``images/`` was on the recording machine."""
    if name.startswith("/") and "/images/" in name:
        name = name[name.rindex("/images/") + 1 :]
    refuse_lfs_pointer(file := inside(root, name))
    return file


def _deep(image: Image.Image) -> bool:
    """Whether it has one channel of more than 8 bits."""
    return image.mode.startswith(("I", "F"))
