"""What must be installed before ManiSkill is imported: a wrong NumPy crashes it with no message."""

import ctypes
import platform
from importlib import metadata

from data_cards.base.errors import PrefkitError

_EXTRA = ("mani_skill", "sapien", "mplib", "fast_simplification", "py-rattler")
_INSTALL = "pip install '.[maniskill]'"


def require_maniskill() -> None:
    """Raise with the fix unless ManiSkill and its planner can run here. Imports neither."""
    require_extra()
    require_compatible_numpy()
    # ManiSkill imports OpenCV, which needs two libraries that slim containers lack.
    for library in ("libGL.so.1", "libglib-2.0.so.0") if _major_version("opencv-python") else ():
        try:
            ctypes.CDLL(library)
        except OSError:
            fix = "On Debian or Ubuntu run: sudo apt-get install libgl1 libglib2.0-0"
            raise PrefkitError(f"ManiSkill needs the system library {library}. {fix}") from None


def require_extra() -> None:
    """The extra ``maniskill`` is installed. Its mplib has wheels for Linux on x86-64 only, up to Python 3.12."""
    system, machine = platform.system(), platform.machine()
    if (system, machine) != ("Linux", "x86_64"):
        raise PrefkitError(
            f"ManiSkill's planner runs on Linux x86-64 only, and this is {system} {machine}. "
            "Generate the dataset on such a machine and copy it here; training works anywhere."
        )
    if tuple(map(int, platform.python_version_tuple()[:2])) > (3, 12):
        raise PrefkitError(
            f"ManiSkill's planner has no build for Python {platform.python_version()}. "
            f"Make an environment with Python 3.11 or 3.12, and in prefkit's checkout run: {_INSTALL}"
        )
    if missing := [name for name in _EXTRA if _major_version(name) is None]:
        raise PrefkitError(f"The ManiSkill extra lacks {', '.join(missing)}. In prefkit's checkout, run: {_INSTALL}")


def require_compatible_numpy() -> None:
    """mplib segfaults under NumPy 2, and pyarrow 26 refuses NumPy 1. Neither declares it."""
    numpy_2 = (_major_version("numpy") or 0) >= 2
    if numpy_2 and _major_version("mplib") is not None:
        cause = f"mplib, the motion planner, crashes under NumPy {metadata.version('numpy')}"
    elif not numpy_2 and (_major_version("pyarrow") or 0) >= 26:
        cause = f"pyarrow {metadata.version('pyarrow')} does not load under NumPy 1"
    else:
        return
    raise PrefkitError(f"{cause}. Run: pip install 'numpy<2' 'pyarrow>=24,<26'")


def _major_version(package: str) -> int | None:
    try:
        return int(metadata.version(package).split(".")[0])
    except metadata.PackageNotFoundError:
        return None
