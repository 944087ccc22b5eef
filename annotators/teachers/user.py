"""A user's own teacher, which may cost money. Each pair is asked about once, even if the run is interrupted."""

import inspect
import math
import sys
import traceback
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from functools import partial
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from annotators.teachers.answers import TeacherEntry, TeacherHeader, saved_answers
from annotators.teachers.teacher import Comparison, Judgment, Teacher, unjudged
from data_cards import PrefkitError
from data_cards.base import limits
from data_cards.base.plugins import callable_name, code_digest, construct, load_callable, module_digest
from data_cards.format.records import choice_of

_STOPPED: dict[str, tuple[str, list[object]]] = {}
"""For each interrupted teacher that no file describes, by name: its random id, and its parts when it stopped."""


class UserTeacher:
    """Asks a :class:`Teacher` in its batches, or calls ``callable(a, b, rng)``, and checks and saves the answers."""

    def __init__(self, teacher: str | Callable[..., Any]) -> None:
        self.name = teacher if isinstance(teacher, str) else callable_name(teacher)
        self._given = given = load_callable(teacher) if isinstance(teacher, str) else teacher
        is_class = isinstance(given, type) and issubclass(given, Teacher)
        self._judge: Callable[..., Any] = construct(given, f"teacher {self.name}") if is_class else given
        self._batch_size = self._judge.batch_size if isinstance(self._judge, Teacher) else 1
        if not (isinstance(self._batch_size, int) and 1 <= self._batch_size <= limits.TEACHER_BATCH):
            raise PrefkitError(
                f"The teacher {self.name} has a batch_size of {self._batch_size!r:.40}. "
                f"Give a whole number from 1 to {limits.TEACHER_BATCH:,}."
            )
        module, _, attribute = self.name.partition(":")
        by_name = isinstance(teacher, str) or getattr(sys.modules.get(module), attribute, None) is teacher
        self._file = code_digest(self.name, runs_here=True) if by_name else module_digest(module, runs_here=True)
        self.loadable = by_name and module != "__main__"
        """Whether a command can load this same teacher by its name."""
        self._code = self._file if by_name and self._file else self._random_id()
        self._codes_used: Counter[str | None] = Counter()
        self.gave_reasons = False

    @contextmanager
    def journalled(self, root: Path, name: str, seed: int, overwrite: bool, keep_answers: bool) -> Iterator[None]:
        """Save answers in the journal of the label set ``name`` until the block ends."""
        run = TeacherHeader(teacher=self.name, seed=seed, overwrite=overwrite)
        with saved_answers(root, name, run, self._code, keep_answers=keep_answers) as self._journal:
            _STOPPED.pop(self.name, None)
            try:
                yield
            except BaseException:
                _STOPPED[self.name] = self._code, _parts(self._given)
                raise

    def judge(self, comparisons: Sequence[Comparison]) -> Iterator[Judgment | None]:
        """Yields saved answers. The next missing batch is asked for only when the caller reaches it."""
        answers = self._journal.answers
        asked = [(unjudged(each.a, each.b, self.name).pair_id, each) for each in comparisons]
        missing = ((pair_id, each) for pair_id, each in asked if pair_id not in answers)
        for pair_id, _ in asked:
            if pair_id not in answers:
                self._ask(dict(islice(missing, self._batch_size)))
            entry = answers[pair_id]
            self._codes_used[entry.code_digest] += 1
            self.gave_reasons |= bool(entry.reason) and entry.choice != "tie"
            yield None if entry.label is None else Judgment(entry.label, entry.score_a, entry.score_b, entry.reason)

    @property
    def record(self) -> dict[str, Any]:
        """For the label set's settings: the file that answered, and how many answers are from earlier code."""
        earlier = {code: count for code, count in self._codes_used.items() if code != self._code}
        return {"code_digest": self._file} | ({"keep_answers": earlier} if earlier else {})

    def _random_id(self) -> str:
        """No file tells two closures or objects apart, so one is the same only if it is untouched since it stopped."""
        known, before = _STOPPED.get(self.name, ("", []))
        same = list(map(id, before)) == list(map(id, _parts(self._given)))
        return known if same else uuid.uuid4().hex

    def _ask(self, batch: dict[str, Comparison]) -> None:
        answers = self._answers(tuple(batch.values()))  # A tuple, so that it cannot be sorted in place.
        if len(answers) != len(batch):  # They cannot be matched to their pairs.
            raise PrefkitError(
                f"The teacher {self.name} gave {len(answers)} answers to {len(batch)} comparisons. "
                "Give one for each, in order, with None to skip."
            )
        for entry in list(map(self._entry, batch, answers)):  # All are checked before any is saved.
            self._journal.append(entry)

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

    def _entry(self, pair_id: str, answer: Any) -> TeacherEntry:
        entry = partial(TeacherEntry, pair_id=pair_id, code_digest=self._code)
        if answer is None:
            return entry(choice="skip")
        judgment = answer if isinstance(answer, Judgment) else Judgment(answer)
        scores = (judgment.score_a, judgment.score_b)
        numbers = [judgment.label, *(score for score in scores if score is not None)]
        if not all(isinstance(n, Real | np.bool_) and math.isfinite(n) for n in numbers) or not 0 <= numbers[0] <= 1:
            raise PrefkitError(
                f"The teacher {self.name} returned {answer!r:.80}. Return the probability that a is preferred "
                "(1, 0, or 0.5 for a tie), a Judgment of that and two finite scores, or None to skip."
            )
        if not isinstance(judgment.reason, str | None):
            raise PrefkitError(f"The teacher {self.name} gave the reason {judgment.reason!r:.80}. Return a string.")
        label, (score_a, score_b) = float(judgment.label), (None if score is None else float(score) for score in scores)
        reason = (judgment.reason or "").encode(errors="replace").decode().strip()  # Half an emoji cannot be stored.
        return entry(choice=choice_of(label), label=label, score_a=score_a, score_b=score_b, reason=reason or None)


def _parts(teacher: Any) -> list[object]:
    """A teacher, and the variables or attributes that it was made with."""
    if inspect.isfunction(teacher):
        used = inspect.getclosurevars(teacher)
        return [teacher, *used.nonlocals.values(), *used.globals.values()]
    if inspect.ismethod(teacher):
        return _parts(teacher.__self__)
    if isinstance(teacher, partial):
        return [teacher, *_parts(teacher.func)]
    return [teacher, *getattr(teacher, "__dict__", {}).values(), *vars(type(teacher)).values()]
