"""A user's own reward loss or policy score, tried on a small example so that a mistake shows before any training."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from data_cards.base.errors import PrefkitError
from data_cards.base.plugins import load_callable


def example(*shape: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)


def tried(reference: str, arguments: tuple[Any, ...], shape: tuple[int, ...], rule: str) -> Callable[..., Tensor]:
    function = load_callable(reference)
    try:
        result = function(*arguments)
    except (RuntimeError, ValueError, IndexError):  # It may count on its own data's sizes or device.
        return function
    except Exception as error:
        raise PrefkitError(f"{rule}, and {reference} failed on an example: {type(error).__name__}: {error}") from None
    if not isinstance(result, Tensor) or result.shape != shape or not result.requires_grad:
        found = f"tensor of shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        if isinstance(result, Tensor) and not result.requires_grad:
            found += " without a gradient"
        raise PrefkitError(f"{rule}, but {reference} gave a {found}.")
    return function
