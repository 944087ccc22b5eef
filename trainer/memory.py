"""Refusing a model or a batch that cannot fit, before it is built."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from data_cards.errors import PrefkitError


def require_room(device: torch.device, networks: int, hidden_size: int, rows: int, comparisons: int = 0) -> None:
    """Check the least that ``networks`` MLPs need to train on batches of ``rows`` steps.

    That is their weights, with one's gradients and Adam's two moments; and a batch's two layers, with one's gradients.
    """
    weights, batch = 4 * (networks + 3) * hidden_size**2, 12 * rows * hidden_size + 48 * comparisons
    if device.type == "cuda":
        room = torch.cuda.get_device_properties(device).total_memory
    else:
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if weights + batch > room:
        raise PrefkitError(
            f"This would take at least {(weights + batch) / 1e9:,.0f} GB, past the limit of the {room / 1e9:.0f} GB "
            f"that the {device.type.upper()} has. Lower {'--hidden-size' if weights > batch else '--batch-size'}."
        )


@contextmanager
def explained_shortage() -> Iterator[None]:
    """Name the flags to change when memory runs out all the same."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)):
            raise
        raise PrefkitError(
            "Memory ran out. In another --out, lower --batch-size or --hidden-size, or train on fewer --tasks."
        ) from None
