"""Messages to a model and its replies: the prompt, the images of a segment, and reading a choice and a reason.

A reply that could mean two things counts as no answer.
"""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

import numpy as np
from PIL import Image, ImageOps

from annotators.segments import Frames
from annotators.teachers.reasons import MAX_REASON_LENGTH
from annotators.teachers.vlm.chat import Message, Reply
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
_FIELD = re.compile(r"\{(\w+)\}")
_CONTROL_TOKEN = re.compile(r"(<(?=[^\s<>]+>)|\[(?=/?[A-Z_]+\]))")
"""How ``<image>``, ``<|im_end|>`` and ``[INST]`` begin. Tokenizers obey these wherever they stand."""

Shown = Literal["a", "b", "tie"]
"""A choice between the clips as they were shown."""

_SIDE = r"""["'(\[]?(?:clip )?(a|b|tie)["')\]]?"""
_MUCH = r"(?:\w+ly |much |far )?"
_WINS = (
    rf" {_MUCH}(?:is {_MUCH}(?:the )?(?:better|best|preferred)(?: one| clip| attempt)?"
    rf"|(?:does|performs) (?:it |the task )?{_MUCH}better|wins)"
)
_HEAD = r"(?:final )?(?:choice|answer) ?: ?"
_THEN = r"(?:[.!]?$|[.;] | [-–—] |,? (?=because |reason ?:))"
_CHOICES = [
    re.compile(rf"{_HEAD}{_SIDE}(?:{_WINS})?{_THEN}(?P<rest>.*)", re.IGNORECASE),
    re.compile(rf"{_SIDE}{_WINS}{_THEN}(?P<rest>.*)", re.IGNORECASE),
    re.compile(rf"{_SIDE}(?:\.?$|\.? (?=reason ?:))(?P<rest>.*)", re.IGNORECASE),
]
"""A line that chooses. "A robot lifts it" and "Clip A: it is lifted" do not."""
_CLAIM = re.compile(
    rf"(?i:(?<!or )(?<!or clip ))\b([AB])(?i:{_WINS})(?=[.,;!]|$| because| than| as )|(?i:{_HEAD}(?:clip )?)([AB])\b"
)
"""A winner that is named anywhere, other than in "neither A nor B is better"."""
_PICK = re.compile(
    rf"(?i:\b(?:choose|pick|prefer|go with) (?:clip )?)([AB])\b"
    r"|(?i:\b(?:choose|pick|prefer) the (first|second) (?:clip|one))"
    rf"|(?i:\bthe (first|second) (?:clip|one|attempt){_WINS})"
)
_REFUSAL = re.compile(r"I(?:['’]m| am) (?:sorry|unable|not able)|I (?:can['’]t|cannot|do not|don['’]t)\b")
_NO_REASON = re.compile(
    r"(?:I\b|as an ai\b|sorry|sure\b|certainly|of course|okay|unfortunately|unable\b|here(?:'s| is)\b)", re.IGNORECASE
)
"""How a refusal or a preamble begins."""
_REASON = re.compile(r"\b(?:reason|explanation) ?: ?", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<!\be\.g)(?<!\bi\.e)(?<!\bvs)(?<!\bapprox)(?:[.!?](?= |$)|[。！？])")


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
        raise PrefkitError(f"The prompt {path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(prompt) > limits.PROMPT:
        raise PrefkitError(f"The prompt {path} has more than the limit of {limits.PROMPT:,} characters. Shorten it.")
    fields = _FIELD.findall(prompt)
    needed = ["clip_a", "clip_b", "preferred"] if explaining else ["clip_a", "clip_b"]
    if unknown := sorted(set(fields) - {"instruction", *needed}):
        known = ", ".join(f"{{{name}}}" for name in ("instruction", *needed))
        raise PrefkitError(f"The prompt {path} has {{{unknown[0]}}}, which is unknown here. Use only {known}.")
    if missing := [name for name in needed if name not in fields]:
        raise PrefkitError(f"The prompt {path} lacks {{{missing[0]}}}. Add it.")
    if [name for name in fields if name.startswith("clip_")] != ["clip_a", "clip_b"]:
        raise PrefkitError(f"The prompt {path} should have {{clip_a}} once, and then {{clip_b}} once.")
    return prompt


def fill(
    prompt: str, instruction: str, clip_a: Sequence[Image.Image], clip_b: Sequence[Image.Image], preferred: str = ""
) -> Message:
    """The message for one call. The instruction is quoted and escaped, so that a model reads it as plain text."""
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
        """Frames spread over the pair's ``longest`` segment, up to the last. A shorter one repeats its last."""
        end = (len(clip) - 1) * longest / steps
        places = np.linspace(end, 0, min(self.frames, longest + 1))[::-1].round().clip(max=len(clip) - 1).astype(int)
        images = [Image.fromarray(clip[place]) for place in places]
        for image in images:
            image.thumbnail((self.frame_size, self.frame_size), Image.Resampling.LANCZOS)
        if not self.grid:
            return images
        tiles = [ImageOps.expand(image, border=2, fill="black") for image in images]
        (width, height), columns = tiles[0].size, math.ceil(math.sqrt(len(tiles)))
        sheet = Image.new("RGB", (width * columns, height * math.ceil(len(tiles) / columns)))
        for number, tile in enumerate(tiles):
            sheet.paste(tile, (number % columns * width, number // columns * height))
        return [sheet]


def read_choice(reply: Reply) -> tuple[Shown | None, str | None]:
    """The choice and its reason, each ``None`` where the reply does not plainly give one."""
    lines = _lines(reply)
    found = {n: match for n, line in enumerate(lines) if (match := _choice_in(line))}
    sides = {match[1].lower() for match in found.values()}
    unread = any(re.match(_HEAD, line, re.IGNORECASE) for n, line in enumerate(lines) if n not in found)
    listed = any(_choice_in(match["rest"]) for match in found.values())
    if len(sides) != 1 or unread or listed or _claims(lines) - sides:
        return None, None
    if reply.cut and 0 not in found:  # It may have been thinking aloud.
        return None, None
    splits = [_REASON.split(line, maxsplit=1) for line in lines]
    headed = [parts[1] or " ".join(lines[n + 1 : n + 2]) for n, parts in enumerate(splits) if parts[1:]]
    bare = all(re.fullmatch(rf"{_SIDE}\.?", lines[n], re.IGNORECASE) for n in found)
    if bare and not headed and (len(lines) > 1 or reply.cut):  # It may be the heading of a description.
        return None, None
    reason = next(filter(None, [*headed, *(match["rest"] for match in found.values())]), "")
    return cast(Shown, sides.pop()), _sentence(reason)


def read_reason(reply: Reply, preferred: Shown) -> str | None:
    """Why the clip ``preferred`` is better, unless the reply says that it is not."""
    lines = _lines(reply)
    if (_claims(lines) | {match[1].lower() for line in lines if (match := _choice_in(line))}) - {preferred}:
        return None
    headed = [line[heading.end() :] for line in lines if (heading := _REASON.search(line))]
    plain = [match["rest"] if (match := _choice_in(line)) else line for line in lines if not line.endswith(":")]
    if not headed and plain and _NO_REASON.match(plain[0]):
        return None
    return _sentence(next(filter(None, [*headed, *plain]), ""))


def _lines(reply: Reply) -> list[str]:
    """The reply's lines, without its thinking, its markup, or a sentence that was cut short."""
    text = re.split("<think(?:ing)?>", re.split("</think(?:ing)?>", reply.text)[-1])[0].strip()
    try:
        fields = json.loads(text.strip("`").removeprefix("json"), object_pairs_hook=tuple)  # A key may be there twice.
    except (ValueError, RecursionError):
        fields = None
    if isinstance(fields, tuple):
        text = "\n".join(f"{printable(key)}: {printable(value)}" for key, value in fields if isinstance(value, str))
    lines = [" ".join(printable(line).replace("**", "").split()).lstrip("#*- ") for line in text.splitlines()]
    if reply.cut and lines and not isinstance(fields, tuple):
        lines[-1] = lines[-1][: max((end.end() for end in _SENTENCE_END.finditer(lines[-1])), default=0)]
    return [line for line in lines if line]


def _choice_in(line: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.fullmatch(line) for pattern in _CHOICES)), None)


def _claims(lines: list[str]) -> set[str]:
    matches = (match for line in lines for pattern in (_CLAIM, _PICK) for match in pattern.finditer(line))
    named = {next(filter(None, match.groups())).lower() for match in matches}
    return {{"first": "a", "second": "b"}.get(name, name) for name in named}


def _sentence(text: str) -> str | None:
    """The first sentence, if it is one: it has several words, or is in a script without spaces."""
    end = _SENTENCE_END.search(text)
    sentence = re.sub(r"(?i)^because ", "", text[: end.end()] if end else text).strip()
    if _choice_in(sentence) or _REFUSAL.match(sentence) or len(sentence) > MAX_REASON_LENGTH:
        return None
    return sentence if " " in sentence or not sentence.isascii() else None
