"""SAPIEN's frames, drawn from stored poses. A swapped twin is the same poses in other colours."""

import warnings
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import Any

import fast_simplification
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from data_cards.format.records import Episode, Floats
from datagen.maniskill import tasks
from datagen.maniskill.scenes import OBSERVATION_FIELDS
from datagen.maniskill.vulkan import Driver

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # SAPIEN announces the Vulkan loader that it ships with
    import sapien


# Triangles kept of each mesh file. The camera sees the hand closely, and the arm from afar.
_TRIANGLES = {"hand": 800, "finger": 200, "link7": 1000, "link6": 1000, "link5": 800}
_FAR_TRIANGLES = 200
_CREASE_COSINE = 0.75
_GOAL = [OBSERVATION_FIELDS.index(f"goal_{axis}") for axis in "xyz"]
_LINE = [(0.008, 0.2, 0.001)]
_CROSS = [(0.01, 0.01, 0.01), (0.07, 0.002, 0.002), (0.002, 0.07, 0.002)]
_MARKERS = {"pick": _CROSS, "place": [(0.035, 0.035, 0.001)], "push": _LINE, "pull": _LINE}
"""The half sizes of a goal's boxes. Each marker reaches out from under the hand, and from a cube that has arrived."""
_UPRIGHT = (0.5**0.5, 0, 0.5**0.5, 0)
"""SAPIEN's cylinders lie along x."""
_PIXEL = np.dtype([("rgb", "V3"), ("alpha", "u1")])
"""NumPy copies one item of three bytes several times as fast as three of one."""
_Frames = NDArray[np.uint8]
_Picture = tuple[NDArray[np.void], NDArray[np.float32]]
"""Each pixel's colour, and its depth from 0 to 1."""


