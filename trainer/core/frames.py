"""What a network sees of steps, and the frames among it: decoded, scaled, and cached in bounded memory."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import interpolate, pad

from data_cards.base.errors import PrefkitError
from data_cards.store.reader import Dataset
from data_cards.store.scratch import Kept, Scratch
from trainer.core.devices import data_device
from trainer.core.loop import shared
from trainer.core.steps import Steps

_UPLOAD_FRAMES = 1024
_SHAPE_TOLERANCE = 0.03
Size = tuple[int, int]
"""A height and a width."""


@dataclass(frozen=True)
class FrameLayout:
    """One frame of ``size``, with the views of ``cameras`` side by side, each scaled to its ``view_sizes``."""

    cameras: tuple[str | None, ...]
    size: Size
    view_sizes: tuple[Size, ...] = ()

    def frames(self, views: Sequence[Tensor]) -> Tensor:
        """(..., *size, 3) from each camera's uint8 frames (..., H, W, 3)."""
        if self.view_sizes or len(views) == 1:
            views = list(map(_scaled, views, self.view_sizes or [self.size]))
        if (given := tuple((frames := side_by_side(views)).shape[-3:-1])) != self.size:
            raise PrefkitError(
                f"This model sees a height and width of {self.size}, with its cameras side by side, not {given}. "
                "Scale the frames to the sizes that it was trained on, or train it again."
            )
        return frames


def _scaled(view: Tensor, size: Size) -> Tensor:
    height, width = view.shape[-3:-1]
    if (height, width) == size:
        return view
    if abs(height * size[1] - width * size[0]) > max(height, width, _SHAPE_TOLERANCE * height * size[1]):
        raise PrefkitError(
            f"This model sees frames in the shape of {size[1]}x{size[0]}, not of {width}x{height}. "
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


def videos_of(
    dataset: Dataset, split: str, camera: str | None, episodes: Collection[str]
) -> Iterator[tuple[str, bytes]]:
    """The id and MP4 of each of ``episodes``, in the dataset's order."""
    missing = set(episodes)
    for episode, video in dataset.iter_videos(split, camera):
        if episode in missing:
            missing.remove(episode)
            yield episode, video
        if not missing:
            return
    raise PrefkitError(f"Episode {min(missing)} of {dataset.root} has no video. Run pref-gen validate.")


class Frames:
    """The frame of each row of ``steps``. They are decoded whenever they are asked for, until :meth:`cache`."""

    def __init__(self, dataset: Dataset, split: str, steps: Steps, layout: FrameLayout) -> None:
        self._steps, self._layout, self._scratch = steps, layout, Scratch()
        self._first_rows = np.array([rows.start for rows in steps.rows.values()])
        self._cache: dict[str, dict[int, Kept]] | None = shared(layout)
        self._expected = np.zeros(0, int)
        self._videos: dict[str, list[Kept]] = {episode: [] for episode in steps.rows}
        for camera in layout.cameras:
            for episode, video in videos_of(dataset, split, camera, steps.rows):
                self._videos[episode].append(self._scratch.keep(np.frombuffer(video, np.uint8)))

    def cache(self, rows: Tensor) -> None:
        """Keep frames from now on. A video that is decoded gives at once all its frames among the sorted ``rows``."""
        self._expected = rows.numpy()
        if self._cache is None:
            self._cache = {}

    def __getitem__(self, rows: Tensor) -> Tensor:
        """(..., H, W, 3) uint8, on the CPU, for rows of any shape."""
        flat = rows.flatten().cpu().numpy()
        episodes = np.searchsorted(self._first_rows, flat, side="right") - 1
        frames = np.empty((len(flat), *self._layout.size, 3), np.uint8)
        places: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for place, (index, step) in enumerate(np.stack([episodes, flat - self._first_rows[episodes]], 1).tolist()):
            places[index][step].append(place)
        for index, steps in places.items():
            for step, frame in self._at(self._steps.episodes[index].episode_id, set(steps)):
                frames[steps[step]] = frame
        return torch.from_numpy(frames).unflatten(0, rows.shape)

    def _at(self, episode: str, steps: set[int]) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        if self._cache is None:
            return self._decode(episode, steps)
        kept, rows = self._cache.setdefault(episode, {}), self._steps.rows[episode]
        if steps - kept.keys():
            expected = self._expected[slice(*np.searchsorted(self._expected, (rows.start, rows.stop)))] - rows.start
            for step, frame in self._decode(episode, {*steps, *expected.tolist()} - kept.keys()):
                kept[step] = self._scratch.keep(frame.copy())
        return ((step, kept[step]()) for step in steps)

    def _decode(self, episode: str, steps: Collection[int]) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        from data_cards.store.video import iter_frames  # A model of states needs no PyAV.

        ordered = sorted(steps)
        decoders = [iter_frames(video().tobytes(), ordered) for video in self._videos[episode]]
        for step, *views in zip(ordered, *decoders, strict=True):
            try:
                yield step, self._layout.frames([torch.from_numpy(view) for view in views]).numpy()
            except PrefkitError as error:
                raise PrefkitError(f"The video of episode {episode} does not fit. {error}") from None


class ResidentFrames:
    """The frames of the sorted ``rows`` alone, all decoded and on ``device``."""

    def __init__(self, frames: "Frames | ResidentFrames | Tensor", rows: Tensor, device: torch.device) -> None:
        self._rows, first = rows.to(device), frames[rows[:1]]
        self._frames = first.new_empty(len(rows), *first.shape[1:], device=device)
        for block, place in zip(rows.split(_UPLOAD_FRAMES), self._frames.split(_UPLOAD_FRAMES), strict=True):
            place.copy_(frames[block])

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self._frames[torch.searchsorted(self._rows, rows)]


AnyFrames = Frames | ResidentFrames | Tensor


def held_frames(frames: AnyFrames, rows: Tensor, place: torch.device) -> AnyFrames:
    """For batches that hold only the sorted ``rows``: decoded ahead on a GPU, and cached on the host."""
    if place.type != "cpu":
        return ResidentFrames(frames, rows, place)
    if isinstance(frames, Frames):
        frames.cache(rows)
    return frames


@dataclass(frozen=True)
class Inputs:
    """What a network sees of each of ``steps``: ``numbers`` (N, I), in which ``widths`` names ranges, and frames."""

    steps: Steps
    numbers: Tensor
    widths: dict[str, int]
    frames: AnyFrames | None = None

    @property
    def names(self) -> list[str]:
        return [*self.widths] if self.frames is None else [*self.widths, "frames"]

    def __getitem__(self, rows: Tensor) -> dict[str, Tensor]:
        """Those of rows of any shape, by name."""
        parts = self.numbers[rows].split(list(self.widths.values()), -1)
        return dict(zip(self.names, parts if self.frames is None else (*parts, self.frames[rows]), strict=True))

    def for_training(self, device: torch.device, framed_rows: Callable[[], Tensor]) -> "Inputs":
        """On ``device`` if they fit there, and otherwise on the host. Of frames, batches hold only ``framed_rows``."""
        frames, size = self.frames, self.numbers.nbytes
        if frames is not None:
            rows = framed_rows()
            size += len(rows) * frames[rows[:1]].nbytes
        place = data_device(device, size)
        frames = None if frames is None else held_frames(frames, rows, place)
        return Inputs(Steps(self.steps.episodes, place), self.numbers.to(place), self.widths, frames)
