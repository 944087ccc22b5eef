"""Finding a Vulkan driver that SAPIEN accepts, or fetching lavapipe, Mesa's software one."""

import asyncio
import json
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from filelock import FileLock

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError, brief
from data_cards.base.files import cache_folder
from datagen.workers import probe

_PROBE = """
import sapien
scene = sapien.Scene([sapien.render.RenderSystem()])
sapien.render.RenderMaterial()
print("device:" + scene.render_system.device.name)
"""
_LAVAPIPE = "mesa-lavapipe>=24.3"  # SAPIEN rejects older ones, such as Debian 12's
_DOWNLOAD_SECONDS = 900
_MESA = "install Mesa 24.3 or later (mesa-vulkan-drivers)"
_SAPIENS_ICD = "sapien/vulkan_library/nvidia_icd.json"
_SEARCHED = {"XDG_CONFIG_DIRS": "/etc/xdg", "XDG_DATA_DIRS": "/usr/local/share:/usr/share"}


@dataclass(frozen=True)
class Driver:
    """A Vulkan device that works. ``icd`` is its manifest, or None for the system's own choice."""

    device: str
    icd: str | None

    @property
    def software(self) -> bool:
        """Whether it renders on the CPU."""
        return self.device.lower().startswith(("llvmpipe", "swiftshader"))

    def activate(self) -> None:
        """Make this process use the driver. Call it before any scene is made: SAPIEN looks only once."""
        os.environ.update(_variables(self.icd))


def installed_driver() -> Driver | None:
    """The system's driver if it works, else the lavapipe fetched earlier, else None."""
    driver = _probe(None)
    if driver is None and (hidden := _hidden_icds()):
        driver = _probe(hidden)
    if driver is None and lavapipe_icd().is_file():
        driver = _probe(str(lavapipe_icd()))
    return driver


@cache
def find_driver(fetch: bool = True) -> Driver:
    """A driver that works, fetching lavapipe into the user's cache if there is none.

    ``fetch=False``, or ``PREFKIT_FETCH_DRIVER=0`` in the environment, declines the download.
    """
    driver, folder = installed_driver(), lavapipe_icd().parent
    if driver is None and not lavapipe_icd().is_file():
        if not fetch or os.environ.get("PREFKIT_FETCH_DRIVER") == "0":
            flag = "PREFKIT_FETCH_DRIVER=0" if fetch else "--no-fetch-driver"
            raise PrefkitError(f"No Vulkan driver works here, and fetching one was declined. Drop {flag}, or {_MESA}.")
        notice(
            f"No Vulkan driver works here. Fetching lavapipe, a software one, from conda-forge "
            f"into {folder} (80 MB, once; PREFKIT_FETCH_DRIVER=0 declines).",
        )
        driver = _probe(str(fetch_lavapipe()))
    if driver is None:
        raise PrefkitError(f"The Vulkan driver in {folder} does not start. Delete that folder to fetch it again.")
    return driver


def _hidden_icds() -> str:
    """The system's manifests. Where ``nvidia-smi`` runs, SAPIEN may point the loader at its own one alone."""
    chosen = os.environ.get("VK_DRIVER_FILES") or os.environ.get("VK_ICD_FILENAMES")
    if not shutil.which("nvidia-smi") or (chosen and not chosen.endswith(_SAPIENS_ICD)):
        return ""
    folders = ":".join(["/etc", *(os.environ.get(name) or default for name, default in _SEARCHED.items())])
    return ":".join(str(icd) for each in folders.split(":") for icd in sorted(Path(each).glob("vulkan/icd.d/*.json")))


def _variables(icd: str | None) -> dict[str, str]:
    # Episodes are spread over processes, so lavapipe's own threads would only compete with them.
    variables = {"LP_NUM_THREADS": os.environ.get("LP_NUM_THREADS", "0")}
    if icd is not None:
        variables |= {"VK_ICD_FILENAMES": icd, "VK_DRIVER_FILES": icd}
    return variables


def _probe(icd: str | None) -> Driver | None:
    """A bad driver crashes, so it is tried in a child."""
    _, found, device = (probe(_PROBE, _variables(icd)) or "").rpartition("device:")
    return Driver(device, icd) if found else None


def lavapipe_icd() -> Path:
    """Where the driver's manifest is, once it has been fetched."""
    return cache_folder() / "lavapipe" / "lavapipe_icd.json"


def fetch_lavapipe() -> Path:
    """Install the driver in the user's cache unless it is there, and return its manifest.

    Needs neither conda nor root. The folder appears whole or not at all.
    """
    icd = lavapipe_icd()
    try:
        icd.parent.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(icd.parent.with_suffix(".lock")):
            if not icd.is_file():
                _install(icd.parent)
    except OSError as error:
        raise PrefkitError(
            f"Cannot write the Vulkan driver to {icd.parent}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a writable folder with 400 MB free."
        ) from error
    return icd


def _install(folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix="fetching-") as name:
        scratch = Path(name)
        try:
            with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already runs an event loop.
                thread.submit(asyncio.run, asyncio.wait_for(_download(scratch), _DOWNLOAD_SECONDS)).result()
        except Exception as error:  # rattler's exceptions share no narrower base
            raise PrefkitError(
                f"No Vulkan driver works here, and fetching lavapipe from conda-forge failed ({brief(error)}). "
                f"Connect to the network and run this again, or {_MESA}."
            ) from error
        prefix, ready = scratch / "prefix", scratch / "ready"
        manifest = json.loads(next(prefix.glob("share/vulkan/icd.d/lvp_icd*.json")).read_text())
        # The libraries find each other by relative paths, so only the manifest needs rewriting.
        manifest["ICD"]["library_path"] = f"./lib/{Path(manifest['ICD']['library_path']).name}"
        ready.mkdir()
        (prefix / "lib").rename(ready / "lib")
        (ready / lavapipe_icd().name).write_text(json.dumps(manifest))
        shutil.rmtree(folder, ignore_errors=True)
        ready.rename(folder)


async def _download(scratch: Path) -> None:
    import rattler

    gateway, system = rattler.Gateway(cache_dir=scratch / "index"), rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [_LAVAPIPE], gateway=gateway, virtual_packages=system)
    await rattler.install(records, scratch / "prefix", cache_dir=scratch / "packages", show_progress=False)
