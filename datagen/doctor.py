"""``pref-gen doctor``: what works on this machine, and the fix for whatever does not.

Native libraries are tried in child processes, so that a crash becomes a finding.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

from data_cards.base.errors import PrefkitError
from datagen.maniskill import requirements
from datagen.maniskill.vulkan import installed_driver, lavapipe_icd

_LANGUAGE_MODEL = "google-t5/t5-small"
_TRIAL_SECONDS = 60

_OPENGL = """
import mujoco
model = mujoco.MjModel.from_xml_string("<mujoco/>")
with mujoco.Renderer(model, 16, 16) as renderer:
    renderer.render()
"""
_CUDA = """
import torch
from data_cards.base.cuda import cuda_fault
if torch.cuda.device_count():
    if fault := cuda_fault():
        print("fault:" + fault)
    else:
        torch.ones(1, device="cuda").sum().item()
        print(torch.cuda.get_device_name())
"""
_HUB = f"""
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
if isinstance(try_to_load_from_cache({_LANGUAGE_MODEL!r}, "model.safetensors"), str):
    print("cached")
else:
    get_hf_file_metadata(hf_hub_url({_LANGUAGE_MODEL!r}, "model.safetensors"), timeout=10)
"""


@dataclass(frozen=True)
class Finding:
    """One check. ``note`` marks what is optional or mends itself, and ``problem`` what will stop a command."""

    name: str
    status: Literal["ok", "note", "problem"]
    detail: str
    """What was found and, unless all is well, the fix."""


def diagnose() -> list[Finding]:
    """Check this machine. Nothing is installed or downloaded."""
    return [check() for check in (_numpy, _maniskill, _vulkan, _opengl, _cuda, _language_model)]


def _numpy() -> Finding:
    try:
        requirements.require_compatible_numpy()
    except PrefkitError as error:
        return Finding("NumPy", "problem", str(error))
    versions = f"NumPy {metadata.version('numpy')} with pyarrow {metadata.version('pyarrow')}"
    return Finding("NumPy", "ok", versions)


def _maniskill() -> Finding:
    try:
        requirements.require_platform()
        requirements.require_extra()
    except PrefkitError as error:
        return Finding("ManiSkill", "note", f"{error} (only `pref-gen maniskill` needs this)")
    try:
        requirements.require_compatible_numpy()
        requirements.require_system_libraries()
    except PrefkitError as error:
        return Finding("ManiSkill", "problem", str(error))
    if _try("from datagen.maniskill.planner import Planner; Planner()") is None:
        fix = "Run: pip install --force-reinstall 'mplib==0.1.1' toppra 'numpy<2'"
        return Finding("ManiSkill", "problem", f"The motion planner does not start. {fix}")
    return Finding("ManiSkill", "ok", f"mani_skill {metadata.version('mani_skill')}; the planner starts")


def _vulkan() -> Finding:
    try:
        requirements.require_extra()
    except PrefkitError:
        return Finding("Vulkan", "note", "Not checked: only the ManiSkill extra uses it.")
    driver = installed_driver()
    if driver is not None:
        return Finding("Vulkan", "ok", f"{driver.device}, {'in software' if driver.software else 'a GPU'}")
    folder = lavapipe_icd().parent
    if lavapipe_icd().exists():
        return Finding("Vulkan", "problem", f"The driver in {folder} does not start. Delete that folder.")
    return Finding(
        "Vulkan",
        "note",
        f"No driver works. `pref-gen maniskill` will fetch lavapipe into {folder}. "
        "Without a network, install Mesa 24.3 or later (mesa-vulkan-drivers).",
    )


def _opengl() -> Finding:
    for backend in dict.fromkeys([os.environ.get("MUJOCO_GL") or "egl", "egl", "osmesa"]):
        if _try(_OPENGL, {"MUJOCO_GL": backend}) is not None:
            return Finding("OpenGL", "ok", f"MuJoCo renders with MUJOCO_GL={backend}")
    return Finding(
        "OpenGL",
        "note",
        "MuJoCo cannot render, so Meta-World has no clips or pictures; training needs none. "
        "On Debian or Ubuntu run: sudo apt-get install libegl1 libgl1 libgl1-mesa-dri libosmesa6",
    )


def _cuda() -> Finding:
    device = _try(_CUDA)
    if device and device.startswith("fault:"):
        return Finding("CUDA", "note", f"{device.removeprefix('fault:')} Until then, everything runs on the CPU.")
    if device:
        return Finding("CUDA", "ok", device)
    if device is not None and shutil.which("nvidia-smi") is None:
        return Finding("CUDA", "note", "No NVIDIA GPU. Everything runs on the CPU.")
    return Finding(
        "CUDA",
        "problem" if device is None else "note",
        f"torch {metadata.version('torch')} cannot use this machine's GPU. Check that `nvidia-smi` lists it, "
        "then run: pip install --force-reinstall torch 'numpy<2'",
    )


def _language_model() -> Finding:
    state = _try(_HUB)
    if state == "cached":
        return Finding("Language model", "ok", f"{_LANGUAGE_MODEL} is in the cache")
    fetch = f"hf download {_LANGUAGE_MODEL}"
    if state is not None:
        detail = f"{_LANGUAGE_MODEL} will be downloaded on first use. To fetch it now, run: {fetch}"
        return Finding("Language model", "note", detail)
    return Finding(
        "Language model",
        "problem",
        f"{_LANGUAGE_MODEL} is not cached and the Hub is out of reach. With a network, and "
        f"HF_HUB_OFFLINE unset, run: {fetch}",
    )


def _try(code: str, environment: Mapping[str, str] | None = None) -> str | None:
    """What a child that runs ``code`` prints, or ``None`` if it fails, crashes or hangs."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-c", code],
            env={**os.environ, **(environment or {})},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return None
    return child.stdout.strip() if child.returncode == 0 else None
