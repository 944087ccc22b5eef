"""Drawing stored episodes again from their joint positions. Nothing is simulated, so clips show what was stored."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from annotators.segments import Frames, Renderer, Segment
from data_cards.base.errors import PrefkitError
from datagen.metaworld.graphics.cameras import VIEWS, camera_of, known_view
from datagen.metaworld.graphics.opengl import open_context
from datagen.metaworld.graphics.scene import Scene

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
                scene.free()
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
