"""Frames to MP4 bytes and back. Frame ``t`` of an episode's video is its observation ``t``."""

import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from numbers import Real
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from data_cards.base import limits
from data_cards.base.errors import PrefkitError

USUAL_FPS = 20
"""Where a dataset or its source names no frame rate."""
_PLAYED = {("av1", "Main"), *(("h264", profile) for profile in ("Constrained Baseline", "Baseline", "Main", "High"))}
"""The codecs and profiles that browsers play, in yuv420p."""


def encode_video(frames: NDArray[np.uint8], *, fps: float = USUAL_FPS) -> bytes:
    """Encode RGB frames (T, H, W, 3) as H.264 in yuv420p, which browsers play.

    The same frames give the same bytes. An odd side is stored one pixel longer, which ``decode_video`` crops again.
    """
    frames = np.asarray(frames)
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or not frames.size:
        raise PrefkitError(f"A video needs uint8 frames of shape (T, H, W, 3), not {frames.dtype} {frames.shape}.")
    return encode_frames(frames, fps=fps)


def encode_frames(frames: Iterable[NDArray[np.uint8]], *, fps: float, crf: int = 18, quick: bool = False) -> bytes:
    """:func:`encode_video`, for frames of one size that come one at a time. A higher ``crf`` gives a smaller file.

    ``quick`` encodes several times as fast, into a larger file.
    """
    if (first := next(stream := iter(frames), None)) is None:
        raise PrefkitError("A video needs at least one frame.")
    quality = {"crf": str(crf), "preset": "ultrafast" if quick else "veryfast"}
    try:
        return _encode(itertools.chain([first], stream), first.shape, _rate(fps), quality)
    except av.FFmpegError as error:
        raise PrefkitError(f"H.264 cannot store frames of shape {first.shape} ({error}). Scale them down.") from None


def _rate(fps: float) -> Fraction:
    if not (isinstance(fps, Real) and 0.01 <= fps <= limits.FPS):
        raise PrefkitError(f"fps should be a number from 0.01 to the limit of {limits.FPS}, not {fps!r}.")
    return Fraction(float(fps)).limit_denominator(1001)


def _encode(
    frames: Iterable[NDArray[np.uint8]], shape: tuple[int, ...], rate: Fraction, quality: dict[str, str]
) -> bytes:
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
        stream.options = quality | {"tune": "fastdecode", "x264-params": "cpu-independent=1"}
        converter = VideoReformatter()
        for index, pixels in enumerate(frames):
            even = np.pad(pixels, padding, mode="edge") if odd else pixels
            rgb = av.VideoFrame.from_ndarray(np.ascontiguousarray(even), format="rgb24")
            frame = converter.reformat(rgb, format="yuv420p", threads=1)
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()


def copy_packets(source: av.VideoStream, packets: Sequence["av.Packet[Any]"], fps: float) -> bytes | None:
    """An MP4 of ``packets`` at a steady rate, or ``None`` unless browsers play it and each gives a whole frame."""
    codec, buffer, tick = source.codec_context, io.BytesIO(), 1 / _rate(fps)
    if (codec.codec.canonical_name, codec.profile) not in _PLAYED or codec.pix_fmt != "yuv420p":
        return None
    shown = np.array([packet.pts for packet in packets]).argsort().argsort()
    delay = int((np.arange(len(shown)) - shown).max())  # A B-frame is decoded after a frame that is shown later.
    with suppress(av.FFmpegError):
        with av.open(buffer, "w", format="mp4") as container:
            stream = container.add_stream_from_template(source, opaque=True)
            stream.time_base, stream.codec_context.bit_rate = tick, 0
            for index, packet in enumerate(packets):
                packet.stream, packet.time_base = stream, tick
                packet.pts, packet.dts, packet.duration = int(shown[index]), index - delay, 1
                container.mux(packet)
        with av.open(io.BytesIO(video := buffer.getvalue()), "r", format="mp4") as copy:
            decoder, size = copy.streams.video[0].codec_context, (codec.width, codec.height)
            decoder.thread_count, decoder.options = 1, {"err_detect": "explode"}
            whole = [(frame.width, frame.height) == size and not frame.is_corrupt for frame in copy.decode(video=0)]
        return video if whole == [True] * len(packets) else None
    return None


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
    given = 0
    try:
        with av.open(io.BytesIO(video), "r", format="mp4") as container:
            size = re.fullmatch(r"padded from (\d{1,5})x(\d{1,5})", container.metadata.get("comment", ""))
            converter = VideoReformatter()
            for step, frame in _decoded(container, steps):
                if steps is None or step == steps[given]:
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
        last = (steps or [0])[-1]
        raise PrefkitError(f"A video of {frame_count(video)} frames gives no frame {last}. Validate its dataset.")


def _decoded(
    container: av.container.InputContainer, steps: Sequence[int] | None
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Numbered frames. AV1 has a packet for each, in order, so those that ``steps`` do not need are passed over."""
    stream = container.streams.video[0]
    stream.codec_context.thread_count = 1
    if steps is None or stream.codec_context.codec.canonical_name != "av1":
        return enumerate(container.decode(stream))
    *packets, flush = container.demux(stream)
    shown, needed = [place for place, packet in enumerate(packets) if not packet.is_discard], set[int]()
    for place in (shown[step] for step in steps if step < len(shown)):
        while place >= 0 and place not in needed:
            needed.add(place)
            place = -1 if packets[place].is_keyframe else place - 1
    frames = (frame for packet in (*(packets[place] for place in sorted(needed)), flush) for frame in packet.decode())
    return zip((step for step, place in enumerate(shown) if place in needed), frames, strict=False)
