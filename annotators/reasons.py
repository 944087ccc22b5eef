"""Why the winner won: a reward term in which it was ahead, put into words (ReCouPLe, section IV-B)."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from annotators.segments import Segment
from annotators.settings import ReasonSettings
from annotators.wordings import WORDINGS
from data_cards.records import Floats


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


def _advantages(winner: Segment, loser: Segment) -> Floats:
    return winner.term_totals - loser.term_totals


def _worded(segment: Segment, term: int, rng: np.random.Generator) -> Reason:
    key = (segment.task.reward_terms or [])[term]
    sentences = WORDINGS.get(key, (f"it does better on {key.replace('_', ' ')}",))
    return Reason(sentences[rng.integers(len(sentences))], key)
