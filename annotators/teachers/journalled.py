"""Asking a user's teacher, which may cost money, about each pair only once, however often the command is cut short."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from annotators.teachers.judgment import Judgment
from annotators.teachers.labelling import unjudged
from annotators.teachers.saved import Answer, Run, TeacherJournal, saved_answers
from annotators.teachers.teacher import Comparison
from annotators.teachers.user import UserTeacher
from data_cards.format.records import choice_of
from data_cards.store.reader import Dataset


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
        self._journal.append(Answer.model_validate(said | {"pair_id": pair_id, "code_digest": self._teacher.code}))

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
    run = Run(teacher=teacher.name, seed=seed, overwrite=overwrite)
    with saved_answers(dataset, name, run, teacher.code, keep_answers=keep_answers) as journal:
        yield JournalledTeacher(teacher, journal)
