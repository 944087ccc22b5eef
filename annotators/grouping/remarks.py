"""Taking a sentence apart into remarks: what is said, and of which clip.

A word has the role of the most similar word in the examples below, as the encoder sees both in their context.
"""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from annotators.grouping.models import ENGLISH, MULTILINGUAL, Models, unit
from annotators.teachers import wordings

USUAL: dict[str, tuple[Sequence[str], Sequence[str]]] = {
    "speed": (wordings.FAST, wordings.SLOW),
    "smoothness": (
        [text for text in wordings.SMOOTH if "noisy" not in text],
        ("jerky", "it moves jerkily", "it is shaky", "it jitters", "it wobbles", "the motion is rough and abrupt"),
    ),
    "height": (wordings.HIGH, wordings.LOW),
    "directness": (wordings.DIRECT, ("it wanders", "it takes a detour", "it zigzags", "it goes back and forth")),
    "opening": (wordings.OPEN, wordings.CLOSED),
    "effort": ((), wordings.GENTLE),
    "progress": (wordings.PROGRESS, ("it fails at the task", "it does not finish the job", "it makes no progress")),
    "grip": (
        ("it grasps the object better", "it has a secure grip", "it holds it firmly", "it does not drop the object"),
        ("it drops it", "it dropped the object", "the object slips out", "it has a poor grasp"),
    ),
}
"""Sentences for more and for less. Grouping starts from them, which keeps speed and smoothness apart."""
_USUAL_WORDS = {word for more, less in USUAL.values() for text in (*more, *less) for word in text.split()}
VIRTUES = ("smoothness", "directness", "progress", "grip")
"""Those of which nobody wants less."""
_EXAMPLES = """
the- otherO one- was~ clumsy | otherO one- keeps~ stopping | the- otherO robot- doesn't~ turn | otherO was~ stiff
the- other'sO elbow is~ bent | the- loserO was~ not~ careful | the- worseO clip- starts late | otherO arm- missed it-
it- spins in- the- otherO video- | lots~ of~ pauses in- the- otherO one- | the- rejectedO one- never~ lets go
the- aim of- the- otherO was~ poor | the- losingO video- has~ a~ gap | the- otherO is~ less~ tidy | it- loses time
more~ precise thanW the- other- one- | tidier thanW the- other- | not~ as~ stiff asW the- other- one- | less~ than half
it- turns unlikeW the- other- robot- | earlier comparedW to- the- other- clip- | thisW one- is~ more~ precise
it- stops less~ | the- winnerW looks~ natural | the- arm- is~ not~ bent | the- robot- waits
aA was~ clumsy | aA keeps~ stopping | clip- aA is~ tidier | in- aA it- turns | the- leftA one- starts late | aA spins
the- firstA one- is~ stiff | leftA video- has~ a~ gap | firstA is~ wider | aA turns more~ thanW b- | leftA is~ tidier
bB was~ clumsy | bB keeps~ stopping | clip- bB is~ tidier | in- bB it- turns | the- rightB one- starts late | bB spins
the- secondB one- is~ stiff | rightB video- has~ a~ gap | secondB is~ wider | bB is~ tidier thanW a- | rightB is~ tidier
tooX stiff | it- was~ far tooX late | way- tooX many~ pauses | tooX much~ spinning | overlyX careful | not~ too~ stiff
doesn't~ turn too~ much~ | it- isn't~ too~ wide | the- otherO one- was~ tooX late | it's- a~ bit~ early | careful too~
a~ tidy finish | a~ lot~ more~ careful | takes a~ wide turn | it- turns to the left | leans right | on the right side
the left edge of the shelf | right on the mark | goes further left | it- presses the button first | waits a~ second
the- otherO hand~ is~ bent | ends in a~ corner | the hand~ is~ bent | very~ careful | stays~ bent | don't~ wait
better- | i- prefer- thisW one- | i- like- that- it- waits | good- overall- | no ideaN | not sureN | i don't knowN
please- be~ careful | i- want- it- to- wait | because- it- is~ early | just- seems- best- | nice- | fewer~ pauses
without~ a~ gap | really~ tidy | so~ stiff | keep~ it- tidy | is~ really~ wide | was~ very~ late | earlier | neater
the- one- i- didn't- pickO spins | the- one- i- didn't- chooseO is~ late | didn't~ pick up the box | left of the shelf
the- one- i- pickedW is~ tidy | picked up the box | right of the shelf | didn't~ turn | it- chose the box
thisW clip- has~ no~ pauses | it- moves~ with~ care | move~ carefully | tidy motion~ | the movement~ is~ stiff
precise movements~ | i- like- it- more~ | the- winnerW goes~ wide | go~ early | the- motion~ is~ late
"""
"""Model-written. O is the other clip, W the winner, A and B a clip by name, and X an excess. N makes a remark void. A
word with a dash says nothing, and one with a tilde says nothing of the topic."""
_FOREIGN = """
el- otroO es~ más~ torpe | se- mueve~ con~ cuidado | der- andereO ist~ zuX spät | bewegt~ sich- genauer
l'autreO est~ moins~ précis | il- bouge~ avec~ soin | è~ più~ preciso | o- outroO não~ para | de- andereO is~ teX laat
другойO точнее | jest~ bardziej~ dokładny | daha~ dikkatli | den- andraO är~ sämre | 더~ 정확하다 | أكثر~ دقة
weniger~ steif | nicht~ steif | menos~ torpe | meno~ rigido | pas~ précis | genauer alsW der- andere-
più~ preciso dell'altroW | plus~ précis queW l'autre- | más~ torpe queW el- otro-
demasiadoX tarde | tropX tard | 更~ 准确 | 另一个O 很~ 笨 | 这个W 更~ 准确 | 太X 晚 了- | 比W 另一个- 更~ 准确 | 不~ 晚
更早 | 更近 | 動き~ が- 正確 | もう- 一O 方はO 雑 だった~ | こちらW の方が- 正確 | 雑 すぎるX
もう- 一- 方- よりW 正確 | 他のO 方はO 雑
"""
_ROLES = "-~OWABXN"
_BETWEEN = re.compile(
    r"[,;.!?](?:\s|$)|[\n，。；、！？]|而且|但是|并且|\s(?:and|but|while|whereas|though|although|yet|[&+/–—-])\s"
)
_PLAINER = {
    r"\b(is|was|are|were|do|does|did|has|have|had|ca|wo|could|would|should)(?:n['’`´]?t)\b": r"\1n't",
    r"(?<!at )\bleast\b": "less",
    r"\b(neither|nor)\b": ", not",
    r"\bthan the (?!(?:other|left|right|first|second|last|previous) )(\w+) one\b": r", the other one is \1",
}
"""Wordings that the models misread."""
NEGATION = re.compile(r"\b(?:no|not|never|without|avoid|cannot|\w+n't)\b")
_WORD = re.compile(r"[\u0900-\u0eff]+|[^\W_]+(?:['-][^\W_]+)*")
"""Indic and Thai vowel signs are no letters to Python."""
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]")
"""Thai, Lao, Japanese and Chinese have no spaces, so the encoder's tokens stand for their words."""
_SAME_ROLE, _SAME_WORD, _FOREIGN_SHARE = 0.55, 0.75, 0.05
_TYPO = 0.8
"""A word as like a usual one as that is no sign of another language."""


