"""What prefkit asks of a teacher: judgments for a batch of comparisons, with frames if it wants them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from annotators.frames import Frames, Renderer, no_frames
from annotators.segments import Segment
from annotators.teachers.judgment import Judgment

Answer = Judgment | float | None
"""The probability that a is preferred, a judgment that says more, or ``None`` to skip."""


@dataclass(frozen=True)
class Comparison:
    """One question for a teacher. It holds nothing of any earlier judgment."""

    a: Segment
    b: Segment
    rng: np.random.Generator
    """This pair's own stream, which does not depend on what else is asked."""
    _render: Renderer = field(default=no_frames, repr=False)

    def frames(self) -> tuple[Frames, Frames]:
        """The RGB frames (T, H, W, 3) of a and of b. Nothing is decoded or drawn until this is called."""
        return self._render(self.a), self._render(self.b)


class Teacher(ABC):
    """A judge of several pairs at a time. Give it ``judge``, and name it as ``module:Class``."""

    batch_size: int = 16
    """The most comparisons in a call, and so the most answers that a failure can lose."""

    @abstractmethod
    def judge(self, comparisons: Sequence[Comparison]) -> Iterable[Answer]:
        """One answer for each comparison, in order. They are all of one task."""

    def __call__(self, a: Segment, b: Segment, rng: np.random.Generator) -> Answer:
        """Judge one pair, without frames."""
        (answer,) = self.judge([Comparison(a, b, rng)])
        return answer