class Renderer:
    """The scene of ``envs`` as its sensor camera sees it, with nothing simulated."""

    def __init__(self, driver: Driver, image_size: int, mesh: tasks.RobotMesh) -> None:
        driver.activate()
        sapien.render.set_camera_shader_dir(str(tasks.SHADER_DIR))
        sapien.render.set_picture_format("Color", "r8g8b8a8unorm")
        self._scene = scene = sapien.Scene()
        self.robot = self._add_robot(mesh)
        self._materials = {size: sapien.render.RenderMaterial() for size in tasks.SIZES}
        self._cubes = {size: self._add_box((tasks.HALF_SIZE[size],) * 3, self._materials[size]) for size in tasks.SIZES}
        table = self._add_box(tasks.TABLE_HALF_SIZE, sapien.render.RenderMaterial(base_color=tasks.TABLE_RGBA))
        table.pose = sapien.Pose(tasks.TABLE_CENTER)
        base, *self._links = filter(None, (_body(link.entity) for link in self.robot.links))
        self._fixed = [base, _body(table)]
        self._camera = scene.add_camera("base", image_size, image_size, tasks.CAMERA_FOV, 0.01, 10)
        self.aim(tasks.CAMERA_EYE, tasks.CAMERA_TARGET)
        self._cylinders: dict[tasks.Size, Any] = {}

    def frames(self, episode: Episode, steps: slice = slice(None)) -> _Frames:
        looks = episode.attributes
        return self.render(np.asarray(episode.sim_states)[steps], looks["large_color"], looks.get("large_shape"))

    def render(self, sim_states: NDArray[np.float32], large_color: str, large_shape: str | None = None) -> _Frames:
        """Frames (T, size, size, 3) of ``sim_states`` (T, 23).

        A state is the 9 joint positions, the larger cube's pose and the smaller cube's. With ``large_shape``, one
        of the two is drawn as the upright cylinder that fits inside it.
        """
        for size, color in tasks.cube_colors(large_color).items():
            self._materials[size].base_color = (*tasks.RGB[color], 1)
        bodies = self._bodies(large_shape)
        backdrop, backdrop_depth = self._backdrop
        frames = np.repeat(backdrop[None], len(sim_states), axis=0)
        for frame, state, in_view in zip(frames, sim_states, self._links_in_view(sim_states), strict=True):
            self.robot.qpos = state[:9]
            for cube, pose in zip(bodies, state[9:].reshape(2, 7), strict=True):
                cube.pose = sapien.Pose(pose[:3], pose[3:])
            _show(self._links, in_view)
            pixels, depth = self._picture()
            if (depth == backdrop_depth).any():  # A rare tie, which the order of drawing decides.
                frame[:] = self._picture_with_fixed()[0]
            else:
                np.copyto(frame, pixels, where=depth < backdrop_depth)
        return frames[..., None].view(np.uint8)

    def aim(self, eye: Sequence[float], target: Sequence[float]) -> None:
        """Move the camera. The table and the robot's base never move, so they are drawn now, and not in each frame."""
        self._camera.entity.pose = _camera_pose(eye, target)
        moving = [body for body in map(_body, self._scene.entities) if body and body not in self._fixed]
        _show(moving, repeat(False))
        pixels, depth = self._picture_with_fixed()
        self._backdrop = pixels, np.where(depth < 1, depth, np.inf)  # Two empty pixels are no tie.
        _show(moving, repeat(True))

    def _picture(self) -> _Picture:
        self._scene.update_render()
        self._camera.take_picture()
        return self._camera.get_picture("Color").view(_PIXEL)["rgb"][..., 0], self._camera.get_picture("GbufferDepth")

    def _picture_with_fixed(self) -> _Picture:
        _show(self._fixed, repeat(True))
        picture = self._picture()
        _show(self._fixed, repeat(False))
        return picture

    def _links_in_view(self, sim_states: NDArray[np.float32]) -> list[list[bool]]:
        """SAPIEN would send every triangle to the driver, though most of the arm is outside the picture."""
        boxes = np.empty((len(sim_states), len(self._links), 2, 3))
        for row, state in zip(boxes, sim_states, strict=True):
            self.robot.qpos = state[:9]
            row[:] = [link.get_global_aabb_fast() for link in self._links]
        world_to_clip = self._camera.get_projection_matrix() @ np.linalg.inv(self._camera.get_model_matrix())
        return list(_may_be_seen(boxes, world_to_clip).tolist())

    def _bodies(self, large_shape: str | None) -> list[Any]:
        """What stands for each cube. Whatever else could is hidden."""
        bodies = dict(self._cubes)
        if large_shape is not None:
            size: tasks.Size = "large" if large_shape == "round" else "small"
            if size not in self._cylinders:
                half = tasks.HALF_SIZE[size]
                shape = sapien.render.RenderShapeCylinder(half, half, self._materials[size])
                shape.local_pose = sapien.Pose(q=_UPRIGHT)
                self._cylinders[size] = self._add(shape)
            bodies[size] = self._cylinders[size]
        known = [*self._cubes.values(), *self._cylinders.values()]
        _show(map(_body, known), (entity in bodies.values() for entity in known))
        return list(bodies.values())

    def _add_box(self, half_size: Sequence[float], material: Any) -> Any:
        return self._add(sapien.render.RenderShapeBox(half_size, material))

    def _add(self, shape: Any) -> Any:
        body = sapien.render.RenderBodyComponent()
        body.attach(shape)
        entity = sapien.Entity().add_component(body)
        self._scene.add_entity(entity)
        return entity

    def _add_robot(self, mesh: tasks.RobotMesh) -> Any:
        loader = self._scene.create_urdf_loader()
        builder = loader.load_file_as_articulation_builder(str(tasks.panda_urdf()))
        visuals = {}
        for link in builder.link_builders:
            link.collision_records = []
            if mesh == "simplified":
                visuals[link.name], link.visual_records = link.visual_records, []
        builder.set_initial_pose(sapien.Pose(tasks.ROBOT_POSITION))
        robot = builder.build(fix_root_link=True)
        for link in robot.links:
            for visual in visuals.get(link.name, ()):
                link.entity.add_component(_simplified_body(visual.filename, visual.pose))
        return robot


class GoalRenderer(Renderer):
    """The scene with its goal, which people need and the stored videos must not show."""

    def __init__(self, driver: Driver, task: str) -> None:
        super().__init__(driver, tasks.CLIP_SIZE, "simplified" if driver.software else "full")
        green = sapien.render.RenderMaterial(base_color=(0.0, 1.0, 0.0, 1.0))
        self._marker = [self._add_box(half_size, green) for half_size in _MARKERS[task]]

    def clip(self, episode: Episode, steps: slice, view: str) -> _Frames:
        for box in self._marker:
            box.pose = sapien.Pose(episode.observations[0, _GOAL])
        self.aim(*tasks.VIEWS[view])
        return self.frames(episode, steps)


