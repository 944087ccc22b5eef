"""Simulated teachers: rules that say which of two segments is better."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from annotators.segments import Segment
from annotators.teachers.judgment import Judgment, Rule
from annotators.teachers.regret import negative_policy_regret, negative_regret


@dataclass(frozen=True)
class ScoreTeacher:
    """The higher score wins, and equal scores tie."""

    score: Callable[[Segment], float]

    def __call__(self, a: Segment, b: Segment, rng: np.random.Generator) -> Judgment:
        score_a, score_b = self.score(a), self.score(b)
        return Judgment(0.5 if score_a == score_b else float(score_a > score_b), score_a, score_b)


def segment_return(segment: Segment) -> float:
    return float(segment.rewards.sum())


EXACT_TEACHERS: dict[str, Rule] = {
    "oracle": ScoreTeacher(segment_return),
    "regret": ScoreTeacher(negative_regret),
    "policy-regret": ScoreTeacher(negative_policy_regret),
}
"""The teachers that have no parameters and make no mistakes."""
