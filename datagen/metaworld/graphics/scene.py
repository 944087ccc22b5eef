"""One task's scene, set from stored joint positions. Nothing is simulated, so a frame shows what was stored."""

from typing import Any

import mujoco
import numpy as np
from numpy.typing import NDArray

from data_cards.base.errors import PrefkitError
from data_cards.format.records import Episode
from datagen.metaworld.env import MetaWorldEnv
from datagen.metaworld.graphics.cameras import Camera
from datagen.metaworld.graphics.colors import GOAL_RGBA, paint
from datagen.metaworld.graphics.meshes import thin_robot
from datagen.metaworld.tasks import GOAL

UNMARKED = (
    "button-press",
    "button-press-topdown",
    "button-press-topdown-wall",
    "button-press-wall",
    "coffee-button",
    "drawer-close",
    "hammer",
    "peg-insert-side",
    "plate-slide",
    "window-close",
    "window-open",
)
"""Their goal lies inside the thing to be pressed, hit, shut or entered, where a ball would be hidden."""
_RAISED = {"dial-turn": 0.04}
"""How far above the goal its ball is drawn, in metres. The dial turns through the place itself."""
_GOAL_RADIUS = 0.017
_HALF_FIELD = 0.5
"""Half of a frame's width, at a metre from the camera. A square frame so holds all that a wider one does."""
_COSTLY = ("mjRND_SHADOW", "mjRND_REFLECTION", "mjRND_SKYBOX", "mjRND_HAZE")


class Scene:
    """Make it, use it and free it while one OpenGL context is current."""

    def __init__(self, task: str, width: int, height: int) -> None:
        self.env = MetaWorldEnv(task)
        model = self.env.sim.model
        paint(model, task)
        thin_robot(model)
        model.vis.global_.offwidth, model.vis.global_.offheight = width, height
        model.vis.global_.fovy = 2 * np.degrees(np.arctan(_HALF_FIELD * height / width))
        model.vis.quality.offsamples = model.vis.quality.shadowsize = 0
        model.vis.quality.numslices, model.vis.quality.numstacks, model.vis.quality.numquads = 14, 6, 1
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        self.shapes = mujoco.MjvScene(model, maxgeom=1000)
        """What the last frame showed. The goal's ball, if any, comes last."""
        for effect in _COSTLY:
            self.shapes.flags[getattr(mujoco.mjtRndFlag, effect)] = False
        self._camera, self._options = mujoco.MjvCamera(), mujoco.MjvOption()
        # Meta-World's own markers are of any colour, and some are not at the goal.
        self._options.sitegroup[:] = 0
        self._viewport, self._goal = mujoco.MjrRect(0, 0, width, height), np.zeros(3)

    def lay_out(self, episode: Episode) -> None:
        """Put the goal and the furniture where they were. They are in the model, not in the joint positions."""
        observation, _ = self.env.reset(seed=episode.seed)
        if not np.allclose(observation[GOAL], episode.observations[0, GOAL], atol=1e-4):
            raise PrefkitError(
                f"This Meta-World lays out {episode.task} differently from the one that made the dataset, so clips "
                "would mislead. Install the versions in the dataset's manifest.json."
            )
        self._goal = episode.observations[0, GOAL] + np.array([0, 0, _RAISED.get(episode.task, 0)])

    def draw(self, joints: NDArray[Any], camera: Camera) -> NDArray[np.uint8]:
        model, data, lens = self.env.sim.model, self.env.sim.data, self._camera
        data.qpos[:] = joints
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        mujoco.mj_camlight(model, data)
        lens.azimuth, lens.elevation, lens.lookat[:], lens.distance = camera
        mujoco.mjv_updateScene(model, data, self._options, None, lens, mujoco.mjtCatBit.mjCAT_ALL, self.shapes)
        if self.env.task not in UNMARKED:
            self._mark_goal()
        frame = np.empty((self._viewport.height, self._viewport.width, 3), np.uint8)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        mujoco.mjr_render(self._viewport, self.shapes, self._context)
        mujoco.mjr_readPixels(frame, None, self._viewport, self._context)
        return frame[::-1]  # OpenGL's first row is the lowest.

    def free(self) -> None:
        self._context.free()

    def _mark_goal(self) -> None:
        ball = self.shapes.geoms[self.shapes.ngeom]
        size, rgba = np.full(3, _GOAL_RADIUS), np.array(GOAL_RGBA, np.float32)
        mujoco.mjv_initGeom(ball, mujoco.mjtGeom.mjGEOM_SPHERE, size, self._goal, np.eye(3).ravel(), rgba)
        ball.objtype, ball.objid, ball.segid = mujoco.mjtObj.mjOBJ_UNKNOWN, -1, self.shapes.ngeom
        self.shapes.ngeom += 1
