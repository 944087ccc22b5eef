"""The frames of a split's steps, in bounded memory."""

import tempfile
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import data_cards
from data_cards.base.errors import PrefkitError
from data_cards.format.records import Episode, Pair
from data_cards.store.reader import Dataset
from trainer.core.sharing import shared
from trainer.core.steps import Steps, by_side

FRAME_STRIDE = 8
"""A segment is seen through every 8th frame, since neighbouring frames are nearly alike."""
CACHE_BYTES = 1 << 30
_SHARED_BYTES = 3 << 29
"""Enough for every split of the default dataset."""
_UPLOAD_FRAMES = 1024


@dataclass
class _Cache:
    room: int
    frames: dict[Hashable, NDArray[np.uint8]] = field(default_factory=dict)


class Frames:
    """The frame of each row of ``steps``, with those of several ``cameras`` side by side.

    Videos wait in a temporary file. Decoded frames are kept as uint8 until ``cache_bytes`` are full, and the rest are
    decoded whenever they are asked for. So the size of the cache changes the speed, and never a result.
    """

    def __init__(
        self,
        dataset: Dataset,
        split: str,
        steps: Steps,
        size: tuple[int, int],
        cache_bytes: int | None = None,
        cameras: Sequence[str | None] = (None,),
    ) -> None:
        self._steps, self._size, self._cameras = steps, size, tuple(cameras)
        room = CACHE_BYTES if cache_bytes is None else cache_bytes
        self._cache = shared("frames", lambda: _Cache(_SHARED_BYTES), lambda: _Cache(room))
        self._first_rows = np.array([steps.rows[episode.episode_id].start for episode in steps.episodes])
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: dict[str, list[tuple[int, int]]] = {episode_id: [] for episode_id in steps.rows}
        for episode_id, video in (item for camera in cameras for item in dataset.iter_videos(split, camera)):
            if episode_id in steps.rows:
                self._places[episode_id].append((self._file.tell(), self._file.write(video)))
        for episode_id in (name for name, places in self._places.items() if len(places) != len(cameras)):
            raise PrefkitError(f"Episode {episode_id} of {dataset.root} has no video. Run pref-gen validate.")

    def __getitem__(self, rows: Tensor) -> Tensor:
        """(..., H, W, 3) uint8, on the CPU, for rows of any shape."""
        flat = rows.flatten().cpu().numpy()
        episodes = np.searchsorted(self._first_rows, flat, side="right") - 1
        places, phases = np.divmod(flat - self._first_rows[episodes], FRAME_STRIDE)
        frames = np.empty((len(flat), *self._size, 3), np.uint8)
        for key in set(zip(episodes.tolist(), phases.tolist(), strict=True)):
            wanted = (episodes == key[0]) & (phases == key[1])
            frames[wanted] = self._strided(*key)[places[wanted]]
        return torch.from_numpy(frames).view(*rows.shape, *self._size, 3)

    def episode(self, index: int) -> Tensor:
        """(T, H, W, 3) uint8: the frame in which each action of an episode was taken."""
        return torch.from_numpy(self._decode(index, 0, 1))

    def _strided(self, index: int, phase: int) -> NDArray[np.uint8]:
        key = self._steps.episodes[index].episode_id, phase, self._cameras
        frames = self._cache.frames.get(key)
        if frames is None:
            frames = self._decode(index, phase, FRAME_STRIDE)
            if frames.nbytes <= self._cache.room:
                self._cache.room -= frames.nbytes
                self._cache.frames[key] = frames
        return frames

    def _decode(self, index: int, first: int, stride: int) -> NDArray[np.uint8]:
        episode, views = self._steps.episodes[index], []
        for start, length in self._places[episode.episode_id]:
            self._file.seek(start)
            views.append(data_cards.decode_video(self._file.read(length), range(first, len(episode), stride)))
        frames = side_by_side(views)
        if frames.shape[1:3] != self._size:
            raise PrefkitError(f"The video of episode {episode.episode_id} differs in size from the others.")
        return frames


class ResidentFrames:
    """The frames of the sorted ``rows`` alone, all decoded and on ``device``."""

    def __init__(self, frames: Frames | Tensor, rows: Tensor, device: torch.device) -> None:
        self._rows = rows.to(device)
        self._frames = torch.empty(len(rows), *frames[rows[0]].shape, dtype=torch.uint8, device=device)
        for block, place in zip(rows.split(_UPLOAD_FRAMES), self._frames.split(_UPLOAD_FRAMES), strict=True):
            place.copy_(frames[block])

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self._frames[torch.searchsorted(self._rows, rows)]


def side_by_side(views: Sequence[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    """Several cameras' frames (T, H, W, 3) as one camera's. The lower ones have black below them."""
    if len(views) == 1:
        return views[0]
    height = max(view.shape[1] for view in views)
    return np.concatenate([np.pad(v, ((0, 0), (0, height - v.shape[1]), (0, 0), (0, 0))) for v in views], axis=2)


def checked_views(
    frames: object, cameras: Sequence[str | None], steps: int, size: tuple[int, int] | None
) -> list[NDArray[np.uint8]]:
    """What a user gave as an episode's frames, as the first ``steps`` of each camera's."""
    named = frames if isinstance(frames, Mapping) else {cameras[0]: frames}
    views = [np.asarray(named.get(camera)) for camera in cameras]
    if all(v.dtype == np.uint8 and v.shape[3:] == (3,) and len(v) in (steps, steps + 1) for v in views):
        views = [view[:steps] for view in views]
        if size in (None, side_by_side([view[:1] for view in views]).shape[1:3]):
            return views
    if len(cameras) > 1:
        raise PrefkitError(
            f"This reward model sees pixels. Give it frames= as a dict of {steps} uint8 frames from each of "
            f"{', '.join(map(str, cameras))}, in the sizes that it was trained on."
        )
    shape = ", ".join(map(str, (steps, *(size or "HW"), 3)))
    raise PrefkitError(f"This reward model sees pixels. Give it frames= as uint8 of shape ({shape}).")


def seen_rows(episodes: Sequence[Episode], pairs: Sequence[Pair]) -> Tensor:
    """In order, every row whose frame a batch of ``pairs`` can hold."""
    starts, lengths = Steps(episodes, torch.device("cpu")).segments(pairs)
    return framed_rows(starts, lengths, int(lengths.max()))[0].unique()


def framed_rows(starts: Tensor, lengths: Tensor, longest: int, samples: int = 0) -> tuple[Tensor, Tensor]:
    """The rows (B, 2, K) through which B pairs are seen, and weights that make them stand for whole segments.

    These are the middle of each ``FRAME_STRIDE`` steps: all of them, or ``samples`` drawn evenly over the segment.
    """
    span = by_side(lengths)[..., None]
    counts = (span // FRAME_STRIDE).clamp(min=1)
    most = max(longest // FRAME_STRIDE, 1)
    if 0 < samples < most:
        parts = torch.arange(samples, device=starts.device) + torch.rand(*starts.shape, samples, device=starts.device)
        places, weights = (parts * counts / samples).long(), (span / samples).expand(-1, -1, samples)
    else:
        places = torch.arange(most, device=starts.device)
        weights = (places < counts) * span / counts
    first = (span - (counts - 1) * FRAME_STRIDE) // 2
    return starts[..., None] + first + FRAME_STRIDE * places.minimum(counts - 1), weights
