import pytest

from datagen.maniskill.graphics.vulkan import find_driver


@pytest.fixture(scope="session", autouse=True)
def driver():
    """SAPIEN looks for drivers once in a process, so one is chosen before any test makes a scene."""
    found = find_driver()
    found.activate()
    return found
