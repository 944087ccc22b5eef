"""Words of a typed reason that name a clip, so that the reason stays true where the page swapped the sides.

In the dataset's terms, segment a is "A", "left" and "first". The rules know English, and capital letters in any
language. What they cannot tell, such as the A of "A smoother path", is left as it is and can be asked about.
"""

import re
from collections.abc import Iterator

_OTHER = {"a": "b", "b": "a", "left": "right", "right": "left", "first": "second", "second": "first"}
_LATIN = r"0-9A-Za-zÀ-ɏ_"
_WORD = re.compile(rf"(?<![{_LATIN}])(?<![{_LATIN}]['’])(?:{'|'.join(_OTHER)})(?![{_LATIN}])", re.IGNORECASE)

_CLIP = r"(?:clip|video)"
_ATTEMPT = r"(?:segment|episode|trajectory|rollout|option)"
"""Before a letter these name a clip. After "right" or "first" they need not."""
_OTHER_NAMES = re.compile(r"\b(?:former|latter|1st|2nd|(?:clip|video|option) (?:#?[12]|one|two))\b", re.IGNORECASE)
_VERB = (
    r"(?:(?:is|was|has|had|does|did|could|would|should)(?:n['’]?t)?|can(?:not|['’]t)?|won['’]t|will|"
    r"got|went|took|kept|held|fell|came|gets|goes|keeps|takes|reaches|moves|pushes|pulls|picks|lifts|drops|misses|"
    r"fails|succeeds|wins|loses|looks|seems|stays|opens|closes|finishes)\b"
)
_ANY_VERB = (
    rf"(?:\w+ly |never |almost |just |also |still )?(?:{_VERB}|(?!series)\w+[^\Wisu]s\b|\w+ed (?:the|it|its|to)\b)"
)
_NO_ARTICLE = rf"\s*$|\S| (?:{_VERB}|(?:and|or|but|vs)\b)|\s+[<>=&/]+\s+b\b|\s+[^\W{_LATIN}]"
"""What follows an A that cannot be the article."""
_CLAUSE = r"(?:^|[.!?;:,(\n]|\b(?:and|but|while|whereas|because|since|as|only))\s*"
_SENTENCE = r"(?:^|[.!?;:\n])[\s\"'“(]*"
_THING = r"\b(?:point|plan|type|shape|letter|object|block|cube|box|bin|button|goal|target|position|joint|usb) "


def swap_sides(reason: str, instruction: str) -> str:
    """``reason`` as it would have been typed with the clips the other way round."""
    for word, names_clip in reversed(list(_read(reason, instruction))):
        if names_clip:
            other = _OTHER[word[0].lower()]
            other = other.upper() if word[0].isupper() else other.title() if word[0].istitle() else other
            reason = reason[: word.start()] + other + reason[word.end() :]
    return reason


def doubtful_word(reason: str, instruction: str) -> str | None:
    """The first word that may or may not name a clip."""
    doubts = [word for word, names_clip in _read(reason, instruction) if names_clip is None]
    return next((word[0] for word in (*doubts, *_OTHER_NAMES.finditer(reason))), None)


def _read(reason: str, instruction: str) -> Iterator[tuple[re.Match[str], bool | None]]:
    """Each word that could name a clip, and whether it does. ``None`` is a doubt."""
    for word in _WORD.finditer(reason):
        before, after = reason[: word.start()], reason[word.end() :]
        if len(word[0]) == 1:
            yield word, _letter_names_clip(before, word[0], after, instruction)
        else:
            yield word, _place_names_clip(before, word[0].lower(), after)


def _letter_names_clip(before: str, letter: str, after: str, instruction: str) -> bool | None:
    if _ends(before, rf"\b(?:{_CLIP}|{_ATTEMPT}) "):
        is_no_article = letter != "a" or _begins(after, rf"{_NO_ARTICLE}| (?:the|it|an?)\b| {_ANY_VERB}")
        return True if is_no_article else None
    if _ends(before, r"</|(?<!\b[ab])<|[\\@#$]|\b[^\Wab]\.") or _begins(after, r"\.[a-z]\b"):
        return False  # Markup, or an abbreviation.
    if _ends(before, rf"{_THING}|\w-") or _begins(after, r"-\w") or re.search(r"\w [AB]\b", instruction):
        return None if letter != "a" else False  # The scene may have an A of its own.
    if letter in "Bb" or _begins(after, _NO_ARTICLE):
        return True
    if letter == "A":
        shouted = (before + after).isupper() and len(before + after) > 8
        inside = not (_ends(before, _SENTENCE) or shouted)
        return True if inside or _begins(after, f" {_ANY_VERB}") else None
    if _ends(before, rf"{_CLAUSE}|\bthan ") and _begins(after, f" {_ANY_VERB}"):
        return True
    if _ends(before, rf"{_SENTENCE}|\b(?:prefer|choose|pick) ") or _begins(after, r" (?:the|it|its|because|by|in)\b"):
        return None
    names_b = re.search(r"(?<![<\w/])b(?![\w>])", f"{before} {after}", re.IGNORECASE)
    return None if names_b and not _ends(before, rf"\b{_VERB} (?:only |just )?|\b(?:takes|makes|with|of) ") else False


def _place_names_clip(before: str, place: str, after: str) -> bool | None:
    if _begins(after, rf"(?:[- ]hand)? {_CLIP}\b") or _ends(before, rf"\b{_CLIP} on the "):
        return True
    if _ends(before, rf"{_SENTENCE}(?:the )?") and _begins(after, rf" one {_ANY_VERB}"):
        return True
    if place in ("first", "second"):
        return None if _ends(before, rf"\b(?:the|than) |{_SENTENCE}") else False
    if _ends(before, rf"{_CLAUSE}the |(?:^|[.!?;:,\n]|\b(?:but|while|whereas))\s*") and _begins(after, f" {_VERB}"):
        return True
    return True if _ends(before, r"\bthan (?:the )?") and _begins(after, r" one\b|\W*$") else None


def _ends(text: str, pattern: str) -> bool:
    return re.search(rf"(?:{pattern})\Z", text, re.IGNORECASE) is not None


def _begins(text: str, pattern: str) -> bool:
    return re.match(pattern, text, re.IGNORECASE) is not None
