"""One person's way through the questions. The page is told nothing that could sway an answer."""

import threading
from itertools import islice
from typing import Any, Literal

from annotators.page.answers import Answer, PersonJournal
from annotators.page.clips import PAIRS_AHEAD, Clips
from annotators.page.publishing import Snapshot
from annotators.page.sides import doubtful_word, swap_sides
from annotators.questions import Question
from annotators.settings import LabelSettings
from annotators.teachers.reasons import MAX_REASON_LENGTH, typed_reason
from data_cards.base.errors import PrefkitError
from data_cards.base.seeding import derive_seed

Side = Literal["left", "right"]
PageChoice = Literal["left", "right", "tie", "skip", "explain"]
"""``explain`` gives a reason for a label that is already there."""


class OutOfDateError(PrefkitError):
    """The page answered or undid something other than what is now being asked."""


class DoubtError(PrefkitError):
    """A reason has a word that may name a clip, and only its writer knows."""


class QueryQueue:
    """What is asked next, and what each answer means in the dataset's terms.

    The page knows a question by a token that stands for the journal, the pair and the sides as shown. So an answer
    from a stale tab, or one that is sent twice, cannot land on another pair or side.
    """

    def __init__(
        self, name: str, settings: LabelSettings, questions: list[Question], journal: PersonJournal, clips: Clips
    ) -> None:
        self._name, self._settings, self._journal, self._clips = name, settings, journal, clips
        self._queue = list(questions)
        self._by_id = {question.pair.pair_id: question for question in questions}
        self._by_token = {self._token(question): question for question in questions}
        self._total = min(settings.budget or len(questions), len(questions))
        self._undone: dict[str, str | None] = {}
        """The reasons of answers that were taken back, by pair id."""
        self._lock = threading.RLock()

    def state(self) -> dict[str, Any]:
        with self._lock:
            answers, upcoming = self._answers(), self._upcoming()
            self._clips.prepare(upcoming)
            state = {
                "mode": "reasons" if self._settings.reasons_only else "labels",
                "name": self._name,
                "done": len(answers),
                "total": max(self._total, len(answers)),
                "question": self._shown(upcoming[0]) if upcoming else None,
                "next": self._token(upcoming[1]) if len(upcoming) > 1 else None,
                "undo": self._token(self._by_id[answers[-1].pair_id]) if answers else None,
                "reasons": self._reasons(),
                "max_reason_length": MAX_REASON_LENGTH,
                "views": self._clips.views,
            }
            if upcoming and (pair_id := upcoming[0].pair.pair_id) in self._undone:
                return state | {"draft": self._undone[pair_id]}
            return state

    def answer(self, token: str, choice: PageChoice, reason: str, *, ask: bool = False) -> dict[str, Any]:
        """With ``ask``, a new reason that may name a clip is sent back. Otherwise such a word stays as it is."""
        with self._lock:
            question = next(iter(self._upcoming()), None)
            if question is None or token != self._token(question):
                raise OutOfDateError("That pair has its answer already, or is no longer being asked. Go on from here.")
            text = None if choice == "skip" else typed_reason(reason)
            if choice != "skip" and (choice == "explain") != self._settings.reasons_only:
                raise PrefkitError(f"This page does not take the answer {choice!r}. Reload it.")
            if choice == "explain" and text is None:
                raise PrefkitError("Type or pick a reason, or skip the pair.")
            instruction = question.pair.instruction
            # Asked whether or not the sides are swapped, which the page must not give away.
            if ask and text and text not in self._reasons() and (word := doubtful_word(text, instruction)):
                raise DoubtError(
                    f"Not saved yet. If “{word}” means a clip, write “clip A” or “clip B”. If not, answer again."
                )
            left, right = self._sides(question)
            meant = {"left": left, "right": right, "explain": question.pair.choice}.get(choice, choice)
            stored = swap_sides(text, instruction) if text and left == "b" else text
            entry = {"pair_id": question.pair.pair_id, "choice": meant, "reason": stored, "left": left}
            self._journal.append(Answer.model_validate(entry | {"typed": None if stored == text else text}))
            return self.state()

    def undo(self, token: str) -> dict[str, Any]:
        """Take back the last answer, and ask about that pair again, with its reason ready for editing."""
        with self._lock:
            last = next(reversed(self._answers()), None)
            if last is None or token != self._token(question := self._by_id[last.pair_id]):
                raise OutOfDateError("That answer is no longer the last one, so nothing was undone.")
            self._journal.append(Answer(pair_id=last.pair_id, choice="undo"))
            self._queue.sort(key=lambda other: other is not question)
            self._undone[last.pair_id] = last.typed or last.reason
            return self.state()

    def clip(self, token: str, side: Side, view: str | None = None) -> bytes:
        if (question := self._by_token.get(token)) is None:
            raise OutOfDateError("There is no such clip. Reload the page.")
        a, b = self._clips.segments(question)
        return self._clips.get(a if self._sides(question)[side == "right"] == "a" else b, view)

    def snapshot(self) -> Snapshot:
        with self._lock:
            return self._journal.length, dict(self._journal.answers)

    def finished(self) -> bool:
        with self._lock:
            return len(self._answers()) >= self._total

    def _answers(self) -> list[Answer]:
        """The answers to these questions. The journal may also hold those of other splits and tasks."""
        return [entry for pair_id, entry in self._journal.answers.items() if pair_id in self._by_id]

    def _reasons(self) -> list[str]:
        """As they were typed, and in the order of first use, so that each keeps its number."""
        return list(dict.fromkeys(e.typed or e.reason for e in self._journal.answers.values() if e.reason))

    def _upcoming(self) -> list[Question]:
        left = max(self._total - len(self._answers()), 0)
        unanswered = (question for question in self._queue if question.pair.pair_id not in self._journal.answers)
        return list(islice(unanswered, min(left, PAIRS_AHEAD)))

    def _shown(self, question: Question) -> dict[str, Any]:
        shown = {"token": self._token(question), "instruction": question.pair.instruction}
        if self._settings.reasons_only:
            shown["preferred"] = "left" if self._sides(question)[0] == question.pair.choice else "right"
        return shown

    def _sides(self, question: Question) -> tuple[str, str]:
        """Which segment is on the left and which on the right. Each name has its own shuffle."""
        flipped = derive_seed(self._settings.seed, self._name, "sides", question.pair.pair_id) % 2
        return ("b", "a") if flipped else ("a", "b")

    def _token(self, question: Question) -> str:
        return f"{derive_seed(self._journal.header.journal, question.pair.pair_id, *self._sides(question)):014x}"
