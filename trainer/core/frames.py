"""The frames of a split's steps, in bounded memory."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import interpolate, pad

from data_cards.base.errors import PrefkitError
from data_cards.format.records import Episode, Pair
from data_cards.store.reader import Dataset
from data_cards.store.scratch import Budget, Place, Scratch, concatenated, current_budget
from trainer.core.loop import shared
from trainer.core.steps import Steps, by_side

FRAME_STRIDE = 8
"""A segment is seen through every 8th frame, since neighbouring frames are nearly alike."""
_SHARED_BYTES = 3 << 29
"""Enough for every split of the default dataset."""
_VIDEOS_SHARE = 0.25
_UPLOAD_FRAMES = _SEEN_PAIRS = 1024
_SHAPE_TOLERANCE = 0.03
_Kept = NDArray[np.uint8] | Place
Size = tuple[int, int]
"""A height and a width."""


@dataclass
class _Cache:
    budget: Budget
    frames: defaultdict[Hashable, dict[int, _Kept]] = field(default_factory=lambda: defaultdict(dict))
    """By episode, cameras and size, and then by step."""
    scratch: Scratch = field(default_factory=Scratch)


class Frames:
    """The frame of each row of ``steps``, which :func:`framed` makes from those of ``cameras`` as they are decoded.

    Frames are kept as uint8: in ``cache_bytes`` of memory, by default the budget, and then in a scratch file.
    A video that has to be decoded gives at once all the frames that batches of ``pairs`` can hold. With
    ``cache_bytes=0``, for frames that are asked for once, none are kept.
    """

    def __init__(
        self,
        dataset: Dataset,
        split: str,
        steps: Steps,
        size: Size,
        cache_bytes: int | None = None,
        cameras: Sequence[str | None] = (None,),
        view_sizes: Sequence[Size] | None = None,
        pairs: Sequence[Pair] = (),
    ) -> None:
        self._steps, self._size, self._cameras, self._view_sizes = steps, size, tuple(cameras), view_sizes
        budget = current_budget() if cache_bytes is None else Budget(cache_bytes)
        self._cache = shared(
            "frames", lambda: _Cache(Budget(_SHARED_BYTES)), lambda: None if cache_bytes == 0 else _Cache(budget)
        )
        self._first_rows = np.array([steps.rows[episode.episode_id].start for episode in steps.episodes])
        own = [pair for pair in pairs if pair.episode_a in steps.rows]
        self._seen = seen_rows(steps.episodes, own).numpy() if own else np.zeros(0, int)
        self._scratch = Scratch()
        self._videos: dict[str, list[_Kept]] = {episode_id: [] for episode_id in steps.rows}
        for episode_id, video in (item for camera in cameras for item in dataset.iter_videos(split, camera)):
            if episode_id in steps.rows:
                kept = self._scratch.keep(np.frombuffer(video, np.uint8), current_budget(), _VIDEOS_SHARE)
                self._videos[episode_id].append(kept)
        for episode_id in (name for name, videos in self._videos.items() if len(videos) != len(cameras)):
            raise PrefkitError(f"Episode {episode_id} of {dataset.root} has no video. Run pref-gen validate.")

    def __getitem__(self, rows: Tensor) -> Tensor:
        """(..., H, W, 3) uint8, on the CPU, for rows of any shape."""
        flat = rows.flatten().cpu().numpy()
        episodes = np.searchsorted(self._first_rows, flat, side="right") - 1
        frames = np.empty((len(flat), *self._size, 3), np.uint8)
        for index in np.unique(episodes).tolist():
            places = np.flatnonzero(episodes == index).tolist()
            steps = (flat[places] - self._first_rows[index]).tolist()
            found = self._at(index, set(steps))
            for place, step in zip(places, steps, strict=True):
                frames[place] = found[step]
        return torch.from_numpy(frames).view(*rows.shape, *self._size, 3)

    def episode(self, index: int) -> Tensor:
        """(T, H, W, 3) uint8: the frame in which each action of an episode was taken."""
        length = len(self._steps.episodes[index])
        frames = (frame[None] for _, frame in self._decode(index, range(length)))
        return torch.from_numpy(concatenated(frames, (length, *self._size, 3), np.uint8))

    def _at(self, index: int, steps: set[int]) -> dict[int, NDArray[np.uint8]]:
        if (cache := self._cache) is None:
            return dict(self._decode(index, steps))
        episode_id = self._steps.episodes[index].episode_id
        kept, rows = cache.frames[episode_id, self._cameras, self._size], self._steps.rows[episode_id]
        if steps - kept.keys():
            seen = self._seen[slice(*np.searchsorted(self._seen, (rows.start, rows.stop)))] - rows.start
            for step, frame in self._decode(index, {*steps, *seen.tolist()} - kept.keys()):
                kept[step] = cache.scratch.keep(frame.copy(), cache.budget)
        return {step: cache.scratch.read(kept[step]) for step in steps}

    def _decode(self, index: int, steps: Collection[int]) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        from data_cards.store.video import iter_frames  # A model of states needs no PyAV.

        episode_id, ordered = self._steps.episodes[index].episode_id, sorted(steps)
        videos = (self._scratch.read(video).tobytes() for video in self._videos[episode_id])
        for step, *views in zip(ordered, *(iter_frames(video, ordered) for video in videos), strict=True):
            if [view.shape[:2] for view in views] == [self._size]:
                yield step, views[0]
                continue
            try:
                frame = framed([torch.from_numpy(view) for view in views], self._size, self._view_sizes)
            except PrefkitError as error:
                raise PrefkitError(f"The video of episode {episode_id} does not fit. {error}") from None
            yield step, frame.numpy()


class ResidentFrames:
    """The frames of the sorted ``rows`` alone, all decoded and on ``device``."""

    def __init__(self, frames: Frames | Tensor, rows: Tensor, device: torch.device) -> None:
        self._rows = rows.to(device)
        self._frames = torch.empty(len(rows), *frames[rows[0]].shape, dtype=torch.uint8, device=device)
        for block, place in zip(rows.split(_UPLOAD_FRAMES), self._frames.split(_UPLOAD_FRAMES), strict=True):
            place.copy_(frames[block])

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self._frames[torch.searchsorted(self._rows, rows)]


def framed(views: Sequence[Tensor], size: Size, view_sizes: Sequence[Size] | None) -> Tensor:
    """What a model sees (..., *size, 3) of its cameras' uint8 frames (..., H, W, 3), scaled and side by side."""
    if view_sizes or len(views) == 1:
        views = list(map(_scaled, views, view_sizes or [size]))
    if (given := (frames := side_by_side(views)).shape[-3:-1]) != size:
        raise PrefkitError(
            f"This reward model sees a height and width of {size}, with its cameras side by side, not {tuple(given)}. "
            "Scale the frames to the sizes that it was trained on, or train it again."
        )
    return frames


