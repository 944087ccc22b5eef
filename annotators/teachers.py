"""Simulated teachers: rules that say which of two segments is better."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from annotators.regret import negative_policy_regret, negative_regret
from annotators.segments import Segment


@dataclass(frozen=True)
class Judgment:
    label: float
    """The probability that a is preferred."""
    score_a: float | None = None
    score_b: float | None = None
    reason: str | None = None
    """Why the winner won, where the teacher can say so itself."""


def choice_of(label: float) -> Literal["a", "b", "tie"]:
    return "tie" if label == 0.5 else "a" if label > 0.5 else "b"


class Teacher(Protocol):
    def __call__(self, a: Segment, b: Segment, rng: np.random.Generator) -> Judgment | None:
        """Judge a pair, or return ``None`` to skip it. All randomness comes from ``rng``."""


@dataclass(frozen=True)
class ScoreTeacher:
    """The higher score wins, and equal scores tie."""

    score: Callable[[Segment], float]

    def __call__(self, a: Segment, b: Segment, rng: np.random.Generator) -> Judgment:
        score_a, score_b = self.score(a), self.score(b)
        return Judgment(0.5 if score_a == score_b else float(score_a > score_b), score_a, score_b)


def segment_return(segment: Segment) -> float:
    return float(segment.rewards.sum())


EXACT_TEACHERS: dict[str, Teacher] = {
    "oracle": ScoreTeacher(segment_return),
    "regret": ScoreTeacher(negative_regret),
    "policy-regret": ScoreTeacher(negative_policy_regret),
}
"""The teachers that have no parameters and make no mistakes."""
