"""Machines that are not ready get a fix before any work, and never a crash."""

import asyncio
import json
from importlib import metadata

import pytest

from data_cards import PrefkitError
from datagen import ManiSkillSettings, generate_maniskill
from datagen.maniskill import requirements, vulkan


def pretend_installed(monkeypatch, **versions):
    real = metadata.version

    def version(name):
        if name in versions and versions[name] is None:
            raise metadata.PackageNotFoundError(name)
        return versions.get(name) or real(name)

    monkeypatch.setattr(metadata, "version", version)


@pytest.fixture
def no_driver(monkeypatch, tmp_path):
    """A machine whose only driver is a broken one, with an empty cache."""
    broken = tmp_path / "broken.json"
    broken.write_text(json.dumps({"file_format_version": "1.0.0", "ICD": {"library_path": "./absent.so"}}))
    for variable in ("VK_ICD_FILENAMES", "VK_DRIVER_FILES"):
        monkeypatch.setenv(variable, str(broken))
    fetched = vulkan.lavapipe_icd()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    vulkan.find_driver.cache_clear()
    yield fetched
    vulkan.find_driver.cache_clear()


@pytest.mark.parametrize(
    ("versions", "fix"),
    [
        ({"mplib": None}, r"lacks mplib.*\.\[maniskill\]"),
        ({"numpy": "2.3.0"}, "crashes under NumPy 2.3.0.*'numpy<2'"),
        ({"numpy": "1.26.4", "pyarrow": "26.0.0"}, "pyarrow 26.0.0.*<26"),
    ],
)
def test_wrong_packages_are_refused_before_any_work(monkeypatch, tmp_path, versions, fix):
    pretend_installed(monkeypatch, **versions)
    with pytest.raises(PrefkitError, match=fix):
        generate_maniskill(ManiSkillSettings(), tmp_path / "data")
    assert not (tmp_path / "data").exists()


def test_numpy_2_is_fine_without_the_planner(monkeypatch):
    pretend_installed(monkeypatch, numpy="2.3.0", pyarrow="26.0.0", mplib=None)
    assert requirements.require_compatible_numpy() is None


def test_another_platform_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    with pytest.raises(PrefkitError, match=r"x86-64.*aarch64"):
        generate_maniskill(ManiSkillSettings(), tmp_path / "data")


@pytest.mark.parametrize("by_variable", [False, True])
def test_the_download_can_be_declined(no_driver, monkeypatch, tmp_path, by_variable):
    if by_variable:
        monkeypatch.setenv("PREFKIT_FETCH_DRIVER", "0")
    with pytest.raises(PrefkitError, match=r"declined.*--obs state"):
        generate_maniskill(ManiSkillSettings(), tmp_path / "data", fetch_driver=by_variable)
    assert not (tmp_path / "data").exists()
    assert not vulkan.lavapipe_icd().parent.exists()


def test_a_failed_download_names_the_ways_out_and_leaves_nothing(no_driver, monkeypatch, tmp_path):
    async def offline(scratch):
        (scratch / "half").write_text("")
        raise ConnectionError("no route")

    monkeypatch.setattr(vulkan, "_download", offline)
    with pytest.raises(PrefkitError, match=r"no route.*Mesa 24.3.*--obs state"):
        generate_maniskill(ManiSkillSettings(), tmp_path / "data")
    assert [path for path in (tmp_path / "cache/prefkit").iterdir() if path.suffix != ".lock"] == []


def test_a_broken_system_driver_gives_way_to_the_cached_one(no_driver, monkeypatch):
    if not no_driver.exists():
        pytest.skip("this machine has a driver of its own, so lavapipe was never fetched")
    monkeypatch.setenv("XDG_CACHE_HOME", str(no_driver.parents[2]))
    driver = vulkan.find_driver(fetch=False)
    assert (driver.software, driver.icd) == (True, str(no_driver))


def test_the_systems_mesa_is_found_though_sapien_hides_it(no_driver, monkeypatch, tmp_path):
    if not no_driver.exists():
        pytest.skip("this machine has a driver of its own, so lavapipe was never fetched")
    (mesa := tmp_path / "vulkan/icd.d/lvp_icd.json").parent.mkdir(parents=True)
    mesa.write_text(no_driver.read_text().replace("./lib", f"{no_driver.parent}/lib"))
    (tmp_path / "nvidia-smi").symlink_to("/bin/true")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("XDG_DATA_DIRS", str(tmp_path))
    for variable in ("VK_ICD_FILENAMES", "VK_DRIVER_FILES"):
        monkeypatch.delenv(variable)
    assert str(mesa) in vulkan.find_driver(fetch=False).icd


def test_a_driver_that_crashes_is_only_a_driver_that_does_not_work(monkeypatch):
    monkeypatch.setattr(vulkan, "_PROBE", "import os; print('device:x', flush=True); os.kill(os.getpid(), 9)")
    assert vulkan.installed_driver() is None


def test_the_download_starts_inside_a_notebooks_event_loop(no_driver, monkeypatch):
    async def reached(scratch):
        raise ConnectionError("the download began")

    async def cell():
        vulkan.fetch_lavapipe()

    monkeypatch.setattr(vulkan, "_download", reached)
    with pytest.raises(PrefkitError, match="the download began"):
        asyncio.run(cell())
