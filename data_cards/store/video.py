"""Frames to MP4 bytes and back. Frame ``t`` of an episode's video is its observation ``t``."""

import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from numbers import Real

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from data_cards.base import limits
from data_cards.base.errors import PrefkitError

USUAL_FPS = 20
"""Where a dataset or its source names no frame rate."""


def encode_video(frames: NDArray[np.uint8], *, fps: float = USUAL_FPS) -> bytes:
    """Encode RGB frames (T, H, W, 3) as H.264 in yuv420p, which browsers play.

    The same frames give the same bytes. An odd side is stored one pixel longer, which ``decode_video`` crops again.
    """
    frames = np.asarray(frames)
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or not frames.size:
        raise PrefkitError(f"A video needs uint8 frames of shape (T, H, W, 3), not {frames.dtype} {frames.shape}.")
    return encode_frames(frames, fps=fps)


def encode_frames(frames: Iterable[NDArray[np.uint8]], *, fps: float, crf: int = 18) -> bytes:
    """:func:`encode_video`, for frames of one size that come one at a time. A higher ``crf`` gives a smaller file."""
    if (first := next(stream := iter(frames), None)) is None:
        raise PrefkitError("A video needs at least one frame.")
    if not (isinstance(fps, Real) and 0.01 <= fps <= limits.FPS):
        raise PrefkitError(f"fps should be a number from 0.01 to the limit of {limits.FPS}, not {fps!r}.")
    rate = Fraction(float(fps)).limit_denominator(1001)
    try:
        return _encode(itertools.chain([first], stream), first.shape, rate, crf)
    except av.FFmpegError as error:
        raise PrefkitError(f"H.264 cannot store frames of shape {first.shape} ({error}). Scale them down.") from None


def _encode(frames: Iterable[NDArray[np.uint8]], shape: tuple[int, ...], rate: Fraction, crf: int) -> bytes:
    height, width = shape[:2]
    padding = ((0, height % 2), (0, width % 2), (0, 0))
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        if odd := height % 2 or width % 2:
            container.metadata["comment"] = f"padded from {width}x{height}"
        stream = container.add_stream("libx264", rate=rate)
        stream.width, stream.height, stream.pix_fmt = width + width % 2, height + height % 2, "yuv420p"
        # Shards must be reproducible. x264's output depends on its thread count, and unless it is told to be
        # cpu-independent, its AVX-512 rate control depends on what the heap held before.
        stream.codec_context.thread_count = 1
        stream.options = {
            "crf": str(crf),
            "preset": "veryfast",
            "tune": "fastdecode",
            "x264-params": "cpu-independent=1",
        }
        converter = VideoReformatter()
        for index, pixels in enumerate(frames):
            even = np.pad(pixels, padding, mode="edge") if odd else pixels
            rgb = av.VideoFrame.from_ndarray(np.ascontiguousarray(even), format="rgb24")
            frame = converter.reformat(rgb, format="yuv420p", threads=1)
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()


def scaled(frame: NDArray[np.uint8], longest: int | None) -> NDArray[np.uint8]:
    """``frame``, made smaller if a side of it is longer than ``longest``."""
    if not longest or max(frame.shape[:2]) <= longest:
        return frame
    (picture := Image.fromarray(frame)).thumbnail((longest, longest))
    return np.asarray(picture)


def frame_size(video: bytes) -> str:
    height, width, _ = next(iter_frames(video)).shape
    return f"{width}x{height}"


def frame_count(video: bytes) -> int:
    with av.open(io.BytesIO(video), "r", format="mp4") as container:
        return sum(packet.size > 0 for packet in container.demux(container.streams.video[0]))


def video_problem(video: bytes, steps: int) -> str | None:
    """What keeps ``video`` from showing an episode of ``steps`` steps. Frames are counted, not decoded."""
    try:
        count = frame_count(video)
    except (av.FFmpegError, IndexError, TypeError):
        return "its video is not the bytes of an MP4"
    return None if count in (steps, steps + 1) else f"its video has {count} frames for {steps} steps"


def decode_video(video: bytes, steps: Sequence[int] | None = None) -> NDArray[np.uint8]:
    """Decode MP4 bytes to RGB frames (T, H, W, 3): all of them, or those at ``steps``, in order."""
    wanted = None if steps is None else sorted({int(step) for step in steps})
    frames = list(iter_frames(video, wanted))
    return np.stack(frames if steps is None else [frames[place] for place in np.searchsorted(wanted or [], steps)])


def iter_frames(video: bytes, steps: Sequence[int] | None = None) -> Iterator[NDArray[np.uint8]]:
    """The frames (H, W, 3) of :func:`decode_video` one at a time, for ``steps`` that increase."""
    if steps is not None and (not steps or steps[0] < 0):
        raise PrefkitError(f"Ask for one or more frames, counted from 0, not {list(steps)}.")
    count = given = 0
    try:
        with av.open(io.BytesIO(video), "r", format="mp4") as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_count = 1
            size = re.fullmatch(r"padded from (\d{1,5})x(\d{1,5})", container.metadata.get("comment", ""))
            converter = VideoReformatter()
            for count, frame in enumerate(container.decode(stream), start=1):
                if steps is None or count - 1 == steps[given]:
                    rgb = converter.reformat(frame, format="rgb24", threads=1)
                    width, height = map(int, size.groups()) if size else (frame.width, frame.height)
                    if {frame.width - width, frame.height - height} - {0, 1}:  # Rescaled since by another tool.
                        width, height = frame.width, frame.height
                    yield np.asarray(rgb.to_ndarray(), dtype=np.uint8)[:height, :width]
                    given += 1
                    if steps is not None and given == len(steps):
                        return
    except (av.FFmpegError, IndexError) as error:
        raise PrefkitError(f"A video cannot be decoded ({error}). Validate its dataset.") from error
    if steps is not None or not given:
        raise PrefkitError(
            f"A video ends after {count} frames, before frame {(steps or [0])[-1]}. Validate its dataset."
        )
