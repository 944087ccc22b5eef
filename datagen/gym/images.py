"""The images among an environment's observations, each of which a dataset stores as a camera."""

from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from data_cards.format.spaces import leaves

_LEAST_SIDE = 24
"""A smaller grid, such as MiniGrid's, holds codes that a video would blur. It is stored as numbers."""
_FLOAT_RANGES = ((0, 1), (-1, 1), (0, 255))


def is_image(space: spaces.Space[Any]) -> bool:
    if not (isinstance(space, spaces.Box) and 2 <= len(space.shape) <= 4 and sorted(space.shape)[-2] >= _LEAST_SIDE):
        return False
    return space.dtype == np.uint8 or (len(space.shape) > 2 and (space.low.min(), space.high.max()) in _FLOAT_RANGES)


def channel_axis(shape: tuple[int, ...]) -> int:
    """Of the last three. As in Stable-Baselines3, it is the first if that is the shortest."""
    return -3 if shape[-3] == min(shape[-3:]) else -1


@dataclass(frozen=True)
class Image:
    """One part of an observation, whose values run from ``low`` to ``high``, and which holds ``stacked`` frames."""

    low: float
    high: float
    stacked: int

    def frame(self, value: Any) -> NDArray[np.uint8]:
        """(H, W, 3) the newest. Channels that are neither colour nor known to be a stack stand side by side."""
        array = np.asarray(value)
        if array.dtype != np.uint8 or self.high != 255:
            array = np.rint((array.clip(self.low, self.high) - self.low) * (255 / (self.high - self.low)))
        array = array[None] if array.ndim == 2 else array
        pictures = np.moveaxis(array, channel_axis(array.shape), -3)
        pictures = pictures[-max(len(pictures) // self.stacked, 1) :]
        if pictures.shape[-3] != 3:
            pictures = pictures[..., None, :, :].repeat(3, -3)
        return np.hstack(list(np.moveaxis(pictures.reshape(-1, *pictures.shape[-3:]), 1, 3))).astype(np.uint8)


def images_of(env: gymnasium.Env[Any, Any]) -> dict[str, Image]:
    """By the dotted name of each part."""
    inner, stacks = env, {}
    while isinstance(inner, gymnasium.Wrapper):
        if isinstance(inner, gymnasium.wrappers.FrameStackObservation):
            stacks = {name: inner.stack_size for name, leaf in leaves(inner.env.observation_space) if is_image(leaf)}
        inner = inner.env
    boxes: dict[str, Any] = {name: leaf for name, leaf in leaves(env.observation_space) if is_image(leaf)}
    return {name: Image(float(b.low.min()), float(b.high.max()), stacks.get(name, 1)) for name, b in boxes.items()}


def parts_of(space: spaces.Space[Any], value: Any) -> list[Any]:
    """Those of an observation, in the order of :func:`leaves`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return [leaf for key, part in parts for leaf in parts_of(part, value[key])]
    return [value]
