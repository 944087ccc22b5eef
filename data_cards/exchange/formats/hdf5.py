"""What the three HDF5 formats share."""

import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from data_cards.base import limits
from data_cards.base.errors import PrefkitError
from data_cards.exchange.formats.archive import Archive, Array, Clip

_FRAMES_AT_ONCE = 32
_SMALLEST_FRAME = 24
"""A smaller picture is a grid of symbols, as MiniGrid's is, which a video would not keep."""


class HDF5Archive(Archive):
    def __init__(self, path: Path, file: Path, max_gb: float) -> None:
        super().__init__(path, max_gb)
        self.file, self.root = file, h5py.File(file, "r", locking=False)
        self.bottom_up = False

    def close(self) -> None:
        self.root.close()

    def numbers(self, group: Any, prefix: str) -> list[int]:
        """Of the members ``PREFIX_N``, rising. HDF5 itself lists 10 before 2."""
        return sorted(int(found[1]) for name in group if (found := re.fullmatch(rf"{prefix}_(\d+)", name)))

    def array(self, node: Any, rows: slice = slice(None)) -> Array:
        if not isinstance(node, h5py.Dataset) or node.dtype.kind not in "biuf" or not node.ndim:
            raise PrefkitError(f"{node.name} in {self.file} is not one array of numbers, so it cannot be imported.")
        if (size := node.size * max(node.dtype.itemsize, 4)) > self.max_gb * 1e9:
            raise PrefkitError(
                f"{node.name} in {self.file} takes {size / 1e9:.3g} GB, past the limit of {self.max_gb:g} GB. "
                f"If you have the memory, add {limits.raised_limit(size)}."
            )
        return node[rows]

    def pass_over(self, group: Any, *read: str, prefix: str = "") -> None:
        """Note the members of ``group`` that are not ``read``."""
        self.unread.update(prefix + name for name in group if name not in read)

    def optional(self, group: Any, name: str) -> Array | None:
        return self.array(group[name]) if name in group else None

    def observed(self, node: Any, name: str) -> tuple[dict[str, Array], dict[str, Clip]]:
        """The states and the cameras in ``node``, by their paths below it. A lone array is called ``name``."""
        leaves: dict[str, Any] = {name: node}
        if isinstance(node, h5py.Group):
            leaves = {}
            node.visititems(lambda path, item: leaves.update({path: item} if isinstance(item, h5py.Dataset) else {}))
        states, cameras = {}, {}
        for path, leaf in leaves.items():
            pictures = leaf.dtype == np.uint8 and leaf.ndim == 4 and leaf.shape[3] == 3
            symbols = pictures and max(leaf.shape[1:3]) < _SMALLEST_FRAME
            if _is_encoded(leaf) or (pictures and not symbols):
                cameras[path] = Clip(len(leaf), partial(_frames, leaf, self.bottom_up), self.file)
            elif symbols or (leaf.dtype.kind in "biuf" and leaf.ndim in (1, 2)):
                states[path] = self.array(leaf)
            else:
                self.unread.add(path)
        return states, cameras


def _is_encoded(leaf: Any) -> bool:
    """Minari's JPEGs are rows of one array where they happen to be of one size, and otherwise of varying length."""
    if leaf.dtype == np.uint8 and leaf.ndim == 2 and len(leaf):
        return leaf[0, :3].tobytes() == b"\xff\xd8\xff"
    return h5py.check_vlen_dtype(leaf.dtype) == np.uint8


def _frames(leaf: Any, bottom_up: bool) -> Iterator[NDArray[np.uint8]]:
    for first in range(0, len(leaf), _FRAMES_AT_ONCE):
        for stored in leaf[first : first + _FRAMES_AT_ONCE]:
            frame = stored if stored.ndim == 3 else np.asarray(Image.open(io.BytesIO(stored.tobytes())).convert("RGB"))
            yield frame[::-1] if bottom_up else frame
