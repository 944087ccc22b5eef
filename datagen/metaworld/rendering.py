"""Clips and videos of stored episodes, drawn from their joint positions in an OpenGL context that needs no display.

Nothing is simulated, so a frame shows what was stored. Colours are plain, since Meta-World's own are mostly wood on
wood and textures are slow to draw. The robot's meshes are thinned: their 66,000 triangles bound software rendering.
"""

import functools
import importlib
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import mujoco
import numpy as np
from numpy.typing import NDArray

from annotators.segments import Frames, Renderer, Segment
from data_cards import Episode, PrefkitError
from data_cards.base.errors import unknown_name
from data_cards.format.folders import video_configs
from data_cards.format.schema import EncodedFile, encode_videos
from data_cards.store.video import encode_frames
from datagen.metaworld.env import MetaWorldEnv
from datagen.metaworld.tasks import FPS, GOAL, VIEWS, Camera, camera_of
from datagen.rollout import FrameSource

GOAL_RGBA = (0.0, 0.9, 0.1, 1.0)
YELLOW, _PALE, _BLUE = (1.0, 0.8, 0.0), (0.85, 0.85, 0.8), (0.3, 0.45, 0.8)
_TABLE, _HOLE = (0.42, 0.33, 0.26), (0.06, 0.06, 0.08)
_GLASS = (0.6, 0.6, 0.7, 0.25)

_BY_MATERIAL = {
    "table_wood": _TABLE,
    "basic_floor": (0.3, 0.3, 0.32),
    "wall_metal": (0.4, 0.4, 0.42),
    **dict.fromkeys(("wall_brick", "hmr_wood", "peg_block_wood", "shelf_wood"), _PALE),
    **dict.fromkeys(("box_wood", "drawer_beige", "therm_metal_green", "window_red", "dl_metal2"), _BLUE),
    **dict.fromkeys(("block_wood", "block_red", "obj_green", "asmbly_green", "puck_black", "plug_black"), YELLOW),
    **dict.fromkeys(("dl_metal", "drawer_white", "window_white", "stick_blue", "bskt_orange"), YELLOW),
    **dict.fromkeys(("faucet_red", "hmr_red", "hdlprs_red", "dial_red", "btn_red", "lever_blue"), YELLOW),
    **dict.fromkeys(("btn_yellow", "dial_metal"), _BLUE),
}
_BY_BODY = dict.fromkeys(("obj", "mug", "top_link", "cmbutton", "nail_link"), YELLOW)
_BY_TASK_AND_BODY = {
    ("peg-insert-side", "peg"): YELLOW,
    ("assembly", "asmbly_peg"): YELLOW,
    ("assembly", "peg"): _BLUE,
    ("disassemble", "asmbly_peg"): YELLOW,
    ("disassemble", "peg"): _BLUE,
    ("coffee-button", "mug"): _PALE,
    ("coffee-pull", "cmbutton"): _PALE,
    ("coffee-push", "cmbutton"): _PALE,
    ("door-lock", "door_link"): _BLUE,
    ("door-unlock", "door_link"): _BLUE,
    ("reach", "obj"): _PALE,
    ("reach-wall", "obj"): _PALE,
}
_WITH_HOLE = ("hand-insert", "pick-out-of-hole", "sweep-into")


