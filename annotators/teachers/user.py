"""A user's own teacher, a callable or a :class:`Teacher`, given itself or named as ``module:name``."""

import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from numbers import Real
from typing import Any

import numpy as np

from annotators.fingerprints import callable_digest, loadable
from annotators.teachers.judgment import Judgment
from annotators.teachers.teacher import Comparison, Teacher
from data_cards.base import limits
from data_cards.base.errors import PrefkitError
from data_cards.base.plugins import callable_name, code_digest, construct, load_callable


class UserTeacher:
    """Asks a :class:`Teacher` in its batches, or calls ``callable(a, b, rng)``, and checks what comes back."""

    def __init__(self, teacher: str | Callable[..., Any]) -> None:
        self.name = teacher if isinstance(teacher, str) else callable_name(teacher)
        found = load_callable(teacher) if isinstance(teacher, str) else teacher
        is_class = isinstance(found, type) and issubclass(found, Teacher)
        self._judge: Callable[..., Any] = construct(found, f"teacher {self.name}") if is_class else found
        by_name = isinstance(teacher, str) or (is_class and loadable(found))
        self.code = code_digest(self.name, runs_here=True) if by_name else callable_digest(self._judge)
        self._batch_size = self._judge.batch_size if isinstance(self._judge, Teacher) else 1
        if not (isinstance(self._batch_size, int) and 1 <= self._batch_size <= limits.TEACHER_BATCH):
            raise PrefkitError(
                f"The teacher {self.name} has a batch_size of {self._batch_size!r:.40}. "
                f"Give a whole number from 1 to {limits.TEACHER_BATCH:,}."
            )

    def batches(self, comparisons: Sequence[Comparison]) -> Iterator[list[Judgment | None]]:
        """The answers, a batch at a time. Each is asked for only when the one before it has been taken."""
        for start in range(0, len(comparisons), self._batch_size):
            batch = tuple(comparisons[start : start + self._batch_size])  # So that it cannot be sorted in place.
            answers = self._answers(batch)
            if len(answers) != len(batch):  # None of them can be trusted to be beside its own pair.
                raise PrefkitError(
                    f"The teacher {self.name} gave {len(answers)} answers to {len(batch)} comparisons. "
                    "Give one for each, in order, with None to skip."
                )
            yield [self._checked(answer) for answer in answers]

    def _answers(self, batch: Sequence[Comparison]) -> list[Any]:
        try:
            if isinstance(self._judge, Teacher):
                answers = self._judge.judge(batch)
                if isinstance(answers, Mapping | Set):
                    raise TypeError(f"a {type(answers).__name__} does not list answers in order")
                return list(answers)
            return [self._judge(batch[0].a, batch[0].b, batch[0].rng)]
        except PrefkitError:
            raise
        except Exception as error:
            line = "".join(f", at line {frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)[1:2])
            usage = (
                "Its judge is given a tuple of comparisons, and returns a list of answers in the same order."
                if isinstance(self._judge, Teacher)
                else "It is called as teacher(a, b, rng), with two segments and a NumPy generator."
            )
            raise PrefkitError(
                f"The teacher {self.name} failed on a pair of {batch[0].a.task}{line}: "
                f"{type(error).__name__}: {error}. {usage}"
            ) from error

    def _checked(self, answer: Any) -> Judgment | None:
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
