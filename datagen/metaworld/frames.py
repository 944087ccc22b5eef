"""Clips and videos of stored Meta-World episodes, drawn in an OpenGL context that needs no display."""

import functools
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import mujoco
import numpy as np

from annotators.segments import Frames, Renderer, Segment
from data_cards import Episode, PrefkitError
from data_cards.format.folders import video_configs
from data_cards.store.shards import EncodedFile, encode_videos
from data_cards.store.video import encode_frames
from datagen.metaworld.cameras import VIEWS, camera_of, known_view
from datagen.metaworld.scene import Scene
from datagen.metaworld.tasks import FPS


def open_context(width: int, height: int) -> Any:
    """EGL on Linux, unless ``MUJOCO_GL`` names another. It is made current."""
    headless = sys.platform == "linux" and not os.environ.get("MUJOCO_GL")
    try:
        context = (importlib.import_module("mujoco.egl") if headless else mujoco).GLContext(width, height)
        context.make_current()
    except Exception as error:
        raise PrefkitError(
            f"MuJoCo cannot draw here ({type(error).__name__}: {error}). Install Mesa's EGL (on Debian or Ubuntu: "
            "apt-get install libegl1 libgl1 libgl1-mesa-dri), or set MUJOCO_GL to osmesa or glfw."
        ) from None
    return context


WIDTH, HEIGHT = 384, 288


class MetaWorldRenderer:
    """Called with a segment, returns its ``length + 1`` observations as RGB frames. Call it from one thread."""

    views: Sequence[str] = VIEWS
    """Calling it draws the first."""

    def __init__(self) -> None:
        self._gl: Any = None
        self._scenes: dict[str, Scene] = {}

    def __call__(self, segment: Segment) -> Frames:
        return self._draw(VIEWS[0], segment)

    def view(self, name: str) -> Renderer:
        """Draws one of ``views``, from the same thread. This object's ``close`` frees it too."""
        return functools.partial(self._draw, known_view(name))

    def close(self) -> None:
        """Free the graphics memory, from the thread that drew."""
        if self._gl is not None:
            self._gl.make_current()
            for scene in self._scenes.values():
                scene.close()
            self._gl.free()
        self._gl, self._scenes = None, {}

    def _draw(self, view: str, segment: Segment) -> Frames:
        episode = segment.episode
        if episode.sim_states is None or episode.seed is None:
            raise PrefkitError(f"The episodes of {episode.task} have no simulator states to draw clips from.")
        self._gl = self._gl or open_context(WIDTH, HEIGHT)
        self._gl.make_current()
        if episode.task not in self._scenes:
            self._scenes[episode.task] = Scene(episode.task, WIDTH, HEIGHT)
        scene, camera = self._scenes[episode.task], camera_of(episode.task, view)
        scene.lay_out(episode)
        return np.stack([scene.draw(state, camera) for state in episode.sim_states[segment.start : segment.stop + 1]])


@contextmanager
def _worker_context(size: int) -> Iterator[str]:
    """Gives the name of the device that draws."""
    # Shards are spread over processes, so the software renderer's own threads would only compete with them.
    os.environ.setdefault("LP_NUM_THREADS", "0")
    context = open_context(size, size)
    try:
        gl = importlib.import_module("OpenGL.GL")  # Only once MuJoCo has chosen PyOpenGL's platform.
        yield gl.glGetString(gl.GL_RENDERER).decode()
    finally:
        context.free()


def find_device() -> str:
    """A worker's job: what it draws with."""
    with _worker_context(1) as device:
        return device


def video_files(
    cameras: Sequence[str], size: int, device: str, split: str, index: int, episodes: Sequence[Episode]
) -> list[EncodedFile]:
    """A shard's file for each camera, drawn by ``device``. The ``episodes`` are of one task."""
    task, videos = episodes[0].task, {view: dict[str, bytes]() for view in cameras}
    with _worker_context(size) as found, closing(Scene(task, size, size)) as scene:
        if found != device:
            raise PrefkitError(
                f"One node renders with {device} and another with {found}, so frames would differ between shards. "
                "Use nodes of one kind, or --obs state."
            )
        for episode in episodes:
            scene.lay_out(episode)
            for view in cameras:
                frames = (scene.draw(state, camera_of(task, view)) for state in np.asarray(episode.sim_states))
                videos[view][episode.episode_id] = encode_frames(frames, fps=FPS)
    return [encode_videos(split, index, videos[view], config) for view, config in video_configs(cameras).items()]
