"""Earlier reasons, grouped for the page's buttons. It loads no model, and a group changes nothing that is stored."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from annotators.questions import reason_digest
from data_cards.format.manifest import ReasonGroup

_BUTTONS, _STEM = 18, 4
_FILLER = """about again also because been better clip could didn does doesn even first from gets goes have into just
left less like looks made makes more most move moves movement moving much never only other over really right robot
second seems some than that their them then there they this very video wasn well were when while with without"""


def grouped(reasons: Sequence[str], stored: Mapping[str, ReasonGroup], instruction: str) -> list[dict[str, Any]]:
    """The commonest of ``reasons``, as groups with a ``name`` and their ``texts``. The last may have no name.

    A reason is under the aspects that ``pref-gen reasons`` found in it. Any other joins those that share a word's stem
    with it, unless the task's ``instruction`` has that word.
    """
    common = dict(Counter(reversed(reasons)).most_common(_BUTTONS))  # Of equally common ones, the newest.
    unused = {*_FILLER.split(), *_words(instruction)}
    texts = [text for text in dict.fromkeys(reasons) if text in common]
    stems = {text: {word[:_STEM]: word for word in _words(text) if word not in unused} for text in texts}
    shared = Counter(stem for own in stems.values() for stem in own)
    known = {text: ", ".join(found.aspects) for text in stems if (found := stored.get(reason_digest(text)))}
    names: dict[str, str] = {}
    for text in sorted(stems, key=lambda text: not known.get(text)):
        names = {stem: known.get(text) or word for stem, word in stems[text].items()} | names
    groups = defaultdict[str, list[str]](list)
    for text, own in stems.items():
        stem = max(own, key=shared.__getitem__, default="")
        groups[known.get(text) or (names[stem] if shared[stem] > 1 else "")].append(text)
    return [{"name": name, "texts": groups[name]} for name in sorted(groups, key=lambda name: not name)]


def _words(text: str) -> list[str]:
    return [word for word in re.findall(r"\w+", text.casefold()) if len(word) >= _STEM]