def _scaled(view: Tensor, size: Size) -> Tensor:
    height, width = view.shape[-3:-1]
    if (height, width) == size:
        return view
    if abs(height * size[1] - width * size[0]) > max(height, width, _SHAPE_TOLERANCE * height * size[1]):
        raise PrefkitError(
            f"This reward model sees frames in the shape of {size[1]}x{size[0]}, not of {width}x{height}. "
            "Give it those of the cameras that it was trained on, or crop them to that shape."
        )
    images = view.reshape(-1, height, width, 3).permute(0, 3, 1, 2).cpu()  # Only there can uint8 be interpolated.
    images = interpolate(images, size, mode="bilinear", antialias=True)
    return images.permute(0, 2, 3, 1).reshape(*view.shape[:-3], *size, 3).to(view.device)


def side_by_side(views: Sequence[Tensor]) -> Tensor:
    """Several cameras' frames (..., H, W, 3) as one camera's. The lower ones have black below them."""
    if len(views) == 1:
        return views[0]
    height = max(view.shape[-3] for view in views)
    return torch.cat([pad(view, (0, 0, 0, 0, 0, height - view.shape[-3])) for view in views], -2)


def checked_views(frames: object, cameras: Sequence[str | None], steps: int) -> list[NDArray[np.uint8]]:
    """What a user gave as an episode's frames, as the first ``steps`` of each camera's."""
    named = frames if isinstance(frames, Mapping) else {cameras[0]: frames}
    views = [np.asarray(named.get(camera)) for camera in cameras]
    if all(v.dtype == np.uint8 and v.shape[3:] == (3,) and len(v) in (steps, steps + 1) for v in views):
        return [view[:steps] for view in views]
    wanted = f"uint8 of shape ({steps}, H, W, 3)"
    if len(cameras) > 1:
        wanted = f"a dict of {steps} uint8 frames from each of {', '.join(map(str, cameras))}"
    raise PrefkitError(f"This reward model sees pixels. Give it frames= as {wanted}.")


def seen_rows(episodes: Sequence[Episode], pairs: Sequence[Pair]) -> Tensor:
    """In order, every row whose frame a batch of ``pairs`` can hold."""
    starts, lengths = Steps(episodes, torch.device("cpu")).segments(pairs)
    seen, longest = torch.zeros(sum(map(len, episodes)), dtype=torch.bool), int(lengths.max())
    for block in zip(starts.split(_SEEN_PAIRS), lengths.split(_SEEN_PAIRS), strict=True):
        seen[framed_rows(*block, longest)[0]] = True
    return seen.nonzero()[:, 0]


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
