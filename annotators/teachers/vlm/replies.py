"""Reading a choice and a reason out of a model's reply. Whatever could mean two things means nothing."""

import json
import re
from typing import Literal, cast

from annotators.teachers.reasons import MAX_REASON_LENGTH
from annotators.teachers.vlm.chat import Reply
from data_cards.base.console import printable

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
    headed = [parts[1] or " ".join(lines[n + 1 : n + 2]) for n, parts in enumerate(map(_split, lines)) if parts[1:]]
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
    headed = [parts[1] for parts in map(_split, lines) if parts[1:]]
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


def _split(line: str) -> list[str]:
    return _REASON.split(line, maxsplit=1)


def _sentence(text: str) -> str | None:
    """The first sentence, if it is one: it has several words, or is in a script without spaces."""
    end = _SENTENCE_END.search(text)
    sentence = re.sub(r"(?i)^because ", "", text[: end.end()] if end else text).strip()
    says_something = (" " in sentence or not sentence.isascii()) and not (
        _choice_in(sentence) or _REFUSAL.match(sentence)
    )
    return sentence if says_something and len(sentence) <= MAX_REASON_LENGTH else None
