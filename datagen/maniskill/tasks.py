"""The four tasks and the scene that they share. Lengths are in metres, with the table at z = 0."""

from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

Color = Literal["red", "blue"]
Size = Literal["large", "small"]
Side = Literal["left", "right"]
Shape = Literal["round", "square"]
Cue = Literal["color", "position", "shape"]
Cause = Literal["size", "color"]
RobotMesh = Literal["simplified", "full"]

SEGMENT_LENGTH = 64
REASON = "the cube is larger"
REASON_KEY = "larger"
REWARD_TERMS = ("reach", "grasp", "goal", "success")
MAX_REWARD = 5.0

SIZES: tuple[Size, Size] = ("large", "small")
HALF_SIZE: dict[Size, float] = {"large": 0.025, "small": 0.015}
RGB: dict[Color, tuple[float, float, float]] = {"red": (1.0, 0.0, 0.0), "blue": (0.0, 0.0, 1.0)}

ROBOT_POSITION = (-0.615, 0.0, 0.0)
TABLE_CENTER = (-0.12, 0.0, -0.05)
TABLE_HALF_SIZE = (5.0, 5.0, 0.05)  # It fills the picture.
TABLE_RGBA = (0.25, 0.23, 0.2, 1.0)
CAMERA_EYE = (0.44, 0.0, 0.29)
CAMERA_TARGET = (-0.02, 0.0, 0.05)
CAMERA_FOV = 0.8
SHADER_DIR = Path(__file__).parent / "shader"
CONTROL_HZ = 20
MAX_STEPS = 200


@dataclass(frozen=True)
class Task:
    """One way to handle the larger cube. ``large_color`` is that cube's colour in training."""

    name: str
    env_id: str
    instruction: str
    large_color: Color

    @property
    def slides(self) -> bool:
        """Whether the cube is slid to a line of constant x, rather than carried to a point."""
        return self.name in ("push", "pull")


TASKS = {
    task.name: task
    for task in (
        Task("pick", "PickLargerCube-v1", "pick up the larger cube", "red"),
        Task("push", "PushLargerCube-v1", "push the larger cube", "blue"),
        Task("place", "PlaceLargerCube-v1", "place the larger cube", "blue"),
        Task("pull", "PullLargerCube-v1", "pull the larger cube", "red"),
    )
}
NEUTRAL_INSTRUCTIONS = {"pick": "pick up a cube", "push": "push a cube", "place": "place a cube", "pull": "pull a cube"}


def other_color(color: Color) -> Color:
    """The colour of the other cube."""
    return "blue" if color == "red" else "red"


Point = tuple[float, float, float]

CLIP_SIZE = 320
VIEWS: dict[str, tuple[Point, Point]] = {
    "front": ((0.56, 0.0, 0.36), (-0.02, 0.0, 0.08)),
    "side": ((0.14, -0.6, 0.36), (-0.02, 0.0, 0.08)),
}
"""Where each stands, and what it looks at."""


def panda_urdf() -> Path:
    """The robot's description. Its meshes and its SRDF lie beside it."""
    package = metadata.distribution("mani_skill")
    return Path(str(package.locate_file("mani_skill/assets/robots/panda/panda_v2.urdf")))
