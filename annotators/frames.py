"""Where a segment's frames come from: the dataset's videos, or whatever can draw it."""

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from annotators.segments import Segment
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.store.reader import Dataset
from data_cards.store.video import decode_video, video_problem

Frames = NDArray[np.uint8]
"""RGB, (T, H, W, 3)."""
Renderer = Callable[[Segment], Frames]
"""Draws a segment. It is called from one thread, and so is its ``close``, if it has one.

One with several cameras also has ``views``, their names with the usual one first, and ``view(name)``, a renderer.
"""


class StoredVideos:
    """The renderer of a dataset that has pixels: it cuts segments from one camera's videos, by default the first's."""

    def __init__(self, dataset: Dataset, splits: Iterable[str], camera: str | None = None) -> None:
        self._dataset, self._splits, self._camera = dataset, list(splits), camera
        self._others: dict[str, StoredVideos] = {}

    @property
    def views(self) -> Sequence[str]:
        return self._dataset.cameras

    def view(self, name: str) -> Renderer:
        """The renderer of one camera. Its videos are read when it first draws."""
        if name not in self.views:
            raise unknown_name("camera", name, self.views)
        if name == (self._camera or self.views[0]):
            return self
        return self._others.setdefault(name, type(self)(self._dataset, self._splits, name))

    def __call__(self, segment: Segment) -> Frames:
        """``length + 1`` frames. Where the video lacks the final observation, its last frame is held."""
        video, steps = self._videos[segment.episode.episode_id], len(segment.episode)
        last = steps - (video_problem(video, steps + 1) is not None)
        return decode_video(video, np.arange(segment.start, segment.stop + 1).clip(max=last).tolist())

    @functools.cached_property
    def _videos(self) -> dict[str, bytes]:
        return dict(video for split in self._splits for video in self._dataset.iter_videos(split, self._camera))


def no_frames(segment: Segment) -> Frames:
    """The renderer where there is none."""
    raise PrefkitError(
        "This dataset has no videos, and nothing to draw clips with. "
        "From Python, pass a function from a segment to its frames as render=."
    )
