"""Why the winner won: a reward term in which it was ahead, put into words (ReCouPLe, section IV-B)."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from annotators.segments import Segment
from annotators.settings import ReasonSettings
from annotators.teachers.wordings import GYM_WORDINGS, WORDINGS
from data_cards.base.errors import PrefkitError
from data_cards.format.records import OTHER_TERMS, REMAINDER, Floats, Pair

MAX_REASON_LENGTH = 500
"""The most characters in a reason that is typed on the page."""
_SPACE = re.compile(r"[\xa0\u1680\u2000-\u200a\u202f\u205f\u3000]")
_NOT_TEXT = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass(frozen=True)
class Reason:
    sentence: str
    key: str | None = None
    """The reward term that the sentence stands for."""


class ReasonAnnotator(Protocol):
    def __call__(self, winner: Segment, loser: Segment, rng: np.random.Generator) -> Reason | None:
        """Explain a preference, or return ``None`` to leave it bare."""


@dataclass(frozen=True)
class SoftmaxReasons:
    """Draws a term with probability softmax(advantage / temperature).

    As in the paper, the term drawn need not favour the winner.
    """

    temperature: float = 1.0

    def __call__(self, winner: Segment, loser: Segment, rng: np.random.Generator) -> Reason:
        advantages = _advantages(winner, loser)
        weights = np.exp((advantages - advantages.max()) / self.temperature)
        return _worded(winner, int(rng.choice(len(weights), p=weights / weights.sum())), rng)


def argmax_reason(winner: Segment, loser: Segment, rng: np.random.Generator) -> Reason:
    """The term in which the winner is furthest ahead."""
    return _worded(winner, int(_advantages(winner, loser).argmax()), rng)


class StoredReasons:
    """Repeats the reason of a stored pair, as long as its winner is still the winner."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        self._reasons: dict[tuple[tuple[str, int, int], ...], Reason] = {}
        for pair in pairs:
            if pair.reason and pair.label != 0.5:
                self._reasons[pair.spans if pair.label > 0.5 else pair.spans[::-1]] = Reason(
                    pair.reason, pair.reason_key
                )

    def __call__(self, winner: Segment, loser: Segment, rng: np.random.Generator) -> Reason | None:
        return self._reasons.get(tuple((s.episode.episode_id, s.start, s.length) for s in (winner, loser)))


@dataclass(frozen=True)
class SparseReasons:
    """Explains a random ``fraction`` of the pairs. A larger fraction keeps the reasons of a smaller one."""

    annotator: ReasonAnnotator
    fraction: float

    def __call__(self, winner: Segment, loser: Segment, rng: np.random.Generator) -> Reason | None:
        return self.annotator(winner, loser, rng) if rng.random() < self.fraction else None


def reason_annotator(settings: ReasonSettings) -> ReasonAnnotator | None:
    """The annotator that ``--reasons`` and its flags ask for."""
    if settings.reasons == "none":
        return None
    rules: dict[str, ReasonAnnotator] = {
        "softmax": SoftmaxReasons(settings.reason_temperature),
        "argmax": argmax_reason,
    }
    return SparseReasons(rules[settings.reasons], settings.reason_fraction)


def typed_reason(text: str, longest: int | None = MAX_REASON_LENGTH) -> str | None:
    """A person's reason as it is stored, or ``None`` for a blank one."""
    text = unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")
    text = _SPACE.sub(" ", text).strip()
    if longest is not None and len(text) > longest:
        raise PrefkitError(f"The reason has {len(text)} characters. Shorten it to {longest}.")
    if found := _NOT_TEXT.search(text):
        raise PrefkitError(f"The reason holds {found[0]!a}, which is not text. Take it out.")
    return text or None


def _advantages(winner: Segment, loser: Segment) -> Floats:
    advantages = winner.term_totals - loser.term_totals
    last = (winner.task_info.reward_terms or [""])[-1]
    is_rounding = last == OTHER_TERMS and abs(advantages[-1]) <= 1e-5 * np.abs(advantages).max()
    return advantages[:-1] if last == REMAINDER or is_rounding else advantages


def _worded(segment: Segment, term: int, rng: np.random.Generator) -> Reason:
    key = (segment.task_info.reward_terms or [])[term]
    sentences = (WORDINGS | GYM_WORDINGS).get(key, (f"it does better on {key.replace('_', ' ')}",))
    return Reason(sentences[rng.integers(len(sentences))], key)
