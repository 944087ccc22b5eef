"""Each segment as an MP4: drawn on one thread, ahead of the person, and kept on disk."""

import os
import tempfile
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path

from annotators.frames import Frames, Renderer, StoredVideos, no_frames
from annotators.questions import Question
from annotators.segments import Segment, Segments, query_of
from data_cards.base.errors import PrefkitError
from data_cards.base.files import STATE_FOLDER
from data_cards.base.seeding import derive_seed
from data_cards.format.records import Episode
from data_cards.store.reader import Dataset
from data_cards.store.video import encode_video

PAIRS_AHEAD = 20
_FPS = 20
"""That of drawn clips, whose renderer may leave steps out, and of videos where the dataset names no frame rate."""
_AMPLE_HEIGHT = 240
_ARRAYS = ("observations", "sim_states", "rewards", "reward_terms")


class _Enlarged(StoredVideos):
    """Small frames are doubled, since H.264 stores colour at half the resolution, and a cube is tiny."""

    def __call__(self, segment: Segment) -> Frames:
        frames = super().__call__(segment)
        return frames if frames.shape[1] >= _AMPLE_HEIGHT else frames.repeat(2, axis=1).repeat(2, axis=2)


class Clips:
    """The segments of some questions, and their clips. Get one from :func:`open_clips`."""

    def __init__(
        self, dataset: Dataset, episodes: dict[str, Episode], render: Renderer, cache: Path, fps: float = _FPS
    ) -> None:
        self._fps = fps
        self._tasks, self._episodes, self._render, self._cache = dataset.manifest.tasks, episodes, render, cache
        self._changed = threading.Condition()
        self._awaited: deque[tuple[Segment, Future[bytes]]] = deque()
        self._ahead: deque[Segment] = deque()
        self._closed = False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def segments(self, question: Question) -> Segments:
        return query_of(question.pair, self._episodes, self._tasks[question.pair.task])

    def prepare(self, questions: Iterable[Question]) -> None:
        """Draw these next, in place of whatever was planned."""
        with self._changed:
            self._ahead = deque(segment for question in questions for segment in self.segments(question))
            self._changed.notify()

    def get(self, segment: Segment) -> bytes:
        """A segment's MP4. If it is not drawn yet, it goes first."""
        with suppress(OSError):
            return self._path(segment).read_bytes()
        clip: Future[bytes] = Future()
        with self._changed:
            if self._closed:
                raise PrefkitError("The page has been closed.")
            self._awaited.append((segment, clip))
            self._changed.notify()
        return clip.result()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._awaited or self._ahead or self._closed)
                if self._closed and not self._awaited:
                    break
                segment, clip = self._awaited.popleft() if self._awaited else (self._ahead.popleft(), Future[bytes]())
            try:
                clip.set_result(self._draw(segment))
            except PrefkitError as error:
                clip.set_exception(error)
            except Exception as error:
                clip.set_exception(PrefkitError(f"A clip cannot be drawn: {type(error).__name__}: {error}"))
        if close := getattr(self._render, "close", None):
            close()

    def _draw(self, segment: Segment) -> bytes:
        path = self._path(segment)
        if path.exists():
            return path.read_bytes()
        clip = encode_video(self._render(segment), fps=self._fps)
        # Another person's page may be drawing the same clip. A full disk costs only the cache.
        with suppress(OSError):
            partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}.partial")
            with partial.open("wb") as file:
                file.write(clip)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        return clip

    def _path(self, segment: Segment) -> Path:
        return self._cache / f"{derive_seed(segment.episode.episode_id, segment.start, segment.length):014x}.mp4"


@contextmanager
def open_clips(
    dataset: Dataset, questions: list[Question], render: Renderer | None, *, keep: bool = True
) -> Iterator[Clips]:
    """Clips from ``render``, or else from the dataset's videos. With ``keep``, the cache is in the dataset's folder."""
    splits, tasks = {question.split for question in questions}, {question.pair.task for question in questions}
    episodes = {e.episode_id: e for split in splits for e in dataset.iter_episodes(split, tasks=tasks, arrays=_ARRAYS)}
    videos = [dataset.manifest.files[path].sha256 for path in dataset.manifest.shards("videos")]
    fps: float = _FPS
    if render is None and videos:
        render, fps = _Enlarged(dataset, splits), dataset.manifest.facts.fps or _FPS
    drawn_by = getattr(render, "__qualname__", type(render).__qualname__)
    key = derive_seed(metadata.version("prefkit"), drawn_by, f"{fps:g}", *videos)
    cache = dataset.root / STATE_FOLDER / "clips" / f"{key:x}"
    with ExitStack() as stack:
        if keep:
            with suppress(OSError):
                cache.mkdir(parents=True, exist_ok=True)
        if not os.access(cache, os.W_OK):
            cache = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="prefkit-clips-")))
        clips = Clips(dataset, episodes, render or no_frames, cache, fps)
        stack.callback(clips.close)
        yield clips