# Building a renderer costs more than an episode, and it keeps no state, so a process shares one of each kind.
shared_renderer = cache(Renderer)
shared_goal_renderer = cache(GoalRenderer)


def _body(entity: Any) -> Any:
    return entity.find_component_by_type(sapien.render.RenderBodyComponent)


def _show(bodies: Iterable[Any], shown: Iterable[bool]) -> None:
    for body, visible in zip(bodies, shown, strict=False):
        if body.visibility != visible:
            body.visibility = visible


def _may_be_seen(boxes: Floats, world_to_clip: Floats) -> NDArray[np.bool_]:
    """False for a box that is wholly beyond a side of the picture. ``boxes`` (..., 2, 3) are opposite corners."""
    x, y, _, w = world_to_clip
    sides = np.column_stack([w + x, w - x, w + y, w - y])
    innermost = (boxes[..., None] * sides[:3]).max(axis=-3).sum(axis=-2) + sides[3]
    return np.asarray((innermost >= 0).all(axis=-1))


def _simplified_body(filename: str, pose: Any) -> Any:
    """A link with fewer triangles. Software rendering is bound by the robot's 135,000."""
    parts = sapien.render.RenderShapeTriangleMesh(filename).parts
    share = _TRIANGLES.get(Path(filename).stem, _FAR_TRIANGLES) / sum(len(part.triangles) for part in parts)
    body = sapien.render.RenderBodyComponent()
    for part in parts:
        count = round(share * len(part.triangles))
        if count < 4:  # An indicator lamp, smaller than a pixel.
            continue
        # The files repeat a corner for every triangle, and only shared corners can collapse.
        points, index = np.unique(part.vertices.round(5), axis=0, return_inverse=True)
        faces = index.reshape(-1)[part.triangles]
        if len(faces) > count:  # The default aggressiveness, 7, costs 6 dB against the full mesh.
            points, faces = fast_simplification.simplify(points, faces, target_count=count, agg=3)
        vertices, triangles, normals = _shade(points, faces)
        uvs = np.zeros_like(vertices[:, :2])
        shape = sapien.render.RenderShapeTriangleMesh(vertices, triangles, normals, uvs, part.material)
        shape.local_pose = pose
        body.attach(shape)
    return body


def _camera_pose(eye: Sequence[float], target: Sequence[float]) -> Any:
    forward = np.subtract(target, eye)
    left = np.cross((0, 0, 1), forward)
    axes = np.column_stack([forward, left, np.cross(forward, left)])
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = axes / np.linalg.norm(axes, axis=0), eye
    return sapien.Pose(matrix)


def _shade(points: Floats, faces: NDArray[np.int64]) -> tuple[Floats, NDArray[np.uint32], Floats]:
    """Vertices, triangles and normals. A corner's is the mean of the triangles' that meet there without a crease."""
    a, b, c = points[faces].transpose(1, 0, 2)
    weighted = np.repeat(np.cross(b - a, c - a), 3, axis=0)  # by area
    own, corners = _unit(weighted), faces.reshape(-1)
    at_vertex = csr_array((np.ones(len(corners)), (np.arange(len(corners)), corners)), (len(corners), len(points)))
    corner, neighbour = (at_vertex @ at_vertex.T).nonzero()
    smooth = (own[corner] * own[neighbour]).sum(axis=1) > _CREASE_COSINE
    normals = np.zeros_like(own)
    np.add.at(normals, corner[smooth], weighted[neighbour[smooth]])
    shaded = np.hstack([points[corners], _unit(normals).round(2)]).astype(np.float32)
    _, first, same = np.unique(shaded, axis=0, return_index=True, return_inverse=True)
    # Numbered in the order of their use, most vertices are still in the driver's cache when they are next needed.
    used, triangles = np.unique(first[same], return_inverse=True)
    vertices = shaded[used]
    return vertices[:, :3], triangles.reshape(-1, 3).astype(np.uint32), vertices[:, 3:]


def _unit(vectors: Floats) -> Floats:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-20)
