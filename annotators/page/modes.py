"""The page's two modes: labelling, where it is told nothing that could sway an answer, and browsing."""

import threading
from typing import Any, Literal

from annotators.page.agenda import Agenda
from annotators.page.answers import PersonEntry, PersonJournal, Snapshot
from annotators.page.clips import PAIRS_AHEAD, Clips
from annotators.questions import Question, stored_pairs
from annotators.segments import Segment
from annotators.selection import shown_questions
from annotators.settings import LabelSettings
from annotators.teachers.reasons import MAX_REASON_LENGTH, typed_reason
from data_cards import Dataset, Facts, PrefkitError, open_dataset
from data_cards.base.seeds import derive_seed
from data_cards.format.folders import QUERIES

_SIDES = {"a": "left", "b": "right", "tie": None}
PageChoice = Literal["left", "right", "tie", "skip", "explain", "1", "2", "3", "4", "5"]
"""``explain`` gives a reason for a label that is already there."""
_CHOICES = {"labels": ("left", "right", "tie"), "reasons": ("explain",), "grades": ("1", "2", "3", "4", "5")}
"""Those of each mode, beside a skip."""


class OutOfDateError(PrefkitError):
    """The page answered or undid something other than what is now being asked."""


class QueryQueue:
    """What is asked next. Segment a is always on the left, so a reason that names a side is true of the stored pair.

    The page knows a question by a token that stands for the journal, the pair and how often its answer was undone. So
    an answer, an undo or a half-typed reason from a stale tab cannot land on another question.
    """

    def __init__(
        self, name: str, settings: LabelSettings, agenda: Agenda, journal: PersonJournal, clips: Clips
    ) -> None:
        self._name, self._settings, self._journal, self._clips = name, settings, journal, clips
        self._agenda, self._lock = agenda, threading.RLock()
        self._mode = "grades" if settings.grade else "reasons" if settings.reasons_only else "labels"
        self.by_token: dict[str, Question] = {}
        """Every question that the page was told of."""

    @property
    def _total(self) -> int:
        return min(self._settings.budget or self._agenda.total, self._agenda.total)

    def state(self) -> dict[str, Any]:
        with self._lock:
            answers, upcoming = self._answers(), self._upcoming()
            self._clips.prepare(upcoming)
            return {
                "mode": self._mode,
                "name": self._name,
                "done": len(answers),
                "total": max(self._total, len(answers)),
                "question": self._shown(upcoming[0]) if upcoming else None,
                "next": self._token(upcoming[1]) if len(upcoming) > 1 else None,
                "undo": self._token(self._agenda.by_id[answers[-1].pair_id]) if answers else None,
                "reasons": self._reasons(),
                "max_reason_length": MAX_REASON_LENGTH,
                "views": self._clips.views,
            }

    def answer(self, token: str, choice: PageChoice, reason: str) -> dict[str, Any]:
        with self._lock:
            question = next(iter(self._upcoming()), None)
            if question is None or token != self._token(question):
                raise OutOfDateError("That has its answer already, or is no longer being asked. Go on from here.")
            text = None if choice == "skip" else _checked(reason)
            if choice != "skip" and choice not in _CHOICES[self._mode]:
                raise PrefkitError(f"This page does not take the answer {choice!r}. Reload it.")
            if choice == "explain" and text is None:
                raise PrefkitError("Type or pick a reason, or skip the pair.")
            meant = {"left": "a", "right": "b", "explain": question.pair.choice}.get(choice, choice)
            entry: dict[str, Any] = {"pair_id": question.pair.pair_id, "choice": meant, "reason": text}
            if not self._settings.grade:
                entry |= {"left": "a", "episodes": (question.pair.episode_a, question.pair.episode_b)}
            self._journal.append(PersonEntry.model_validate(entry))
            return self.state()

    def undo(self, token: str) -> dict[str, Any]:
        """Take back the last answer, and ask about that pair again, with its reason ready for editing."""
        with self._lock:
            last = next(reversed(self._answers()), None)
            if last is None or token != self._token(self._agenda.by_id[last.pair_id]):
                raise OutOfDateError("That answer is no longer the last one, so nothing was undone.")
            self._journal.append(PersonEntry(pair_id=last.pair_id, choice="undo"))
            self._agenda.put_first(last.pair_id)
            return self.state()

    def snapshot(self) -> Snapshot:
        with self._lock:
            return self._journal.length, dict(self._journal.answers)

    def finished(self) -> bool:
        with self._lock:
            return len(self._answers()) >= self._total

    def _answers(self) -> list[PersonEntry]:
        """The answers to these questions. The journal may also hold those of other splits and tasks."""
        return [entry for pair_id, entry in self._journal.answers.items() if pair_id in self._agenda.by_id]

    def _reasons(self) -> list[str]:
        """As they were typed, and in the order of first use, so that each keeps its number."""
        return list(dict.fromkeys(e.typed or e.reason for e in self._journal.answers.values() if e.reason))

    def _upcoming(self) -> list[Question]:
        left = max(self._total - len(self._answers()), 0)
        return self._agenda.upcoming(self._journal.answers, min(left, PAIRS_AHEAD))

    def _shown(self, question: Question) -> dict[str, Any]:
        pair = question.pair
        shown: dict[str, Any] = {"token": self._token(question), "instruction": pair.instruction}
        if self._settings.reasons_only:
            shown["preferred"] = _SIDES[pair.choice]
        undone = self._journal.undone.get(pair.pair_id)
        if undone and undone[-1].left != "b":  # What was typed for swapped clips may be false of these.
            shown["draft"] = undone[-1].reason or ""
        return shown

    def _token(self, question: Question) -> str:
        pair_id = question.pair.pair_id
        token = f"{derive_seed(self._journal.header.journal, pair_id, len(self._journal.undone.get(pair_id, ()))):014x}"
        self.by_token[token] = question
        return token


