"""Thinning the robot's meshes. Software rendering is bound by their 66,000 triangles."""

from typing import Any

import mujoco
import numpy as np

_CELL = 0.015
_HAND_CELL = 0.008
"""In metres. The corners within a cell of this side become one."""


def thin_robot(model: Any) -> None:
    """Leave out most of the robot's triangles. Vertices stay as they are, and so does the physics."""
    robot = model.body_rootid[model.geom_bodyid] == model.body("base").id
    for geom in np.flatnonzero(robot & (model.geom_type == mujoco.mjtGeom.mjGEOM_MESH)):
        is_hand = model.geom_bodyid[geom] == model.body("right_hand").id
        _thin(model, model.geom_dataid[geom], _HAND_CELL if is_hand else _CELL)


def _thin(model: Any, mesh: int, cell: float) -> None:
    points = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]].astype(float)
    rows = model.mesh_faceadr[mesh] + np.arange(model.mesh_facenum[mesh])
    cells = np.unique(np.floor(points / cell), axis=0, return_inverse=True)[1].reshape(-1)
    # A cell's outermost corner stands for it, so that a tube does not shrink.
    order = np.lexsort((-np.linalg.norm(points - points.mean(axis=0), axis=1), cells))
    chosen = order[np.unique(cells[order], return_index=True)[1]]
    faces = chosen[cells[model.mesh_face[rows]]]
    whole = np.flatnonzero((faces != np.roll(faces, 1, axis=1)).all(axis=1))
    kept = whole[np.unique(np.sort(faces[whole], axis=1), axis=0, return_index=True)[1]]
    model.mesh_face[rows[: len(kept)]] = faces[kept]
    model.mesh_facenormal[rows[: len(kept)]] = model.mesh_facenormal[rows[kept]]
    model.mesh_facenum[mesh] = len(kept)
