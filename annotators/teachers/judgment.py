"""What a teacher answers, and the simplest form that one takes."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from annotators.segments import Segment


@dataclass(frozen=True)
class Judgment:
    label: float
    """The probability that a is preferred."""
    score_a: float | None = None
    score_b: float | None = None
    reason: str | None = None
    """Why the winner won, where the teacher can say so itself."""


class Rule(Protocol):
    """A teacher as a function of one pair."""

    def __call__(self, a: Segment, b: Segment, rng: np.random.Generator) -> Judgment | None:
        """Judge a pair, or return ``None`` to skip it. All randomness comes from ``rng``."""
