"""The imperfect teachers of B-Pref (Lee et al., 2021), which err, tie and skip."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from annotators.segments import Segment
from annotators.teachers.exact import segment_return
from annotators.teachers.judgment import Judgment


@dataclass(frozen=True)
class ImperfectTeacher:
    """The oracle with any mix of flaws. In order: skip, mark a tie, discount, choose, flip.

    Skips and ties go by undiscounted returns, and a tie is never flipped. The scores are the discounted returns.
    """

    mean_reward: float
    """The task's mean reward per step. Thresholds are shares of this times a segment's length.

    For a skip that is each segment's own length, and for a tie the mean of the two.
    """
    beta: float | None = None
    """Rationality of a Bradley–Terry draw. With ``None``, the higher score wins."""
    discount: float = 1.0
    mistake_rate: float = 0.0
    skip_threshold: float | None = None
    equal_threshold: float = 0.0

    def __call__(self, a: Segment, b: Segment, rng: np.random.Generator) -> Judgment | None:
        return_a, return_b = segment_return(a), segment_return(b)
        average_a, average_b = self.mean_reward * a.length, self.mean_reward * b.length
        # As in B-Pref, a threshold that is not above zero skips nothing.
        share = self.skip_threshold or 0
        if share * self.mean_reward > 0 and return_a <= share * average_a and return_b <= share * average_b:
            return None
        score_a, score_b = self._score(a), self._score(b)
        # Where rewards are costs the average is negative, and its size is still the scale of a difference.
        if abs(return_a - return_b) < self.equal_threshold * abs(average_a + average_b) / 2:
            return Judgment(0.5, score_a, score_b)
        noise, slip = rng.logistic(), rng.random()
        if self.beta is not None:
            label = float(self.beta * (score_a - score_b) > noise)
        else:
            label = 0.5 if score_a == score_b else float(score_a > score_b)
        return Judgment(1 - label if slip < self.mistake_rate else label, score_a, score_b)

    def _score(self, segment: Segment) -> float:
        return float((segment.rewards * self.discount ** np.arange(segment.length)[::-1]).sum())


def mean_reward(episodes: Sequence[Segment]) -> float:
    """Mean episode return over mean episode length, given each episode as one whole segment."""
    return sum(map(segment_return, episodes)) / sum(episode.length for episode in episodes)
