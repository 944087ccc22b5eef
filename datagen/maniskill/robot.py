"""Where ManiSkill keeps the Panda, found without importing ManiSkill."""

from importlib import metadata
from pathlib import Path


def panda_urdf() -> Path:
    """The robot's description. Its meshes and its SRDF lie beside it."""
    package = metadata.distribution("mani_skill")
    return Path(str(package.locate_file("mani_skill/assets/robots/panda/panda_v2.urdf")))
