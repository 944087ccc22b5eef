"""Segments, the stretches of episodes that are judged, and where their frames come from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data_cards import Dataset, Facts, TaskInfo
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.format.records import Episode, Floats, Pair


@dataclass(frozen=True)
class Segment:
    """Steps ``[start, start + length)`` of an episode."""

    episode: Episode
    task_info: TaskInfo
    """The task's sentence, and the names of its columns and reward terms."""
    start: int
    length: int

    @property
    def task(self) -> str:
        return self.episode.task

    @property
    def stop(self) -> int:
        return self.start + self.length

    @property
    def span(self) -> tuple[str, int, int]:
        """The episode's id, the start and the length, as in a pair's ``spans``."""
        return self.episode.episode_id, self.start, self.length

    @property
    def rewards(self) -> Floats:
        """(length,) in float64."""
        if self.episode.rewards is None:
            raise PrefkitError(f"{self.task} has no rewards, which a simulated teacher needs. Have people label it.")
        return self.episode.rewards[self.start : self.stop].astype(np.float64)

    @property
    def term_totals(self) -> Floats:
        """(K,) each reward term summed over the segment, in the order of ``task_info.reward_terms``."""
        if self.episode.reward_terms is None:
            raise PrefkitError(f"{self.task} has no reward terms to give reasons from. Leave out --reasons.")
        return self.episode.reward_terms[self.start : self.stop].sum(axis=0, dtype=np.float64)


Segments = tuple[Segment, Segment]
"""Segments a and b, not yet judged."""


def query_of(pair: Pair, episodes: Mapping[str, Episode], task: TaskInfo) -> Segments:
    """The segments that a stored pair points at."""
    a, b = (Segment(episodes[name], task, start, length) for name, start, length in pair.spans)
    return a, b


def whole_episodes(dataset: Dataset, task: str, arrays: Sequence[str] | None = None) -> Iterator[Segment]:
    """Those of the task's training split, or of its own if it is held out."""
    split = next(split for split in dataset.splits if task in dataset.tasks(split))
    for episode in dataset.iter_episodes(split, tasks=[task], arrays=arrays):
        yield Segment(episode, dataset.manifest.tasks[task], 0, len(episode))


def as_shown(segment: Segment, facts: Facts) -> Segment:
    """The steps that a segment's clip shows.

    Where a pair is two successful episodes that differ in one thing, as in ManiSkill, the clip runs on to the end of
    its episode. A segment that stops short of the goal would look like a miss.
    """
    if facts.matched_pairs and facts.failures_redrawn:
        return replace(segment, length=len(segment.episode) - segment.start)
    return segment


Frames = NDArray[np.uint8]
"""RGB, (T, H, W, 3)."""
Renderer = Callable[[Segment], Frames]
"""Draws a segment. It is called from one thread, and so is its ``close``, if it has one.

One with several cameras also has ``views``, their names with the usual one first, and ``view(name)``, a renderer.
"""


class StoredVideos:
    """The renderer of a dataset that has pixels: it cuts segments from one camera's videos, by default the first's."""

    def __init__(self, dataset: Dataset, camera: str | None = None) -> None:
        self._dataset, self._camera, self.views = dataset, camera, dataset.cameras
        self._videos: dict[str, bytes] = {}

    def view(self, name: str) -> "StoredVideos":
        return StoredVideos(self._dataset, name)

    def __call__(self, segment: Segment) -> Frames:
        return np.stack(list(self.stream(segment)))

    def stream(self, segment: Segment) -> Iterator[Frames]:
        """``length + 1`` frames, decoded as they are taken. A video without the final observation holds its last."""
        from data_cards.store.video import iter_frames, video_problem  # A teacher of states needs no PyAV.

        if not self._videos:
            splits = (self._dataset.iter_videos(split, self._camera) for split in self._dataset.splits)
            self._videos = dict(chain.from_iterable(splits))
        video, steps = self._videos[segment.episode.episode_id], len(segment.episode)
        last = min(segment.stop, steps - (video_problem(video, steps + 1) is not None))
        return _held(iter_frames(video, range(min(segment.start, last), last + 1)), segment.length + 1)


def _held(frames: Iterator[Frames], count: int) -> Iterator[Frames]:
    frame = next(frames)
    for _ in range(count):
        yield frame
        frame = next(frames, frame)


def drawn(render: Renderer, segment: Segment) -> Frames:
    """What ``render`` gives, checked. Floats from 0 to 1 would otherwise show as black."""
    clip = np.asarray(render(segment))
    if clip.dtype != np.uint8 or clip.ndim != 4 or clip.shape[3] != 3 or not clip.size:
        raise PrefkitError(f"render should give uint8 frames (T, H, W, 3), not {clip.dtype} {clip.shape}.")
    return clip


def enlarged(frame: Frames, scale: int) -> Frames:
    return frame if scale == 1 else frame.repeat(scale, axis=0).repeat(scale, axis=1)


def no_frames(segment: Segment) -> Frames:
    """The renderer where there is none."""
    fix = "Label it in a sheet, for annotate --from. From Python, pass a function that draws a segment as render=."
    raise PrefkitError(f"This dataset has no videos, and no simulator to draw clips with. {fix}")


def view_of(render: Any, camera: str) -> Renderer:
    if camera not in (views := getattr(render, "views", ())):
        raise unknown_name("camera", camera, views)
    return render.view(camera)


def close_renderer(render: Renderer | None) -> None:
    if close := getattr(render, "close", None):
        close()
