import subprocess
import sys

import numpy as np
import pytest

from datagen.maniskill.vulkan import Driver, find_driver

DRAW = """
import sys
import numpy as np
from datagen.maniskill.rendering import Renderer
from datagen.maniskill.vulkan import find_driver
file, size, mesh, color = sys.argv[1:]
np.save(file, Renderer(find_driver(), int(size), mesh).render(np.load(file), color))
"""


@pytest.fixture(scope="session")
def driver():
    return find_driver()


@pytest.fixture(autouse=True)
def nothing_is_drawn_in_this_process(monkeypatch):
    """Lavapipe does not load once OpenGL has, so a test that drew here would pass or fail by what ran before it."""
    monkeypatch.setattr(Driver, "activate", lambda self: pytest.fail("Draw in a process of its own."))


@pytest.fixture
def drawn_elsewhere(tmp_path):
    def draw(size, mesh, states, color):
        np.save(file := tmp_path / "arrays.npy", states)
        subprocess.run([sys.executable, "-P", "-c", DRAW, file, str(size), mesh, color], check=True)
        return np.load(file)

    return draw