class Predicate(NamedTuple):
    text: str
    topic: str
    """The text without its negations and degrees, which would put "no noise" beside "no detours"."""


class Remark(NamedTuple):
    predicate: Predicate
    subject: str
    """``O``, ``W``, ``A``, ``B`` or ``X``, as in the examples; ``?`` if in doubt; or empty if there is none."""

    def side(self, winner: str) -> int:
        """In a reason: 1 if it is about the winner, -1 if about the loser, as "too late" is, and 0 if unknown."""
        if self.subject in ("A", "B"):
            return {self.subject.lower(): 1, "": 0}.get(winner, -1)
        return {"O": -1, "X": -1, "?": 0}.get(self.subject, 1)


def models_for(sentences: Sequence[str]) -> Models:
    """The multilingual ones, if enough of the sentences are more like the foreign examples than like the English."""
    english, foreign = ([_plain(_unmarked(text)) for text in _lines(each)] for each in (_EXAMPLES, _FOREIGN))
    nearest = ENGLISH.topics([*map(_plain, sentences)]) @ ENGLISH.topics([*english, *foreign]).T
    unknown = {word for text in sentences for word in _plain(text).split() if not ENGLISH.is_word(word)}
    strange = {word for word in unknown if not difflib.get_close_matches(word, _USUAL_WORDS, 1, _TYPO)}
    is_foreign = nearest.argmax(1) >= len(english)
    is_foreign &= np.array([not strange.isdisjoint(_plain(text).split()) for text in sentences])
    is_foreign |= np.array([*map(has_foreign_letters, sentences)])
    return MULTILINGUAL if is_foreign.mean() > _FOREIGN_SHARE else ENGLISH


