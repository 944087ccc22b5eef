"""A LeRobot camera's frames: in a video, where they are found by timestamp, or as images in the table."""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from data_cards.base.documents import refuse_lfs_pointer
from data_cards.base.errors import PrefkitError
from data_cards.exchange.formats.archive import Array

_CONTAINERS = {"format_whitelist": "mov,matroska"}
"""FFmpeg would also open a playlist, which can name any file."""


def frame_times(file: Path) -> Array:
    """When each frame is shown, in seconds and in order. Nothing is decoded."""
    with av.open(file, options=_CONTAINERS) as container:
        stream = container.streams.video[0]
        ticks = [packet.pts for packet in container.demux(stream) if packet.size and not packet.is_discard]
        return np.sort(np.array(ticks, dtype=np.int64)) * float(stream.time_base or 0)


def nearest(shown: Array, wanted: Array) -> Array:
    """For each time in ``wanted``, the nearest one in ``shown``, which increases."""
    return shown[np.searchsorted((shown[1:] + shown[:-1]) / 2, wanted)]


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


def _frames_from(container: av.container.InputContainer, tick: int) -> Iterator[av.VideoFrame]:
    """Frames from ``tick`` or before. Those just before a keyframe may depend on the keyframe before it."""
    stream = container.streams.video[0]
    for place in (tick, tick - int(1 / (stream.time_base or 1)), 0):
        container.seek(max(place, 0), stream=stream)
        frames = container.decode(stream)
        if (first := next(frames, None)) is not None and (first.pts or 0) <= tick:
            return itertools.chain([first], frames)
    return iter(())


def holds_depth(cell: Any) -> bool:
    """Whether an image in the table has one channel of more than 8 bits."""
    return isinstance(cell, dict) and bool(cell["bytes"]) and _deep(Image.open(io.BytesIO(cell["bytes"])))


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
    return image.mode.startswith(("I", "F"))
