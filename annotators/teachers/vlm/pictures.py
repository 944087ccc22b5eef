"""The images that stand for a segment."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from annotators.frames import Frames
from data_cards.base.errors import PrefkitError

_GAP = 4


@dataclass(frozen=True)
class Pictures:
    frames: int
    frame_size: int
    grid: bool

    def count(self, steps: int) -> int:
        """The images of each segment of a pair whose longer one has ``steps`` steps."""
        return 1 if self.grid else min(self.frames, steps + 1)

    def of(self, clip: Frames, steps: int, longest: int) -> list[Image.Image]:
        """Evenly spaced frames over the pair's ``longest`` segment, or the last alone. A shorter one holds its last."""
        clip = np.asarray(clip)
        if clip.dtype != np.uint8 or clip.ndim != 4 or clip.shape[3] != 3 or not clip.size:
            raise PrefkitError(f"render should give uint8 frames (T, H, W, 3), not {clip.dtype} {clip.shape}.")
        end = (len(clip) - 1) * longest / steps
        places = np.linspace(end, 0, min(self.frames, longest + 1))[::-1].round().clip(max=len(clip) - 1).astype(int)
        images = [Image.fromarray(clip[place]) for place in places]
        for image in images:
            image.thumbnail((self.frame_size, self.frame_size), Image.Resampling.LANCZOS)
        return [_tiled(images)] if self.grid else images


def _tiled(images: list[Image.Image]) -> Image.Image:
    """In reading order, with a line around each."""
    tiles = [ImageOps.expand(image, _GAP // 2, "black") for image in images]
    (width, height), columns = tiles[0].size, math.ceil(math.sqrt(len(tiles)))
    sheet = Image.new("RGB", (width * columns, height * math.ceil(len(tiles) / columns)))
    for number, tile in enumerate(tiles):
        sheet.paste(tile, (number % columns * width, number // columns * height))
    return sheet
