"""Why the winner won: a reward term in which it was ahead, put into words (ReCouPLe, section IV-B)."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from annotators.segments import Segment
from annotators.settings import ReasonSettings
from annotators.teachers.wordings import WORDINGS
from data_cards import PrefkitError
from data_cards.format.records import OTHER_TERMS, REMAINDER, Pair

MAX_REASON_LENGTH = 500
"""The most characters in a reason that is typed on the page."""
_SPACE = re.compile(r"[\xa0\u1680\u2000-\u200a\u202f\u205f\u3000]")
_NOT_TEXT = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass(frozen=True)
class Reason:
    sentence: str
    key: str | None = None
    """The reward term that the sentence stands for."""


ReasonAnnotator = Callable[[Segment, Segment, np.random.Generator], Reason | None]
"""From the winner, the loser and a generator: the reason, or ``None`` to give none."""


def reason_annotator(settings: ReasonSettings) -> ReasonAnnotator | None:
    """The annotator that ``--reasons`` and its flags ask for."""
    if settings.reasons == "none":
        return None
    temperature = settings.reason_temperature if settings.reasons == "softmax" else 0
    return partial(now_and_then, settings.reason_fraction, partial(_term_reason, temperature))


def now_and_then(
    fraction: float, annotator: ReasonAnnotator, winner: Segment, loser: Segment, rng: np.random.Generator
) -> Reason | None:
    """Explains a random ``fraction`` of the pairs. A larger fraction keeps the reasons of a smaller one."""
    return annotator(winner, loser, rng) if rng.random() < fraction else None


def stored_reasons(pairs: Iterable[Pair]) -> ReasonAnnotator:
    """Repeats the reason of a stored pair, as long as its winner is still the winner."""
    reasons = {
        pair.spans if pair.label > 0.5 else pair.spans[::-1]: Reason(pair.reason, pair.reason_key)
        for pair in pairs
        if pair.reason and pair.label != 0.5
    }
    return lambda winner, loser, rng: reasons.get((winner.span, loser.span))


def typed_reason(text: str, longest: int | None = MAX_REASON_LENGTH) -> str | None:
    """A person's reason as it is stored, or ``None`` for a blank one."""
    text = unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")
    text = _SPACE.sub(" ", text).strip()
    if longest is not None and len(text) > longest:
        raise PrefkitError(f"The reason has {len(text)} characters. Shorten it to {longest}.")
    if found := _NOT_TEXT.search(text):
        raise PrefkitError(f"The reason contains {found[0]!a}, which is not text. Remove it.")
    return text or None


def _term_reason(temperature: float, winner: Segment, loser: Segment, rng: np.random.Generator) -> Reason:
    """Draws a term with probability softmax(advantage / temperature), or at 0 takes the largest.

    As in the paper, the term drawn need not favour the winner.
    """
    advantages, terms = winner.term_totals - loser.term_totals, winner.task_info.reward_terms or [""]
    is_rounding = terms[-1] == OTHER_TERMS and abs(advantages[-1]) <= 1e-5 * np.abs(advantages).max()
    if terms[-1] == REMAINDER or is_rounding:
        advantages = advantages[:-1]
    if temperature:
        weights = np.exp((advantages - advantages.max()) / temperature)
        key = terms[rng.choice(len(weights), p=weights / weights.sum())]
    else:
        key = terms[advantages.argmax()]
    sentences = WORDINGS.get(key, (f"it does better on {key.replace('_', ' ')}",))
    return Reason(sentences[rng.integers(len(sentences))], key)
