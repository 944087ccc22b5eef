"""A user's own teacher, a callable or a :class:`Teacher`, given itself or named as ``module:name``."""

import dis
import functools
import hashlib
import inspect
import math
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from numbers import Number, Real
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from annotators.teachers.answers import TeacherEntry, TeacherHeader, TeacherJournal, saved_answers
from annotators.teachers.teacher import Comparison, Judgment, Teacher, unjudged
from data_cards.base import limits
from data_cards.base.errors import PrefkitError
from data_cards.base.plugins import callable_name, code_digest, construct, load_callable, module_digest
from data_cards.format.records import choice_of
from data_cards.store.reader import Dataset

_ASSIGNMENTS = ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR")


def loadable(function: Callable[..., Any]) -> bool:
    """Whether another process gets this very function from its name."""
    module, _, name = callable_name(function).partition(":")
    return module != "__main__" and getattr(sys.modules.get(module), name, None) is function


def callable_digest(function: Callable[..., Any]) -> str:
    """A hash of the code, and of the numbers, strings, arrays and functions that it was made with.

    Whatever may change as it runs, such as a counter, a list or a client, is left out.
    """
    module = module_digest(callable_name(function).partition(":")[0], runs_here=True)
    if module and loadable(function):
        return module
    return hashlib.sha256("\0".join([module, *_parts(function, set())]).encode()).hexdigest()[:16]


def _parts(value: object, seen: set[int]) -> Iterator[str]:
    if value is None or isinstance(value, Number | str | bytes | PurePath):
        yield repr(value)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield hashlib.sha256(value.tobytes()).hexdigest()
    elif isinstance(value, tuple):
        yield from (part for item in value for part in _parts(item, seen))
    elif isinstance(value, CodeType):
        yield from _parts((value.co_code, value.co_names, value.co_consts), seen)
    elif callable(value) and not isinstance(value, type) and id(value) not in seen:
        seen.add(id(value))
        yield from _parts(_made_of(value), seen)


def _made_of(function: Callable[..., Any]) -> tuple[object, ...]:
    if isinstance(function, functools.partial):
        return function.func, function.args, *function.keywords.items()
    if isinstance(function, FunctionType):
        used = inspect.getclosurevars(function)
        # A notebook has no file whose digest would cover the globals.
        own = {} if "__file__" in function.__globals__ else used.globals
        values = _unassigned({**own, **used.nonlocals}, [function])
        return function.__code__, function.__defaults__, *(function.__kwdefaults__ or {}).items(), *values
    owner, call = (function.__self__, function.__func__) if isinstance(function, MethodType) else (function, None)
    kinds = [kind for kind in type(owner).__mro__ if kind.__module__ == type(owner).__module__]
    members = {name: member for kind in reversed(kinds) for name, member in vars(kind).items()}
    methods = {name: method for name, method in members.items() if isinstance(method, FunctionType)}
    shared = {name: member for name, member in members.items() if name not in methods and not name.startswith("__")}
    running = [method for name, method in methods.items() if not name.endswith("init__")]
    return call, *running, *_unassigned({**shared, **getattr(owner, "__dict__", {})}, running)


def _unassigned(values: Mapping[str, object], functions: Iterable[FunctionType]) -> list[tuple[str, object]]:
    """The named values that none of ``functions`` assigns to."""
    assigned = {i.argval for f in functions for i in dis.get_instructions(f) if i.opname in _ASSIGNMENTS}
    return [(name, values[name]) for name in sorted(values.keys() - assigned)]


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


class JournalledTeacher:
    """Repeats the journal's answer where there is one. Get one from :func:`journalled`."""

    def __init__(self, teacher: UserTeacher, journal: TeacherJournal) -> None:
        self._teacher, self._journal = teacher, journal
        self._digests: Counter[str | None] = Counter()
        self.gave_reasons = False

    def judge(self, comparisons: Sequence[Comparison]) -> Iterator[Judgment | None]:
        ids = [unjudged(each.a, each.b, self._teacher.name).pair_id for each in comparisons]
        new = {
            pair_id: each
            for pair_id, each in zip(ids, comparisons, strict=True)
            if pair_id not in self._journal.answers
        }
        waiting, batches = iter(new), self._teacher.batches(list(new.values()))
        for pair_id in ids:
            if pair_id not in self._journal.answers:
                for given in next(batches):
                    self._save(next(waiting), given)
            answer = self._journal.answers[pair_id]
            self._digests[answer.code_digest] += 1
            self.gave_reasons |= bool(answer.reason) and answer.choice != "tie"
            yield (
                None if answer.label is None else Judgment(answer.label, answer.score_a, answer.score_b, answer.reason)
            )

    def _save(self, pair_id: str, given: Judgment | None) -> None:
        said = {"choice": "skip"} if given is None else {"choice": choice_of(given.label), **vars(given)}
        self._journal.append(
            TeacherEntry.model_validate(said | {"pair_id": pair_id, "code_digest": self._teacher.code})
        )

    @property
    def record(self) -> dict[str, Any]:
        """For the label set's settings: the code that answered, and how many answers are from earlier code."""
        earlier = {code: count for code, count in self._digests.items() if code != self._teacher.code}
        return {"code_digest": self._teacher.code} | ({"keep_answers": earlier} if earlier else {})


@contextmanager
def journalled(
    dataset: Dataset, name: str, teacher: UserTeacher, seed: int, *, overwrite: bool, keep_answers: bool
) -> Iterator[JournalledTeacher]:
    """``teacher`` behind the journal of the label set ``name``. When the block ends well, the journal is set aside."""
    run = TeacherHeader(teacher=teacher.name, seed=seed, overwrite=overwrite)
    with saved_answers(dataset, name, run, teacher.code, keep_answers=keep_answers) as journal:
        yield JournalledTeacher(teacher, journal)
