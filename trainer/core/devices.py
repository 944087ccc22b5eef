"""Choosing where to train."""

import functools
import re

import torch

from data_cards.base.errors import PrefkitError


def choose_device(name: str) -> torch.device:
    """The device that ``--device`` names; for ``auto``, a GPU where there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise PrefkitError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        cause = f"PyTorch sees {count} GPUs" if torch.version.cuda else "this build of PyTorch has no GPU support"
        raise PrefkitError(f"--device {name} is not available: {cause}. Use --device cpu or --device auto.")
    return device


@torch.compiler.assume_constant_result
def has_fast_bfloat16(device_type: str) -> bool:
    """Whether the hardware multiplies bfloat16 itself, several times faster than float32. Emulation is far slower."""
    return _multiplies_bfloat16(device_type)


@functools.cache
def _multiplies_bfloat16(device_type: str) -> bool:
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device_type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
