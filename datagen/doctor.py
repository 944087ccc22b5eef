"""``pref-gen doctor``: what works on this machine, and the fix for whatever does not.

Native libraries are tried in child processes, so that a crash becomes a finding.
"""

import os
import shutil
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

from data_cards.base.errors import PrefkitError
from datagen.maniskill import requirements
from datagen.maniskill.vulkan import installed_driver, lavapipe_icd
from datagen.workers import probe

_Verdict = tuple[Literal["ok", "note", "problem"], str]
_LANGUAGE_MODEL = "google-t5/t5-small"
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
    findings = [Finding("NumPy", *_numpy())]
    try:
        requirements.require_extra()
    except PrefkitError as error:
        findings.append(Finding("ManiSkill", "note", f"{error} (only `pref-gen maniskill` needs this)"))
        findings.append(Finding("Vulkan", "note", "Not checked: only the ManiSkill extra uses it."))
    else:
        findings += [Finding("ManiSkill", *_maniskill()), Finding("Vulkan", *_vulkan())]
    findings += [Finding("OpenGL", *_opengl()), Finding("CUDA", *_cuda()), Finding("Language model", *_encoder())]
    return findings


def _numpy() -> _Verdict:
    try:
        requirements.require_compatible_numpy()
    except PrefkitError as error:
        return "problem", str(error)
    return "ok", f"NumPy {metadata.version('numpy')} with pyarrow {metadata.version('pyarrow')}"


def _maniskill() -> _Verdict:
    try:
        requirements.require_maniskill()
    except PrefkitError as error:
        return "problem", str(error)
    if probe("from datagen.maniskill.planner import shared_planner; shared_planner()") is None:
        return "problem", "The planner does not start. Run: pip install --force-reinstall mplib==0.1.1 toppra 'numpy<2'"
    return "ok", f"mani_skill {metadata.version('mani_skill')}; the planner starts"


def _vulkan() -> _Verdict:
    if driver := installed_driver():
        return "ok", f"{driver.device}, {'in software' if driver.software else 'a GPU'}"
    folder = lavapipe_icd().parent
    if lavapipe_icd().exists():
        return "problem", f"The driver in {folder} does not start. Delete that folder."
    offline = "Without a network, install Mesa 24.3 or later (mesa-vulkan-drivers)."
    return "note", f"No driver works. `pref-gen maniskill` will fetch lavapipe into {folder}. {offline}"


def _opengl() -> _Verdict:
    for backend in dict.fromkeys([os.environ.get("MUJOCO_GL") or "egl", "egl", "osmesa"]):
        if probe(_OPENGL, {"MUJOCO_GL": backend}) is not None:
            return "ok", f"MuJoCo renders with MUJOCO_GL={backend}"
    fix = "On Debian or Ubuntu run: sudo apt-get install libegl1 libgl1 libgl1-mesa-dri libosmesa6"
    return "note", f"MuJoCo cannot render, so Meta-World has no clips or pictures; training needs none. {fix}"


def _cuda() -> _Verdict:
    device = probe(_CUDA)
    if device and device.startswith("fault:"):
        return "note", f"{device.removeprefix('fault:')} Until then, everything runs on the CPU."
    if device:
        return "ok", device
    if device is not None and shutil.which("nvidia-smi") is None:
        return "note", "No NVIDIA GPU. Everything runs on the CPU."
    fix = "Check that `nvidia-smi` lists it, then run: pip install --force-reinstall torch 'numpy<2'"
    return "problem" if device is None else "note", f"torch {metadata.version('torch')} cannot use the GPU. {fix}"


def _encoder() -> _Verdict:
    state, fetch = probe(_HUB), f"hf download {_LANGUAGE_MODEL}"
    if state == "cached":
        return "ok", f"{_LANGUAGE_MODEL} is in the cache"
    if state is not None:
        return "note", f"{_LANGUAGE_MODEL} will be downloaded on first use. To fetch it now, run: {fetch}"
    fix = f"With a network, and HF_HUB_OFFLINE unset, run: {fetch}"
    return "problem", f"{_LANGUAGE_MODEL} is not cached and the Hub is out of reach. {fix}"
