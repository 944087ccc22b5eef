"""An OpenGL context that needs no display."""

import importlib
import os
import sys
from typing import Any

import mujoco

from data_cards.base.errors import PrefkitError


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


def device_name() -> str:
    """What draws in the current context."""
    gl = importlib.import_module("OpenGL.GL")  # Only once MuJoCo has chosen PyOpenGL's platform.
    return gl.glGetString(gl.GL_RENDERER).decode()
