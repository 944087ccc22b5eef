"""Asking a user's teacher, which may cost money, about each pair only once, however often the command is cut short."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from annotators.journal import Entry, Header, Journal, open_journal, sole_writer, teacher_journal_path, unused_path
from annotators.label_sets import check_new_name
from annotators.teachers.judgment import Judgment
from annotators.teachers.labelling import unjudged
from annotators.teachers.teacher import Comparison
from annotators.teachers.user import UserTeacher
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.format.records import choice_of
from data_cards.store.reader import Dataset, open_dataset


class _Run(Header):
    teacher: str
    seed: int
    overwrite: bool
    """Whether it began with ``--overwrite``. The same command again must go on, and not begin once more."""


class _Answer(Entry):
    label: float | None = None
    score_a: float | None = None
    score_b: float | None = None
    code_digest: str


class JournalledTeacher:
    """Repeats the journal's answer where there is one. Get one from :func:`journalled`."""

    def __init__(self, teacher: UserTeacher, journal: Journal[_Run, _Answer]) -> None:
        self._teacher, self._journal = teacher, journal
        self._digests: Counter[str] = Counter()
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
        self._journal.append(_Answer.model_validate(said | {"pair_id": pair_id, "code_digest": self._teacher.code}))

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
    root, run = dataset.root, _Run(teacher=teacher.name, seed=seed, overwrite=overwrite)
    path = teacher_journal_path(root, name)

    def check_new() -> None:
        check_new_name(open_dataset(root), name, overwrite=overwrite)

    busy = f"Another command is asking a teacher for the name {name!r}. Wait for it, or choose another --name."
    with sole_writer(root, name, path, busy), ExitStack() as stack:
        journal = stack.enter_context(open_journal(root, path, run, _Answer, check_new))
        if not _goes_on(journal, run, teacher.code, keep_answers):
            stack.close()
            if path.exists():
                notice(f"The earlier answers are set aside in {path.rename(unused_path(root, path.stem))}.")
            journal = stack.enter_context(open_journal(root, path, run, _Answer, check_new))
        elif journal.answers:
            notice(f"Going on from the {len(journal.answers)} answers in {path}.")
        ours = path.stat()
        try:
            yield JournalledTeacher(teacher, journal)
        except BaseException as error:
            if journal.answers and path.exists():
                saved = f"Its {len(journal.answers)} answers so far are saved, and will not be asked for again."
                saved += " If you edit the teacher first, add --keep-answers to keep them."
                if isinstance(error, PrefkitError):
                    raise PrefkitError(f"{error}\n{saved}") from error.__cause__
                notice(f"The teacher was stopped. {saved}")
            raise
        if not (path.exists() and os.path.samestat(path.stat(), ours)):
            notice(f"{root} was replaced meanwhile. The teacher's journal is in the folder that was moved aside.")
        elif journal.answers:
            path.rename(unused_path(root, path.stem))


def _goes_on(journal: Journal[_Run, _Answer], run: _Run, code: str, keep_answers: bool) -> bool:
    """Whether ``run`` takes up the journal's answers, or sets them aside. Where it does not say, it is refused."""
    begun, answers = journal.header, journal.answers.values()
    if not answers:
        return (begun.teacher, begun.seed, begun.overwrite) == (run.teacher, run.seed, run.overwrite)
    if (begun.teacher, begun.seed) != (run.teacher, run.seed):
        if run.overwrite:
            return False
        raise PrefkitError(
            f"{journal.path} holds {len(answers)} answers from --teacher {begun.teacher} --seed {begun.seed}. "
            "Go on that way, choose another --name, or add --overwrite to set them aside and ask again."
        )
    edited = sum(answer.code_digest != code for answer in answers)
    if keep_answers or not (edited or run.overwrite):
        return True
    if run.overwrite:
        return begun.overwrite and not edited
    raise PrefkitError(
        f"The teacher {run.teacher} was edited after it gave {edited} answers. Add --keep-answers to keep them "
        "and ask only for the rest, or --overwrite to set them aside and ask again."
    )
