"""The four tasks and the scene that they share. Lengths are in metres, with the table at z = 0."""

from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

Size = Literal["large", "small"]
Cue = Literal["color", "position", "shape"]
Cause = Literal["size", "color"]
RobotMesh = Literal["simplified", "full"]

SEGMENT_LENGTH = 64
REWARD_TERMS = ("reach", "grasp", "goal", "success")
MAX_REWARD = 5.0

SIZES: tuple[Size, Size] = ("large", "small")
HALF_SIZE: dict[Size, float] = {"large": 0.025, "small": 0.015}
RGB = {"red": (1.0, 0.0, 0.0), "blue": (0.0, 0.0, 1.0)}

ROBOT_POSITION = (-0.615, 0.0, 0.0)
TABLE_CENTER = (-0.12, 0.0, -0.05)
TABLE_HALF_SIZE = (5.0, 5.0, 0.05)  # It fills the picture.
TABLE_RGBA = (0.25, 0.23, 0.2, 1.0)
CAMERA_EYE = (0.44, 0.0, 0.29)
CAMERA_TARGET = (-0.02, 0.0, 0.05)
CAMERA_FOV = 0.8
CLIP_SIZE = 320
VIEWS = {"front": ((0.56, 0.0, 0.36), (-0.02, 0.0, 0.08)), "side": ((0.14, -0.6, 0.36), (-0.02, 0.0, 0.08))}
"""The cameras of clips for people: where each stands, and what it looks at."""
SHADER_DIR = Path(__file__).parent / "shader"
CONTROL_HZ = 20
MAX_STEPS = 200


@dataclass(frozen=True)
class Task:
    """One way to handle the larger cube. ``large_color`` is that cube's colour in training."""

    name: str
    env_id: str
    verb: str
    large_color: str

    @property
    def slides(self) -> bool:
        """Whether the cube is slid to a line of constant x, rather than carried to a point."""
        return self.name in ("push", "pull")


TASKS = {
    "pick": Task("pick", "PickLargerCube-v1", "pick up", "red"),
    "push": Task("push", "PushLargerCube-v1", "push", "blue"),
    "place": Task("place", "PlaceLargerCube-v1", "place", "blue"),
    "pull": Task("pull", "PullLargerCube-v1", "pull", "red"),
}


def cube_colors(large_color: str) -> dict[Size, str]:
    return {"large": large_color, "small": "blue" if large_color == "red" else "red"}


def panda_urdf() -> Path:
    """The robot's description. Its meshes and its SRDF lie beside it."""
    package = metadata.distribution("mani_skill")
    return Path(str(package.locate_file("mani_skill/assets/robots/panda/panda_v2.urdf")))
