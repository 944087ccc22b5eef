"""Choosing where to train."""

import functools
import re

import torch

from data_cards.base.console import notice
from data_cards.base.cuda import cuda_fault
from data_cards.base.errors import PrefkitError


def choose_device(name: str) -> torch.device:
    """The device that ``--device`` names; for ``auto``, a GPU where one works."""
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", name):
        raise PrefkitError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    if name == "cpu" or (name == "auto" and not torch.cuda.device_count()):
        return torch.device("cpu")
    device, fault = torch.device("cuda" if name == "auto" else name), cuda_fault()
    if not fault and (device.index or 0) >= (count := torch.cuda.device_count()):
        fault = f"PyTorch sees {count} GPUs."
    if not fault:
        return device
    if name != "auto":
        raise PrefkitError(f"--device {name} is not available: {fault} Use --device cpu or --device auto.")
    notice(f"warning: Using the CPU, since {fault}")
    return torch.device("cpu")


@functools.cache
def has_fast_bfloat16(device: torch.device | str) -> bool:
    """Whether the hardware multiplies bfloat16 itself, several times faster than float32. Emulation is far slower."""
    if (device := torch.device(device)).type == "cuda":
        return bool(torch.version.hip) or torch.cuda.get_device_properties(device).major >= 8
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
