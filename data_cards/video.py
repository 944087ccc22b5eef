"""Frames to MP4 bytes and back. Frame ``t`` of an episode's video is its observation ``t``."""

import io
from collections.abc import Sequence

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from data_cards.errors import PrefkitError


def encode_video(frames: NDArray[np.uint8], *, fps: int = 20) -> bytes:
    """Encode RGB frames (T, H, W, 3) as H.264 in yuv420p, which browsers play.

    The same frames give the same bytes. H and W must be even.
    """
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or not frames.size:
        raise PrefkitError(f"A video needs uint8 frames of shape (T, H, W, 3), not {frames.dtype} {frames.shape}.")
    height, width = frames.shape[1:3]
    if height % 2 or width % 2:
        raise PrefkitError(f"H.264 cannot store {width}x{height} frames. Use even sizes.")
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=fps)
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        # Shards must be reproducible. x264's output depends on its thread count, and unless it is told to be
        # cpu-independent, its AVX-512 rate control depends on what the heap held before.
        stream.codec_context.thread_count = 1
        stream.options = {
            "crf": "18",
            "preset": "veryfast",
            "tune": "fastdecode",
            "x264-params": "cpu-independent=1",
        }
        converter = VideoReformatter()
        for index, pixels in enumerate(frames):
            rgb = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame = converter.reformat(rgb, format="yuv420p", threads=1)
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()


def video_problem(video: bytes, steps: int) -> str | None:
    """What keeps ``video`` from showing an episode of ``steps`` steps. Frames are counted, not decoded."""
    try:
        with av.open(io.BytesIO(video), "r", format="mp4") as container:
            count = sum(packet.size > 0 for packet in container.demux(container.streams.video[0]))
    except (av.FFmpegError, IndexError, TypeError):
        return "its video is not the bytes of an MP4"
    return None if count in (steps, steps + 1) else f"its video has {count} frames for {steps} steps"


def decode_video(video: bytes, steps: Sequence[int] | None = None) -> NDArray[np.uint8]:
    """Decode MP4 bytes to RGB frames (T, H, W, 3): all of them, or those at ``steps``, in order."""
    wanted = None if steps is None else {int(step) for step in steps}
    if wanted is not None and (not wanted or min(wanted) < 0):
        raise PrefkitError(f"Ask for one or more frames, counted from 0, not {sorted(wanted)}.")
    frames: dict[int, NDArray[np.uint8]] = {}
    count = 0
    try:
        with av.open(io.BytesIO(video), "r", format="mp4") as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_count = 1
            converter = VideoReformatter()
            for count, frame in enumerate(container.decode(stream), start=1):
                if wanted is None or count - 1 in wanted:
                    rgb = converter.reformat(frame, format="rgb24", threads=1)
                    frames[count - 1] = np.asarray(rgb.to_ndarray(), dtype=np.uint8)
                if wanted is not None and len(frames) == len(wanted):
                    break
    except (av.FFmpegError, IndexError) as error:
        raise PrefkitError(f"A video cannot be decoded ({error}). Run `pref-gen validate` on its dataset.") from error
    if not frames or (wanted is not None and len(frames) < len(wanted)):
        raise PrefkitError(
            f"A video ends after {count} frames, before frame {max(wanted or {0})}. "
            "Run `pref-gen validate` on its dataset."
        )
    return np.stack([frames[int(step)] for step in (frames if steps is None else steps)])
