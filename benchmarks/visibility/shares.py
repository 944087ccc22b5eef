"""From pixel counts to the share of an episode's frames in which things can be seen."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

LEAST_PIXELS = 20
WANTED = 0.9
FIRST_SEED = 1000
"""The cameras were chosen on seeds below 100."""


@dataclass(frozen=True)
class Seen:
    """One task's lowest shares over its episodes, and some frames of the first in each view."""

    shares: dict[str, float]
    frames: list[NDArray[np.uint8]]


def passes(task: str, shares: dict[str, float]) -> bool:
    """coffee-button's button ends inside its glass machine, and a mask takes glass for solid."""
    whole = 1 if task == "coffee-button" else shares.get("whole_episode", 1)
    return min(shares["until_success"], whole) >= WANTED


def in_one_view(pixels: NDArray[np.int64]) -> float:
    """The lower of the fingers' share and the object's, in the better view. ``pixels`` is (frames, views, 3)."""
    return float((pixels[..., :2] >= LEAST_PIXELS).mean(axis=0).min(axis=1).max())


def goal_in_either_view(pixels: NDArray[np.int64]) -> float:
    return float((pixels[..., 2] >= LEAST_PIXELS).any(axis=1).mean())
