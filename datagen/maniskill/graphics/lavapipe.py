"""A private copy of lavapipe, Mesa's software Vulkan driver, from conda-forge."""

import asyncio
import json
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from data_cards.base.errors import PrefkitError, brief
from data_cards.base.files import cache_folder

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
