"""Finding a Vulkan driver that SAPIEN accepts. Drivers are tried in a child: a bad one crashes."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from filelock import FileLock

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError, brief
from data_cards.base.files import cache_folder

_PROBE = """
import sapien
scene = sapien.Scene([sapien.render.RenderSystem()])
sapien.render.RenderMaterial()
print("device:" + scene.render_system.device.name)
"""
_PROBE_SECONDS = 120
_SAPIENS_ICD = "sapien/vulkan_library/nvidia_icd.json"
_SEARCHED = {"XDG_CONFIG_DIRS": "/etc/xdg", "XDG_DATA_DIRS": "/usr/local/share:/usr/share"}
_SOFTWARE_DEVICES = ("llvmpipe", "swiftshader")


@dataclass(frozen=True)
class Driver:
    """A Vulkan device that works. ``icd`` is its manifest, or None for the system's own choice."""

    device: str
    icd: str | None

    @property
    def software(self) -> bool:
        """Whether it renders on the CPU."""
        return self.device.lower().startswith(_SOFTWARE_DEVICES)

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
    driver = installed_driver()
    if driver is not None:
        return driver
    folder = lavapipe_icd().parent
    if not lavapipe_icd().is_file():
        if not fetch or os.environ.get("PREFKIT_FETCH_DRIVER") == "0":
            refusal = "PREFKIT_FETCH_DRIVER=0" if fetch else "--no-fetch-driver"
            raise PrefkitError(
                f"No Vulkan driver works here, and fetching one was declined. Drop {refusal}, "
                "or install Mesa 24.3 or later (mesa-vulkan-drivers)."
            )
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
    return ":".join(
        str(icd) for folder in folders.split(":") for icd in sorted(Path(folder).glob("vulkan/icd.d/*.json"))
    )


def _variables(icd: str | None) -> dict[str, str]:
    # Episodes are spread over processes, so lavapipe's own threads would only compete with them.
    variables = {"LP_NUM_THREADS": os.environ.get("LP_NUM_THREADS", "0")}
    if icd is not None:
        variables |= {"VK_ICD_FILENAMES": icd, "VK_DRIVER_FILES": icd}
    return variables


def _probe(icd: str | None) -> Driver | None:
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-c", _PROBE],
            env=os.environ | _variables(icd),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return None
    _, found, device = child.stdout.rpartition("device:")
    return Driver(device.strip(), icd) if found and child.returncode == 0 else None


_SPEC = "mesa-lavapipe>=24.3"  # SAPIEN rejects older ones, such as Debian 12's
_ICD = "lavapipe_icd.json"
_TIMEOUT_SECONDS = 900


def lavapipe_icd() -> Path:
    """Where the driver's manifest is, once it has been fetched."""
    return cache_folder() / "lavapipe" / _ICD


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
                thread.submit(asyncio.run, asyncio.wait_for(_download(scratch), _TIMEOUT_SECONDS)).result()
        except Exception as error:  # rattler's exceptions share no narrower base
            raise PrefkitError(
                f"No Vulkan driver works here, and fetching lavapipe from conda-forge failed "
                f"({brief(error)}). Connect to the network and run this again, or install Mesa 24.3 or "
                "later (mesa-vulkan-drivers)."
            ) from error
        prefix, ready = scratch / "prefix", scratch / "ready"
        manifest = json.loads(next(prefix.glob("share/vulkan/icd.d/lvp_icd*.json")).read_text())
        # The libraries find each other by relative paths, so only the manifest needs rewriting.
        manifest["ICD"]["library_path"] = f"./lib/{Path(manifest['ICD']['library_path']).name}"
        ready.mkdir()
        (prefix / "lib").rename(ready / "lib")
        (ready / _ICD).write_text(json.dumps(manifest))
        shutil.rmtree(folder, ignore_errors=True)
        ready.rename(folder)


async def _download(scratch: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        [_SPEC],
        gateway=rattler.Gateway(cache_dir=scratch / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, scratch / "prefix", cache_dir=scratch / "packages", show_progress=False)
