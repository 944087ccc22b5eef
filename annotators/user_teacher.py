"""A user's own teacher, named as ``module:callable``."""

import math
import traceback
from numbers import Real

import numpy as np

from annotators.segments import Segment
from annotators.teachers import Judgment
from data_cards.errors import PrefkitError
from data_cards.plugins import load_callable


class UserTeacher:
    """Calls ``callable(a, b, rng)`` and checks what comes back: a label, a :class:`Judgment`, or ``None``."""

    def __init__(self, reference: str) -> None:
        self._reference = reference
        self._judge = load_callable(reference)

    def __call__(self, a: Segment, b: Segment, rng: np.random.Generator) -> Judgment | None:
        try:
            answer = self._judge(a, b, rng)
        except PrefkitError:
            raise
        except Exception as error:
            line = "".join(f", at line {frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)[1:2])
            raise PrefkitError(
                f"The teacher {self._reference} failed on a pair of {a.task}{line}: {type(error).__name__}: {error}. "
                "It is called as teacher(a, b, rng), with two segments and a NumPy generator."
            ) from error
        if answer is None:
            return None
        judgment = answer if isinstance(answer, Judgment) else Judgment(answer)
        scores = (judgment.score_a, judgment.score_b)
        numbers = [judgment.label, *(score for score in scores if score is not None)]
        if not all(isinstance(n, Real | np.bool_) and math.isfinite(n) for n in numbers) or not 0 <= numbers[0] <= 1:
            raise PrefkitError(
                f"The teacher {self._reference} returned {answer!r:.80}. Return the probability that a is preferred "
                "(1, 0, or 0.5 for a tie), a Judgment of that and two finite scores, or None to skip."
            )
        if not isinstance(judgment.reason, str | None):
            raise PrefkitError(f"The teacher {self._reference} gave the reason {judgment.reason!r:.80}. Give text.")
        score_a, score_b = (None if score is None else float(score) for score in scores)
        return Judgment(float(judgment.label), score_a, score_b, (judgment.reason or "").strip() or None)
