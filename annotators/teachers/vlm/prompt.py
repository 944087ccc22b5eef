"""The words that a model is asked in, and the images that stand for a segment."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from annotators.segments import Frames
from annotators.teachers.vlm.chat import Message
from data_cards import PrefkitError
from data_cards.base import limits
from data_cards.base.console import printable

_SHOWN = """\
Two clips show attempts at the task {instruction}. The frames of each clip are in time order.
Clip A: {clip_a}
Clip B: {clip_b}
"""
CHOOSE = f"""{_SHOWN}\
Which clip does the task better? Reply with two lines.
The first is "Choice: " and then A, B or tie.
The second is "Reason: " and then one sentence on what the better attempt does, without naming a clip.
"""
EXPLAIN = f"""{_SHOWN}\
Clip {{preferred}} was judged better. Reply with one sentence on what it does better, without naming a clip.
"""
_GAP = 4
_FIELD = re.compile(r"\{(\w+)\}")
_CONTROL_TOKEN = re.compile(r"(<(?=[^\s<>]+>)|\[(?=/?[A-Z_]+\]))")
"""How ``<image>``, ``<|im_end|>`` and ``[INST]`` begin. Tokenizers obey these wherever they stand."""


def read_prompt(path: Path | None, *, explaining: bool) -> str:
    """The user's prompt, or the built-in one."""
    if path is None:
        return EXPLAIN if explaining else CHOOSE
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            prompt = file.read(limits.PROMPT + 1)
    except OSError as error:
        raise PrefkitError(f"Cannot read the prompt {path}: {error.strerror}. Give --prompt a text file.") from None
    except UnicodeDecodeError:
        raise PrefkitError(f"The prompt {path} is not UTF-8 text. Save it as that.") from None
    if len(prompt) > limits.PROMPT:
        raise PrefkitError(f"The prompt {path} has more than the limit of {limits.PROMPT:,} characters. Shorten it.")
    fields, needed = _FIELD.findall(prompt), ["clip_a", "clip_b"]
    if explaining:
        needed.append("preferred")
    if unknown := sorted(set(fields) - {"instruction", *needed}):
        known = ", ".join(f"{{{name}}}" for name in ("instruction", *needed))
        raise PrefkitError(f"The prompt {path} has {{{unknown[0]}}}, and here only these are filled in: {known}.")
    if missing := [name for name in needed if name not in fields]:
        raise PrefkitError(f"The prompt {path} lacks {{{missing[0]}}}. Put it in.")
    if [name for name in fields if name.startswith("clip_")] != ["clip_a", "clip_b"]:
        raise PrefkitError(f"The prompt {path} should have {{clip_a}} once, and then {{clip_b}} once.")
    return prompt


def fill(
    prompt: str, instruction: str, clip_a: Sequence[Image.Image], clip_b: Sequence[Image.Image], preferred: str = ""
) -> Message:
    """The message for one call. The instruction goes in as a quotation, which nothing in it can end or act through."""
    quoted = _CONTROL_TOKEN.sub(r"\1 ", json.dumps(printable(instruction), ensure_ascii=False))
    words, texts = {"instruction": quoted, "preferred": preferred}, re.split(r"\{clip_[ab]\}", prompt.strip())
    before, between, after = (_FIELD.sub(lambda field: words[field[1]], text) for text in texts)
    message: Message = [before, *clip_a, between, *clip_b, after]
    return [part for part in message if part != ""]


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
