"""A user's own teacher, a callable or one named as ``module:callable``."""

import math
import traceback
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from annotators.fingerprints import callable_digest, callable_name
from annotators.segments import Segment
from annotators.teachers.judgment import Judgment
from data_cards.base.errors import PrefkitError
from data_cards.base.plugins import code_digest, load_callable


class UserTeacher:
    """Calls ``callable(a, b, rng)`` and checks what comes back: a label, a :class:`Judgment`, or ``None``."""

    def __init__(self, teacher: str | Callable[..., Any]) -> None:
        if isinstance(teacher, str):
            self._judge, self.name, self.code = load_callable(teacher), teacher, code_digest(teacher, runs_here=True)
        else:
            self._judge, self.name, self.code = teacher, callable_name(teacher), callable_digest(teacher)

    def __call__(self, a: Segment, b: Segment, rng: np.random.Generator) -> Judgment | None:
        try:
            answer = self._judge(a, b, rng)
        except PrefkitError:
            raise
        except Exception as error:
            line = "".join(f", at line {frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)[1:2])
            raise PrefkitError(
                f"The teacher {self.name} failed on a pair of {a.task}{line}: {type(error).__name__}: {error}. "
                "It is called as teacher(a, b, rng), with two segments and a NumPy generator."
            ) from error
        if answer is None:
            return None
        judgment = answer if isinstance(answer, Judgment) else Judgment(answer)
        scores = (judgment.score_a, judgment.score_b)
        numbers = [judgment.label, *(score for score in scores if score is not None)]
        if not all(isinstance(n, Real | np.bool_) and math.isfinite(n) for n in numbers) or not 0 <= numbers[0] <= 1:
            raise PrefkitError(
                f"The teacher {self.name} returned {answer!r:.80}. Return the probability that a is preferred "
                "(1, 0, or 0.5 for a tie), a Judgment of that and two finite scores, or None to skip."
            )
        if not isinstance(judgment.reason, str | None):
            raise PrefkitError(f"The teacher {self.name} gave the reason {judgment.reason!r:.80}. Give text.")
        score_a, score_b = (None if score is None else float(score) for score in scores)
        reason = (judgment.reason or "").encode(errors="replace").decode()  # Half an emoji cannot be stored.
        return Judgment(float(judgment.label), score_a, score_b, reason.strip() or None)
