"""How many pixels of a Meta-World frame show the fingers, the objects and the goal."""

from typing import Any

import mujoco
import numpy as np
from numpy.typing import NDArray

from datagen.metaworld.rendering import UNMARKED, YELLOW, Scene
from datagen.metaworld.tasks import OBJECT, Camera

_OBJECTS = {
    "coffee-button": ["cmbutton"],
    "coffee-pull": ["obj"],
    "coffee-push": ["obj"],
}
"""Elsewhere each body with a joint is an object."""
_HANDLES = ("door-close", "door-open", "drawer-close", "drawer-open", "window-close", "window-open")
"""Only the handle counts, since a corner of a door says little."""
_GOAL_BODIES = {"coffee-button": "cmbutton", "hammer": "nail_link", "peg-insert-side": "box"}
_GOAL_BODIES |= {"window-close": "window", "window-open": "window"}
_GOAL_BODIES |= {"drawer-close": "drawercase_link", "plate-slide": "puck_goal"}
_BALL = -1
_NOTHING = -2


class Masks:
    """It turns ``scene`` into one that draws segmentation masks."""

    def __init__(self, scene: Scene) -> None:
        self._scene, task, model = scene, scene.env.task, scene.env.sim.model
        scene.shapes.flags[mujoco.mjtRndFlag.mjRND_SEGMENT] = scene.shapes.flags[mujoco.mjtRndFlag.mjRND_IDCOLOR] = True
        jointed = np.flatnonzero((model.body_jntnum > 0) & (model.body_rootid != model.body("base").id))
        objects = [_geoms(model, body) for body in _OBJECTS.get(task, jointed)]
        if task in _HANDLES:
            handle = scene.env.reset(seed=0)[0][OBJECT]
            near = np.linalg.norm(scene.env.sim.data.geom_xpos - handle, axis=1) < 0.15
            objects = [[geom for geom in objects[0] if near[geom] and np.allclose(model.geom_rgba[geom, :3], YELLOW)]]
        self._fingers, self._objects = _geoms(model, "leftpad") + _geoms(model, "rightpad"), objects
        self._goal = _geoms(model, _GOAL_BODIES.get(task, "button")) if task in UNMARKED else [_BALL]

    def pixels(self, joints: NDArray[Any], camera: Camera) -> tuple[int, int, int]:
        """Of the fingers, of the least visible object, and of the goal."""
        frame, shapes = self._scene.draw(joints, camera).astype(int), self._scene.shapes
        counts = np.bincount((frame[..., 0] + (frame[..., 1] << 8)).ravel(), minlength=shapes.ngeom + 1)
        owners = np.full(len(counts), _NOTHING)
        for shape in shapes.geoms[: shapes.ngeom]:
            owners[shape.segid + 1] = shape.objid

        def of(geoms: list[int]) -> int:
            return int(counts[np.isin(owners, geoms)].sum())

        return of(self._fingers), min(map(of, self._objects)), of(self._goal)


def _geoms(model: Any, body: str | int) -> list[int]:
    """Those of ``body`` and of all that is fixed to it."""
    inside = {model.body(body).id}
    for child, parent in enumerate(model.body_parentid):  # A parent comes before its children.
        if parent in inside and not model.body_jntnum[child]:
            inside.add(child)
    return [geom for geom, owner in enumerate(model.geom_bodyid) if owner in inside]
