"""The scene with its goal, which people need and the stored videos must not show."""

import warnings
from functools import cache

import numpy as np
from numpy.typing import NDArray

from data_cards.format.records import Episode
from datagen.maniskill.confounds import COLOR, SHAPE
from datagen.maniskill.graphics.rendering import Renderer
from datagen.maniskill.graphics.views import CLIP_SIZE, VIEWS
from datagen.maniskill.graphics.vulkan import Driver
from datagen.maniskill.observations import OBSERVATION_FIELDS

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # SAPIEN announces the Vulkan loader that it ships with
    import sapien

_GOAL = [OBSERVATION_FIELDS.index(f"goal_{axis}") for axis in "xyz"]
_GREEN = (0.0, 1.0, 0.0, 1.0)
_LINE = [(0.008, 0.2, 0.001)]
_CROSS = [(0.01, 0.01, 0.01), (0.07, 0.002, 0.002), (0.002, 0.07, 0.002)]
_MARKERS = {"pick": _CROSS, "place": [(0.035, 0.035, 0.001)], "push": _LINE, "pull": _LINE}
"""The half sizes of boxes. Each marker reaches out from under the hand, and from a cube that has arrived."""


class GoalRenderer(Renderer):
    def __init__(self, driver: Driver, task: str) -> None:
        super().__init__(driver, CLIP_SIZE, "simplified" if driver.software else "full")
        self._marker = [self.add_box(half_size, _GREEN) for half_size in _MARKERS[task]]

    def clip(self, episode: Episode, steps: slice, view: str) -> NDArray[np.uint8]:
        for box in self._marker:
            box.pose = sapien.Pose(episode.observations[0, _GOAL])
        self.aim(*VIEWS[view])
        looks = episode.attributes
        return self.render(np.asarray(episode.sim_states)[steps], looks[COLOR.attribute], looks.get(SHAPE.attribute))


@cache
def shared_goal_renderer(driver: Driver, task: str) -> GoalRenderer:
    return GoalRenderer(driver, task)
