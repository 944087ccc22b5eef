"""The journal of a teacher whose answers cost money or time: its lines, and when a run may resume from it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

from annotators.journal import Entry, Header, Journal, open_journal
from annotators.label_sets import teacher_journal_path, unused_path
from data_cards import PrefkitError
from data_cards.base.console import notice
from data_cards.base.settings import flag

Asked = Literal["a first", "b first", "why a", "why b"]
"""Which of a pair's calls to a model: a choice with that segment shown first, or the reason why that one won."""


class TeacherHeader(Header):
    teacher: str
    seed: int | None = None
    """Set only where the answers depend on it."""
    overwrite: bool
    """Whether it began with ``--overwrite``. Repeating that command must resume, and not start over."""
    setup: dict[str, Any] | None = None
    """The flags that a model's answers depend on."""
    model_digest: str | None = None
    """Of ``--model`` as it was typed, since ``setup`` has only the last part of a path."""

    @staticmethod
    def digest(model: str) -> str:
        return hashlib.sha256(model.encode(errors="replace")).hexdigest()[:16]


class TeacherEntry(Entry):
    label: float | None = None
    score_a: float | None = None
    score_b: float | None = None
    code_digest: str | None = None
    asked: Asked | None = None
    reply: str | None = None
    """A model's own words, in which A is the segment that was shown first. ``choice`` is skip if they say nothing."""
    cut: bool | None = None
    revision: str | None = None
    prompt_tokens: int | None = None

    @property
    def key(self) -> str:
        return self.pair_id if self.asked is None else call_key(self.pair_id, self.asked)

    @property
    def unchecked(self) -> bool:
        """Release 0.1.0 saved Ollama's answers without checking that six images or more had arrived."""
        return self.prompt_tokens is None and (self.revision or "").endswith("fp_ollama")


TeacherJournal = Journal[TeacherHeader, TeacherEntry]


def call_key(pair_id: str, asked: Asked) -> str:
    return f"{pair_id} {asked}"


def unfinished_run(root: Path, name: str) -> TeacherJournal | None:
    """The journal of the label set ``name``, to read only."""
    path = teacher_journal_path(root, name)
    return Journal(path, TeacherHeader, TeacherEntry) if path.exists() else None


def reusable_answers(root: Path, name: str, run: TeacherHeader) -> dict[str, TeacherEntry]:
    """The saved answers that ``run`` would not ask for again."""
    journal = unfinished_run(root, name)
    return journal.answers if journal and journal.answers and goes_on(journal, run) else {}


@contextmanager
def saved_answers(
    root: Path, name: str, run: TeacherHeader, code: str | None = None, *, keep_answers: bool = False
) -> Iterator[TeacherJournal]:
    """The journal of the label set ``name``, which is archived on success. ``code`` is a user's teacher's digest."""
    path, check = teacher_journal_path(root, name), partial(goes_on, run=run, code=code, keep_answers=keep_answers)
    with open_journal(path, run, TeacherEntry, check, overwrite=run.overwrite) as journal:
        if journal.answers:
            notice(f"Resuming with the {len(journal.answers)} answers in {path}.")
        try:
            yield journal
        except BaseException as error:
            if journal.answers and path.exists():
                saved = f"Its {len(journal.answers)} answers so far are saved, and will not be asked for again."
                if code is not None and not keep_answers:
                    saved += " If you edit or recreate the teacher, add --keep-answers to keep them."
                if isinstance(error, PrefkitError):
                    raise PrefkitError(f"{error}\n{saved}") from error.__cause__
                notice(f"The teacher was stopped. {saved}")
            raise
        if not journal.in_place():
            notice(f"{root} was replaced during the run. The saved answers are in the old, renamed folder.")
        elif journal.answers:
            path.rename(unused_path(root, path.stem))


def goes_on(journal: TeacherJournal, run: TeacherHeader, code: str | None = None, keep_answers: bool = False) -> bool:
    """Whether ``run`` resumes from the journal or sets it aside. Raises an error where the user must decide."""
    begun, answers = journal.header, journal.answers.values()
    if source := _other_source(begun, run):
        if run.overwrite or all(answer.asked and answer.choice == "skip" for answer in answers):
            return False
        raise PrefkitError(
            f"{journal.path} holds {len(answers)} answers from {source}. "
            "Resume with those settings, choose another --name, or add --overwrite to set them aside and ask again."
        )
    edited = sum(answer.code_digest != code for answer in answers)
    if keep_answers or not (edited or run.overwrite):
        return True
    if run.overwrite:
        return begun.overwrite and not edited
    raise PrefkitError(
        f"The teacher {run.teacher} may have changed since it gave {edited} answers. "
        "Add --keep-answers to keep them and ask only for the rest, or --overwrite to set them aside and ask again."
    )


def _other_source(begun: TeacherHeader, run: TeacherHeader) -> str | None:
    """What the earlier answers came from, if ``run`` is something else."""
    if (begun.teacher, begun.seed) != (run.teacher, run.seed):
        return f"--teacher {begun.teacher}" + ("" if begun.seed is None else f" --seed {begun.seed}")
    old, new = begun.setup or {}, run.setup or {}
    if run.digest(old.get("model", "")) == run.model_digest:
        new = new | {"model": old["model"]}  # Release 0.1.0 kept the whole of a relative path.
    elif new.get("endpoint") and old["model"] == new["model"] and begun.model_digest not in (None, run.model_digest):
        return f"another --model whose name ends in {old['model']}"
    for key in new | old:
        # A dry run does not look a model's revision up.
        if (value := old.get(key)) == new.get(key) or (key == "revision" and key not in new):
            continue
        if key == "grid":
            return "a run with --grid" if value else "a run with --no-grid"
        if value is None or isinstance(value, bool):
            return f"a run {'with' if value else 'without'} {flag(key)}"
        others = {"prompt": "another prompt (see the file's first line)", "revision": f"the model's revision {value}"}
        return others.get(key, f"{flag(key)} {value}")
    return None
