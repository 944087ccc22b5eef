"""Refusing a model or a batch that cannot fit, before torch is even loaded."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from data_cards.base import limits
from data_cards.base.errors import PrefkitError

_GPU_SHORTAGE = "CUDA (error: )?out of memory|CU(BLAS|DNN)_STATUS_\\w*ALLOC"


class GpuMemoryError(PrefkitError):
    """A GPU's memory ran out. The run can go on with another ``--device``."""


def require_room(device: str, networks: int, hidden_size: int, rows: int, comparisons: int = 0) -> None:
    """Check the least that ``networks`` MLPs need to train on batches of ``rows`` steps.

    That is their weights, with one's gradients and Adam's two moments; and a batch's two layers, with one's gradients.
    """
    weights, batch = 4 * (networks + 3) * hidden_size**2, 12 * rows * hidden_size + 48 * comparisons
    room: float = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if device != "cpu" and shutil.which("nvidia-smi"):
        room = max(room, limits.GPU_GB * 1e9)
    if weights + batch > room:
        raise PrefkitError(
            f"This would take at least {(weights + batch) / 1e9:,.0f} GB of memory, past the limit of "
            f"{room / 1e9:,.0f} GB here. Lower {'--hidden-size' if weights > batch else '--batch-size'}."
        )


@contextmanager
def explained_shortage(folder: Path) -> Iterator[None]:
    """Name the flags to change when memory runs out all the same."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if re.search(_GPU_SHORTAGE, str(error)):
            raise GpuMemoryError(
                "The GPU's memory ran out. To continue from the last checkpoint, add to the same command: "
                f"--device cpu --out {shlex.quote(str(folder))} --resume\n"
                "A freer GPU, as --device cuda:N, does too. Or in another --out, lower --batch-size or --hidden-size."
            ) from None
        if not (isinstance(error, MemoryError) or re.search("can't allocate memory|out of memory", str(error))):
            raise
        raise PrefkitError(
            "Memory ran out. A lower --memory-gb changes no result, and can be given with --resume. "
            "Or in another --out, lower --batch-size or --hidden-size, or train on fewer --tasks."
        ) from None