def _checked(reason: str) -> str | None:
    """A reason as it was typed, without the spaces around it, or ``None`` for a blank one."""
    typed_reason(reason)  # It refuses what is too long, or is not text.
    if (text := reason.strip()).isdecimal():
        raise PrefkitError(f"Not saved: the number {text} is no reason. Type a reason, or empty the box.")
    return text or None


class Browser:
    """Segment a is on the left. A pair's token is its id. Labels are read again whenever the dataset has changed."""

    def __init__(self, dataset: Dataset, settings: LabelSettings, clips: Clips) -> None:
        self._settings, self._clips, self._lock = settings, clips, threading.Lock()
        self._read(dataset)

    def state(self, index: int = 0) -> dict[str, Any]:
        with self._lock:
            old, new = self._dataset.manifest, (dataset := open_dataset(self._dataset.root)).manifest
            changed = {path for path in old.files | new.files if old.files.get(path) != new.files.get(path)}
            if any(path.startswith("episodes/") for path in changed):
                raise PrefkitError(f"{dataset.root} now holds other episodes. Start pref-gen label again.")
            if changed:
                self._read(dataset)
            return self._state(index)

    def _read(self, dataset: Dataset) -> None:
        labels = self._settings.labels
        self._labels = QUERIES if dataset.means_queries(labels) else dataset.label_set(labels)
        self._questions = shown_questions(dataset, self._settings)[: self._settings.budget]
        self.by_token = {question.pair.pair_id: question for question in self._questions}
        self._label_sets = {name: stored_pairs(dataset, name) for name in dataset.label_sets}
        self._dataset = dataset

    def _state(self, index: int) -> dict[str, Any]:
        facts = self._dataset.manifest.facts
        index = min(max(index, 0), len(self._questions) - 1)
        upcoming = self._questions[index : index + PAIRS_AHEAD]
        self._clips.prepare(upcoming)
        question, pair = upcoming[0], upcoming[0].pair
        judged = {name: rows[pair.pair_id].pair for name, rows in self._label_sets.items() if pair.pair_id in rows}
        return {
            "mode": "browse",
            "name": self._labels,
            "index": index,
            "total": len(self._questions),
            "next": upcoming[1].pair.pair_id if len(upcoming) > 1 else None,
            "views": self._clips.views,
            "failures_redrawn": facts.failures_redrawn,
            "question": {
                "token": pair.pair_id,
                "instruction": pair.instruction,
                "preferred": _SIDES[pair.choice],
                "split": question.split,
                "task": pair.task,
                "segments": [_details(segment, facts) for segment in self._clips.segments(question)],
                "judgments": [
                    {"labels": name, "label": p.label, "scores": [p.score_a, p.score_b], "reason": p.reason}
                    for name, p in judged.items()
                ],
            },
        }


def _details(segment: Segment, facts: Facts) -> dict[str, Any]:
    episode = segment.episode
    totals = [] if episode.reward_terms is None else segment.term_totals.tolist()
    return {
        "policy": episode.policy,
        "steps": [segment.start, segment.stop],
        "success": episode.success,
        "causes": [[name, episode.attributes.get(name)] for name in facts.causes],
        "return": None if episode.rewards is None else float(segment.rewards.sum()),
        "terms": list(zip(segment.task_info.reward_terms or [], totals, strict=False)),
    }