def has_foreign_letters(text: str) -> bool:
    return not _plain(text).isascii()


def remarks_of(sentences: Sequence[str], models: Models, context: Iterable[str] = ()) -> list[list[Remark]]:
    """Those of each sentence. Typos are read as words of the other sentences, or of ``context``."""
    counts = Counter(word for text in {*sentences, *context} for word in _plain(text).split())
    sound = {word for word, count in counts.items() if models.is_word(word) or count > 1}
    sound |= _USUAL_WORDS

    def spelled(word: str) -> str:
        if _UNSPACED.search(word):
            return " ".join(models.tokens(word))
        if word in sound or not word.isascii() or NEGATION.match(word):
            return word
        alike = sorted(
            each for each in sound if each[0] == word[0] and abs(len(each) - len(word)) < 2
        )  # No un- is lost.
        swapped = [each for each in alike if sorted(each) == sorted(word)]
        return next(iter(swapped or difflib.get_close_matches(word, alike, 1, _SAME_WORD)), word)

    clauses = [
        [" ".join(map(spelled, words)) for part in _BETWEEN.split(text) if (words := _plain(part).split())]
        for text in map(plainer, sentences)
    ]
    roles = _roles(sorted({clause for each in clauses for clause in each}), models)
    return [_remarks([list(zip(clause.split(), roles[clause], strict=False)) for clause in each]) for each in clauses]


def _remarks(clauses: Sequence[Sequence[tuple[str, str]]]) -> list[Remark]:
    """A clause without a subject goes on with that of the one before."""
    remarks, subject = list[Remark](), ""
    for clause in clauses:
        roles = [role for _, role in clause]
        named = next((role for role in roles if role in "OABW"), "")
        excess = "?" if remarks else "X"  # "Tidy, but too late" may be about either clip.
        subject = named or subject or (excess if "X" in roles else "")
        text, topic = (" ".join(w for w, role in clause if role in kept).removeprefix("the ") for kept in (".~", "."))
        if topic and "N" not in roles:
            joined = (each.replace(" ", "") if _UNSPACED.search(each) else each for each in (text, topic))
            remarks.append(Remark(Predicate(*joined), subject))
    return remarks


def _roles(clauses: Sequence[str], models: Models) -> dict[str, list[str]]:
    """That of each word, which is a dot for one that is part of what is said."""
    marked = _lines(_EXAMPLES) + (_lines(_FOREIGN) if models is MULTILINGUAL else [])
    known = np.array([word[-1] if word[-1] in _ROLES else "." for text in marked for word in text.split()])
    examples = np.concatenate(models.words([*map(_unmarked, marked)]))
    centre, roles = examples.mean(0), {}
    examples = unit(examples - centre)
    for clause, words in zip(clauses, models.words(clauses), strict=True):
        near = unit(words - centre) @ examples.T
        roles[clause] = found = np.where(near.max(1) > _SAME_ROLE, known[near.argmax(1)], ".").tolist()
        for n, word in enumerate(clause.split()[: len(found)]):
            if NEGATION.fullmatch(word) and found[n] == "-" and found[n + 1 : n + 2] != ["O"]:
                found[n] = "~"  # Only in "the one I didn't pick" does it say nothing.
    return roles


def plainer(text: str) -> str:
    text = text.lower()
    for pattern, plain in _PLAINER.items():
        text = re.sub(pattern, plain, text)
    return text


def _unmarked(text: str) -> str:
    return " ".join(word.rstrip(_ROLES) for word in text.split())


def _lines(text: str) -> list[str]:
    return [each.strip() for each in re.split(r"[|\n]", text.strip())]


def _plain(text: str) -> str:
    return " ".join(_WORD.findall(text.lower().replace("’", "'")))
