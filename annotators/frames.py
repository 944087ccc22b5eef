"""Where a segment's frames come from: the dataset's videos, or whatever can draw it."""

import functools
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from annotators.segments import Segment
from data_cards.base.errors import PrefkitError
from data_cards.store.reader import Dataset
from data_cards.store.video import decode_video, video_problem

Frames = NDArray[np.uint8]
"""RGB, (T, H, W, 3)."""
Renderer = Callable[[Segment], Frames]
"""Draws a segment. It is called from one thread, and so is its ``close``, if it has one."""


class StoredVideos:
    """The renderer of a dataset that has pixels: it cuts segments from the first camera's videos."""

    def __init__(self, dataset: Dataset, splits: Iterable[str]) -> None:
        self._dataset, self._splits = dataset, list(splits)

    def __call__(self, segment: Segment) -> Frames:
        """``length + 1`` frames. Where the video lacks the final observation, its last frame is held."""
        video, steps = self._videos[segment.episode.episode_id], len(segment.episode)
        last = steps - (video_problem(video, steps + 1) is not None)
        return decode_video(video, np.arange(segment.start, segment.stop + 1).clip(max=last).tolist())

    @functools.cached_property
    def _videos(self) -> dict[str, bytes]:
        return {episode_id: mp4 for split in self._splits for episode_id, mp4 in self._dataset.iter_videos(split)}


def no_frames(segment: Segment) -> Frames:
    """The renderer where there is none."""
    raise PrefkitError(
        "This dataset has no videos, and nothing to draw clips with. "
        "From Python, pass a function from a segment to its frames as render=."
    )
