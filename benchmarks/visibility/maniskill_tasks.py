"""What can be seen in ManiSkill's planned episodes. It draws with SAPIEN, so it needs a process without OpenGL."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from shares import Seen, goal_in_either_view, in_one_view

from data_cards.format.records import Episode
from datagen.maniskill.scenes import COLOR
from datagen.maniskill.tasks import VIEWS
from datagen.maniskill.vulkan import find_driver


def measure(episodes: list[Episode]) -> Seen:
    """The shader is matte and nothing is smoothed, so with the fingers painted, a frame's pure colours are masks."""
    find_driver().activate()
    from datagen.maniskill.rendering import GoalRenderer

    renderer, first = GoalRenderer(find_driver(), episodes[0].task), episodes[0]
    steps = np.linspace(0, len(first), 3).astype(int)
    frames = [renderer.clip(first, slice(step, step + 1), view)[0] for view in VIEWS for step in steps]
    _paint_fingers(renderer.robot)
    rows = []
    for episode in episodes:
        color = COLOR.of_cube(episode.attributes[COLOR.attribute], episode.attributes["target"])
        pixels = np.stack([_pixels(renderer.clip(episode, slice(None), view), color) for view in VIEWS], axis=1)
        rows.append([in_one_view(pixels), goal_in_either_view(pixels)])
    return Seen(dict(zip(("until_success", "goal"), np.min(rows, axis=0), strict=True)), frames)


def _paint_fingers(robot: Any) -> None:
    for link in (link for link in robot.links if link.name in ("panda_leftfinger", "panda_rightfinger")):
        for body in link.entity.components:
            for shape in getattr(body, "render_shapes", ()):
                for part in shape.parts:
                    part.material.base_color = (1, 1, 0, 1)


def _pixels(frames: NDArray[np.uint8], color: str) -> NDArray[np.int64]:
    """For each frame, of the fingers, of the cube that is handled, and of the goal."""
    channels = [(1, 1, 0), (1, 0, 0) if color == "red" else (0, 0, 1), (0, 1, 0)]
    return np.stack([((frames > 0) == lit).all(axis=3).sum(axis=(1, 2)) for lit in channels], axis=1)
