"""Each segment as an MP4: drawn on one thread, ahead of the person, and kept on disk."""

import os
import tempfile
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path

from annotators import segments
from annotators.questions import Question
from annotators.segments import Renderer, Segment, Segments, StoredVideos
from data_cards import Dataset, Episode
from data_cards.base import limits
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.files import STATE_FOLDER, write_atomically
from data_cards.base.seeds import derive_seed
from data_cards.store.video import USUAL_FPS, encode_frames, encode_video

PAIRS_AHEAD = 20
_URGENT_PAIRS = 4
"""These are drawn from the camera in use before the pair on screen is drawn from any other."""
_AMPLE_HEIGHT = 240
_ARRAYS = ("observations", "sim_states", "rewards", "reward_terms")
_View = str | None
"""A camera's name, or ``None`` for the usual one."""


class Clips:
    """The segments of some questions, and their clips. Get one from :func:`open_clips`."""

    def __init__(self, dataset: Dataset, questions: list[Question], render: Renderer, cache: Path) -> None:
        self.views: list[str] = list(getattr(render, "views", ()))
        """The cameras, the usual one first. There are none where the renderer names none."""
        self.dataset, self._render, self._cache = dataset, render, cache
        self._episodes: dict[str, Episode] = {}
        for split in {question.split for question in questions}:
            self._read_episodes(split, {question.pair.task for question in questions})
        self._renderers: dict[_View, Renderer] = {None: render}
        self._drawer, self._lock = ThreadPoolExecutor(1), threading.Lock()
        self._planned: list[Future[bytes]] = []
        self._upcoming: list[Segment] = []
        self._in_use: _View = None
        self._stopped: Future[bytes] = Future()

    def segments(self, question: Question) -> Segments:
        pair = question.pair
        if not {pair.episode_a, pair.episode_b} <= self._episodes.keys():  # It was labelled after the page was opened.
            self._read_episodes(question.split, {pair.task})
        return segments.query_of(pair, self._episodes, self.dataset.manifest.tasks[pair.task])

    def prepare(self, questions: Iterable[Question]) -> None:
        """Draw these next, in place of whatever was planned. The first is the one on screen."""
        with self._lock:
            self._upcoming = [segment for question in questions for segment in self.segments(question)]
            self._plan()

    def get(self, segment: Segment, view: str | None = None) -> bytes:
        """A segment's MP4. If it is not drawn yet, it goes first. Its camera is the one in use from now on."""
        if view is not None and view not in self.views:
            raise unknown_name("camera", view, self.views)
        view = view if view in self.views[1:] else None
        with self._lock:
            if view != self._in_use:
                self._in_use = view
                self._plan()
        with suppress(OSError):
            return self._path(segment, view).read_bytes()
        with self._lock:
            clip = self._stopped if self._stopped.done() else self._drawer.submit(self._draw, segment, view)
            self._plan()  # What was planned now waits behind it.
        wait([clip, self._stopped], return_when=FIRST_COMPLETED)
        try:
            return (clip if clip.done() else self._stopped).result()
        except PrefkitError:
            raise
        except Exception as error:
            raise PrefkitError(f"A clip cannot be drawn: {type(error).__name__}: {error}") from None

    def stop(self) -> None:
        """Draw no more, and turn away whoever waits for a clip."""
        with self._lock:
            if not self._stopped.done():
                self._stopped.set_exception(PrefkitError("The page has been closed. Start pref-gen label again."))
            self._plan()

    def close(self) -> None:
        self.stop()
        self._drawer.submit(self._close_renderers)
        self._drawer.shutdown()

    def _read_episodes(self, split: str, tasks: set[str]) -> None:
        self._episodes |= {e.episode_id: e for e in self.dataset.iter_episodes(split, tasks=tasks, arrays=_ARRAYS)}

    def _plan(self) -> None:
        for clip in self._planned:
            clip.cancel()
        if self._stopped.done():
            return
        in_use = [(segment, self._in_use) for segment in self._upcoming]
        views = [view for view in (None, *self.views[1:]) if view != self._in_use]
        others = [(segment, view) for view in views for segment in self._upcoming[:2]]
        ahead = [*in_use[: 2 * _URGENT_PAIRS], *others, *in_use[2 * _URGENT_PAIRS :]]
        self._planned = [self._drawer.submit(self._draw, segment, view) for segment, view in ahead]

    def _close_renderers(self) -> None:
        for render in reversed(self._renderers.values()):
            segments.close_renderer(render)

    def _draw(self, segment: Segment, view: _View) -> bytes:
        path = self._path(segment, view)
        if path.exists():
            return path.read_bytes()
        if view is not None and view not in self._renderers:
            self._renderers[view] = segments.view_of(self._render, view)
        segment, render = segments.as_shown(segment, self.dataset.manifest.facts), self._renderers[view]
        if isinstance(render, StoredVideos):
            # Small frames are doubled, since H.264 stores colour at half the resolution, and a cube is tiny.
            shown = (segments.enlarged(each, 1 + (len(each) < _AMPLE_HEIGHT)) for each in render.stream(segment))
            clip = encode_frames(shown, fps=_frame_rate(self.dataset, segment, segment.length), quick=True)
        else:
            clip = encode_video(frames := render(segment), fps=_frame_rate(self.dataset, segment, len(frames)))
        with suppress(PrefkitError):  # A full disk costs only the cache.
            write_atomically(path, clip)
        return clip

    def _path(self, segment: Segment, view: _View) -> Path:
        return self._cache / f"{derive_seed(*segment.span, view or ''):014x}.mp4"


def _frame_rate(dataset: Dataset, segment: Segment, frames: int) -> float:
    """That at which a clip lasts as long as its segment did, though its renderer may have left steps out."""
    fps = dataset.manifest.facts.fps or USUAL_FPS
    if frames in (1, segment.length, segment.length + 1):
        return fps
    return min(max(fps * (frames - 1) / segment.length, 0.01), limits.FPS)


@contextmanager
def open_clips(
    dataset: Dataset, questions: list[Question], render: Renderer | None, *, keep: bool = True
) -> Iterator[Clips]:
    """Clips from ``render``, or else from the dataset's videos. With ``keep``, the cache is in the dataset's folder."""
    manifest = dataset.manifest
    folders = manifest.camera_configs().values()
    videos = [manifest.files[path].sha256 for folder in folders for path in manifest.shards(folder)]
    render = render or (StoredVideos(dataset) if videos else segments.no_frames)
    drawn_by, views = getattr(render, "__qualname__", type(render).__qualname__), getattr(render, "views", ())
    key = derive_seed(metadata.version("prefkit"), drawn_by, f"fps {manifest.facts.fps}", *views, *videos)
    cache = dataset.root / STATE_FOLDER / "clips" / f"{key:x}"
    with ExitStack() as stack:
        if keep:
            with suppress(OSError):
                cache.mkdir(parents=True, exist_ok=True)
        if not os.access(cache, os.W_OK):
            cache = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="prefkit-clips-")))
        clips = Clips(dataset, questions, render, cache)
        stack.callback(clips.close)
        yield clips