def paint(model: Any, task: str) -> None:
    """Most objects and handles become yellow, walls pale, and the bottom of a hole dark. Only the goal is green."""
    for geom in map(model.geom, range(model.ngeom)):
        body, material = model.body(geom.bodyid[0]).name, model.material(geom.matid[0]).name if geom.matid >= 0 else ""
        color = _BY_TASK_AND_BODY.get((task, body)) or _BY_BODY.get(body) or _BY_MATERIAL.get(material)
        if task in _WITH_HOLE and body == "tablelink" and np.allclose(geom.size[:2], (0.7, 0.4)):
            color = _HOLE  # The slab under the table's top, which shows through the hole.
        if color:
            geom.matid, geom.rgba = -1, (*color, 1)
        elif (task, body) == ("coffee-button", "cm_link"):
            geom.matid, geom.rgba = -1, _GLASS  # A pressed button is wholly inside the machine.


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
    """Make it, use it and close it while one OpenGL context is current."""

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
        if not np.allclose(self.reset(episode.seed), episode.observations[0, GOAL], atol=1e-4):
            raise PrefkitError(
                f"This Meta-World lays out {episode.task} differently from the one that made the dataset, so clips "
                "would mislead. Install the versions in the dataset's manifest.json."
            )

    def reset(self, seed: int | None) -> NDArray[np.float32]:
        """Take the layout of ``seed``, and give its goal."""
        goal = self.env.reset(seed=seed)[0][GOAL].astype(np.float32)
        self._goal = goal + np.array([0, 0, _RAISED.get(self.env.task, 0)])
        return goal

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

    def close(self) -> None:
        self._context.free()

    def _mark_goal(self) -> None:
        ball = self.shapes.geoms[self.shapes.ngeom]
        size, rgba = np.full(3, _GOAL_RADIUS), np.array(GOAL_RGBA, np.float32)
        mujoco.mjv_initGeom(ball, mujoco.mjtGeom.mjGEOM_SPHERE, size, self._goal, np.eye(3).ravel(), rgba)
        ball.objtype, ball.objid, ball.segid = mujoco.mjtObj.mjOBJ_UNKNOWN, -1, self.shapes.ngeom
        self.shapes.ngeom += 1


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
        self._scenes: dict[tuple[str, int, int], Scene] = {}

    def __call__(self, segment: Segment) -> Frames:
        return self._draw(VIEWS[0], segment)

    def view(self, name: str) -> Renderer:
        """Draws one of ``views``, from the same thread. This object's ``close`` frees it too."""
        if name not in VIEWS:
            raise unknown_name("view", name, VIEWS)
        return functools.partial(self._draw, name)

    def camera(self, env: MetaWorldEnv, view: str, size: int) -> FrameSource:
        """Draws ``env`` as it stands, as :func:`video_files` would have."""
        if view not in VIEWS:
            raise unknown_name("camera", view, VIEWS)
        _draw_in_one_thread()

        def frame() -> NDArray[np.uint8]:
            scene = self._scene(env.task, size, size)
            if scene.env.np_random_seed != env.np_random_seed:
                scene.reset(env.np_random_seed)
            return scene.draw(env.sim.data.qpos.astype(np.float32), camera_of(env.task, view)).copy()

        return frame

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
        scene, camera = self._scene(episode.task, WIDTH, HEIGHT), camera_of(episode.task, view)
        scene.lay_out(episode)
        return np.stack([scene.draw(state, camera) for state in episode.sim_states[segment.start : segment.stop + 1]])

    def _scene(self, task: str, width: int, height: int) -> Scene:
        self._gl = self._gl or open_context(WIDTH, HEIGHT)
        self._gl.make_current()
        if (key := (task, width, height)) not in self._scenes:
            self._scenes[key] = Scene(*key)
        return self._scenes[key]


def _draw_in_one_thread() -> None:
    """Episodes are spread over processes, so the software renderer's own threads would only compete with them."""
    os.environ.setdefault("LP_NUM_THREADS", "0")


@contextmanager
def _worker_context(size: int) -> Iterator[str]:
    """Gives the name of the device that draws."""
    _draw_in_one_thread()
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
    cameras: Sequence[str], size: int, device: str, split: str, index: int, episodes: Sequence[Episode], stride: int = 1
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
                states = np.asarray(episode.sim_states)
                drawn = (scene.draw(state, camera_of(task, view)) for state in states[::stride])
                frames = itertools.islice((frame for frame in drawn for _ in range(stride)), len(states))
                videos[view][episode.episode_id] = encode_frames(frames, fps=FPS)
    return [encode_videos(split, index, videos[view], config) for view, config in video_configs(cameras).items()]
