"""Drawing stored episodes again from their joint positions. Nothing is simulated, so clips show what was stored."""

import importlib
import os
import sys
from typing import Any

import mujoco
import numpy as np
from numpy.typing import NDArray

from annotators.segments import Segment
from data_cards.base.errors import PrefkitError
from data_cards.format.records import Episode
from datagen.metaworld.env import MetaWorldEnv
from datagen.metaworld.tasks import GOAL

WIDTH, HEIGHT = 384, 288
_COSTLY = ("mjRND_SHADOW", "mjRND_REFLECTION", "mjRND_SKYBOX", "mjRND_HAZE")


class MetaWorldRenderer:
    """Called with a segment, returns its ``length + 1`` observations as RGB frames. Call it from one thread."""

    def __init__(self) -> None:
        self._gl: Any = None
        self._stages: dict[str, _Stage] = {}

    def __call__(self, segment: Segment) -> NDArray[np.uint8]:
        episode = segment.episode
        if episode.sim_states is None or episode.seed is None:
            raise PrefkitError(f"The episodes of {episode.task} have no simulator states to draw clips from.")
        self._gl = self._gl or _open_gl()
        self._gl.make_current()
        if episode.task not in self._stages:
            self._stages[episode.task] = _Stage(episode.task)
        stage = self._stages[episode.task]
        stage.lay_out(episode)
        return np.stack([stage.draw(state) for state in episode.sim_states[segment.start : segment.stop + 1]])

    def close(self) -> None:
        """Free the graphics memory, from the thread that drew."""
        for stage in self._stages.values():
            stage.context.free()
        if self._gl is not None:
            self._gl.free()
        self._gl, self._stages = None, {}


class _Stage:
    """One task's scene, and a camera that looks along the table, so that a wall is seen edge on and hides nothing."""

    def __init__(self, task: str) -> None:
        self.env = MetaWorldEnv(task)
        model = self.env.sim.model
        model.vis.global_.offwidth, model.vis.global_.offheight = WIDTH, HEIGHT
        model.vis.quality.offsamples = model.vis.quality.shadowsize = 0
        # The wall is brown on a brown table, and hard to make out without shadows.
        wall = model.geom_bodyid == mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_BODY, "wall")
        model.geom_matid[wall], model.geom_rgba[wall] = -1, (0.85, 0.8, 0.6, 1)
        self.context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        self._scene = mujoco.MjvScene(model, maxgeom=1000)
        for effect in _COSTLY:
            self._scene.flags[getattr(mujoco.mjtRndFlag, effect)] = False
        self._camera, self._options = mujoco.MjvCamera(), mujoco.MjvOption()
        self._camera.lookat[:] = 0, 0.68, 0.12
        self._camera.distance, self._camera.azimuth, self._camera.elevation = 1.0, 172, -28

    def lay_out(self, episode: Episode) -> None:
        """Put the goal and the furniture where they were. They are in the model, not in the joint positions."""
        observation, _ = self.env.reset(seed=episode.seed)
        if not np.allclose(observation[GOAL], episode.observations[0, GOAL], atol=1e-4):
            raise PrefkitError(
                f"This Meta-World lays out {episode.task} differently from the one that made the dataset, so clips "
                "would mislead. Install the versions in the dataset's manifest.json."
            )

    def draw(self, joints: NDArray[Any]) -> NDArray[np.uint8]:
        sim = self.env.sim
        sim.data.qpos[:] = joints
        mujoco.mj_kinematics(sim.model, sim.data)
        mujoco.mj_comPos(sim.model, sim.data)
        mujoco.mj_camlight(sim.model, sim.data)
        for site in sim._target_site_config:
            sim._set_pos_site(*site)
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(sim.model, sim.data, self._options, None, self._camera, everything, self._scene)
        frame, viewport = np.empty((HEIGHT, WIDTH, 3), np.uint8), mujoco.MjrRect(0, 0, WIDTH, HEIGHT)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self.context)
        mujoco.mjr_render(viewport, self._scene, self.context)
        mujoco.mjr_readPixels(frame, None, viewport, self.context)
        return frame[::-1]  # OpenGL's first row is the lowest.


def _open_gl() -> Any:
    """A context that needs no display: EGL on Linux, unless ``MUJOCO_GL`` names another."""
    headless = sys.platform == "linux" and not os.environ.get("MUJOCO_GL")
    try:
        return (importlib.import_module("mujoco.egl") if headless else mujoco).GLContext(WIDTH, HEIGHT)
    except Exception as error:
        raise PrefkitError(
            f"MuJoCo cannot draw here ({type(error).__name__}: {error}). Install Mesa's EGL (on Debian or Ubuntu: "
            "apt-get install libegl1 libgl1 libgl1-mesa-dri), or set MUJOCO_GL to osmesa or glfw."
        ) from None
