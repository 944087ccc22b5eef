"""Choosing where to train, and what a GPU adds: data that stays on it, and updates replayed as CUDA graphs."""

import functools
import re
from collections.abc import Callable

import torch
from torch import Tensor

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


Batch = tuple[Tensor, ...]
Draw = Callable[[], Batch]
Loss = Callable[..., Tensor]

WARM_UP = 3
"""Updates before one is recorded. They make the libraries' work space, which a graph cannot."""
_DATA_SHARE = 0.5
_SHARER_BYTES = 4e9


def data_device(device: torch.device, size: int) -> torch.device:
    """Where to hold ``size`` bytes of training data: on ``device`` if they leave room, and otherwise on the host."""
    if device.type == "cuda" and size > _DATA_SHARE * torch.cuda.mem_get_info(device)[0]:
        notice(f"The data ({size / 1e9:.1f} GB) does not fit on the GPU, so batches are streamed to it.")
        return torch.device("cpu")
    return device


def sharers(device: str) -> int:
    """How many runs may use a GPU at once. One alone leaves it idle while it reads its data or runs a simulator."""
    return max(int(torch.cuda.mem_get_info(device)[0] // _SHARER_BYTES), 1)


def uploaded(batch: Batch, device: torch.device) -> Batch:
    """``batch`` on ``device``. It goes through pinned memory, so that the host can draw the next one meanwhile."""
    if device.type == "cuda" and batch[0].is_cpu:
        batch = tuple(tensor.contiguous().pin_memory() for tensor in batch)
    return tuple(tensor.to(device, non_blocking=True) for tensor in batch)


class Replay:
    """``update(draw())``, recorded once as a CUDA graph and then launched whole, with the same kernels and results.

    The models are so small that launching their kernels one by one takes most of an update. A replay runs no Python,
    so ``update`` and ``draw`` must depend on nothing but tensors that stay in place and torch's generator.
    """

    def __init__(self, update: Callable[[Batch], Tensor], draw: Draw, device: torch.device) -> None:
        self._update, self._draw, self._device = update, draw, device
        self._calls = 0
        self._graph = torch.cuda.CUDAGraph()
        self._streamed: Batch = ()
        """Where the graph reads a batch that is drawn on the host. Any other is drawn by the graph itself."""

    def __call__(self) -> Tensor:
        self._calls += 1
        if self._calls <= WARM_UP:
            return self._warm_up()
        if self._calls == WARM_UP + 1:
            self._record()
        if self._streamed:
            torch._foreach_copy_(self._streamed, uploaded(self._draw(), self._device))
        self._graph.replay()
        return self._loss.clone()  # The next replay overwrites it.

    def _warm_up(self) -> Tensor:
        main, side = torch.cuda.current_stream(self._device), _recording_stream(self._device)
        drawn = self._draw()
        batch = uploaded(drawn, self._device)
        self._streamed = batch if drawn[0].is_cpu else ()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            loss = self._update(batch)
        main.wait_stream(side)
        return loss

    def _record(self) -> None:
        # A stricter mode fails if another thread uses the GPU, or the garbage collector frees an older graph.
        recording = torch.cuda.graph(self._graph, stream=_recording_stream(self._device), capture_error_mode="relaxed")
        with torch.cuda.device(self._device), recording:
            self._loss = self._update(self._streamed or self._draw())


@functools.cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be recorded. One serves all phases, since cuBLAS keeps work space for each."""
    return torch.cuda.Stream(device)
