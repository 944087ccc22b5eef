"""The page's two modes: labelling, where it is told nothing that could sway an answer, and browsing."""

import threading
from collections import Counter, defaultdict
from typing import Any, Literal, NamedTuple

from annotators.page.agenda import Agenda, shown_questions
from annotators.page.answers import PersonEntry, PersonJournal, Snapshot, answer_key
from annotators.page.clips import PAIRS_AHEAD, Clips
from annotators.page.earlier import grouped
from annotators.questions import Question, stored_pairs
from annotators.segments import Segment
from annotators.settings import LabelSettings
from annotators.teachers.reasons import MAX_REASON_LENGTH, typed_reason
from data_cards import Dataset, Facts, Pair, PrefkitError, open_dataset
from data_cards.base.seeds import derive_seed
from data_cards.format.folders import QUERIES

_SIDES = {"a": "left", "b": "right", "tie": None}
PageChoice = Literal["left", "right", "tie", "skip", "explain", "1", "2", "3", "4", "5"]
"""``explain`` gives a reason for a label that is already there."""
_CHOICES = {
    **dict.fromkeys(("labels", "aspects"), ("left", "right", "tie", "skip")),
    "why": ("explain",),
    "reasons": ("explain", "skip"),
    "grades": ("1", "2", "3", "4", "5", "skip"),
}
"""Those of each mode."""


class _Step(NamedTuple):
    mode: str
    aspect: str | None = None
    winner: str | None = None
    """The side whose win is to be explained."""


class OutOfDateError(PrefkitError):
    """The page answered or undid something other than what is now being asked."""


class QueryQueue:
    """What is asked next. Segment a is always on the left, so a reason that names a side is true of the stored pair.

    A pair stays on screen for one step or several: one for each aspect, or the choice and then its reason.

    The page knows a step by a token that stands for the journal, the pair and how often its answer was undone. So an
    answer, an undo or a half-typed reason from a stale tab cannot land on another question.
    """

    def __init__(
        self, name: str, settings: LabelSettings, agenda: Agenda, journal: PersonJournal, clips: Clips
    ) -> None:
        self._name, self._settings, self._journal, self._clips = name, settings, journal, clips
        self._agenda, self._lock = agenda, threading.RLock()
        self._mode = "grades" if settings.grade else "reasons" if settings.reasons_only else "labels"
        self.by_token: dict[str, Question] = {}
        """Every question that the page was told of."""
        for begun in {entry.pair_id for entry in self._answers()} - self._settled().keys():
            agenda.put_first(begun)

    @property
    def _total(self) -> int:
        return min(self._settings.budget or self._agenda.total, self._agenda.total)

    def state(self) -> dict[str, Any]:
        with self._lock:
            done, upcoming = len(self._settled()), self._upcoming()
            self._clips.prepare(upcoming)
            # As they were typed. They are numbered in the order of first use, so that each keeps its number.
            reasons = [e.typed or e.reason for e in self._journal.answers.values() if e.reason]
            instruction = upcoming[0].pair.instruction if upcoming else ""
            return {
                "mode": self._step(upcoming[0]).mode if upcoming else self._mode,
                "name": self._name,
                "done": done,
                "total": max(self._total, done),
                "question": self._shown(upcoming[0]) if upcoming else None,
                "next": self._token(upcoming[1]) if len(upcoming) > 1 else None,
                "undo": self._undo_token(),
                "reasons": list(dict.fromkeys(reasons)),
                "groups": grouped(reasons, self._clips.dataset.manifest.reason_groups, instruction),
                "max_reason_length": MAX_REASON_LENGTH,
                "views": self._clips.views,
            }

    def answer(self, token: str, choice: PageChoice, reason: str, *, ask_why: bool = False) -> dict[str, Any]:
        """With ``ask_why``, a winner that has no reason is saved, and its pair stays until it is explained."""
        with self._lock:
            question = next(iter(self._upcoming()), None)
            if question is None or token != self._token(question, step := self._step(question)):
                raise OutOfDateError("That has its answer already, or is no longer being asked. Go on from here.")
            text = None if choice == "skip" else _checked(reason)
            if choice not in _CHOICES[step.mode] or (text and step.aspect):
                raise PrefkitError(f"This page does not take that answer, {choice!r}. Reload it.")
            if choice == "explain" and text is None and step.mode == "reasons":
                raise PrefkitError("Type or pick a reason, or skip the pair.")
            meant = {"left": "a", "right": "b", "explain": step.winner}.get(choice, choice)
            entry: dict[str, Any] = {"pair_id": question.pair.pair_id, "choice": meant, "reason": text}
            if not self._settings.grade:
                entry |= {"left": "a", "episodes": (question.pair.episode_a, question.pair.episode_b)}
            if ask_why and step.mode == "labels" and meant in ("a", "b") and not text:
                entry["awaits_reason"] = True
            self._journal.append(PersonEntry(**entry, aspect=step.aspect))
            return self.state()

    def undo(self, token: str) -> dict[str, Any]:
        """Take back the last answer, and ask about that pair again, with its reason ready for editing."""
        with self._lock:
            if token != self._undo_token():
                raise OutOfDateError("That answer is no longer the last one, so nothing was undone.")
            last = self._answers()[-1]
            self._journal.append(PersonEntry(pair_id=last.pair_id, aspect=last.aspect, choice="undo"))
            self._agenda.put_first(last.pair_id)
            return self.state()

    def snapshot(self) -> Snapshot:
        with self._lock:
            return self._journal.length, dict(self._journal.answers)

    def finished(self) -> bool:
        with self._lock:
            return len(self._settled()) >= self._total

    def _answers(self) -> list[PersonEntry]:
        """The answers to these questions. The journal may also hold those of other splits and tasks."""
        return [entry for entry in self._journal.answers.values() if entry.pair_id in self._agenda.by_id]

    def _settled(self) -> dict[str, PersonEntry]:
        """The last answer to each pair that has no step left."""
        answers = [entry for entry in self._answers() if not entry.awaits_reason]
        steps, given = len(self._settings.aspects or [None]), Counter(entry.pair_id for entry in answers)
        return {entry.pair_id: entry for entry in answers if given[entry.pair_id] >= steps}

    def _upcoming(self) -> list[Question]:
        settled = self._settled()
        return self._agenda.upcoming(settled, min(max(self._total - len(settled), 0), PAIRS_AHEAD))

    def _choices(self, question: Question) -> dict[str, str | None]:
        """By aspect, with ``None`` for one that is still open."""
        answers = self._journal.answers
        keys = {aspect: answer_key(question.pair.pair_id, aspect) for aspect in self._settings.aspects or ()}
        return {aspect: answers[key].choice if key in answers else None for aspect, key in keys.items()}

    def _step(self, question: Question) -> _Step:
        """The next one, of a pair that is not settled."""
        if aspect := next((aspect for aspect, choice in self._choices(question).items() if not choice), None):
            return _Step("aspects", aspect)
        if chosen := self._journal.answers.get(question.pair.pair_id):
            return _Step("why", winner=chosen.choice)
        return _Step(self._mode, winner=question.pair.choice if self._settings.reasons_only else None)

    def _shown(self, question: Question) -> dict[str, Any]:
        pair, step = question.pair, self._step(question)
        shown: dict[str, Any] = {"token": self._token(question, step), "instruction": pair.instruction}
        if step.aspect:
            shown |= {"aspect": step.aspect, "choices": list(self._choices(question).items())}
        if step.winner:
            shown["preferred"] = _SIDES[step.winner]
        undone = self._journal.undone.get(pair.pair_id)
        if undone and undone[-1].left != "b":  # What was typed for swapped clips may be false of these.
            shown["draft"] = undone[-1].reason or ""
        return shown

    def _undo_token(self) -> str | None:
        last = next(reversed(self._answers()), None)
        return self._token(self._agenda.by_id[last.pair_id], _Step(self._mode, last.aspect)) if last else None

    def _token(self, question: Question, step: _Step | None = None) -> str:
        """That of the pair. For an aspect or a reason after the choice, a dash and the step's own part follow."""

        def part(key: str) -> str:
            return f"{derive_seed(self._journal.header.journal, key, len(self._journal.undone.get(key, ()))):014x}"

        self.by_token[token := part(question.pair.pair_id)] = question
        if step and (step.aspect or step.mode == "why"):
            token += "-" + part(answer_key(question.pair.pair_id, step.aspect))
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
        self._judged = defaultdict[object, dict[str, Pair]](dict)
        for name in dataset.label_sets:
            for pair in (row.pair for row in stored_pairs(dataset, name).values()):
                self._judged[pair.spans][f"{name}/{pair.aspect}" if pair.aspect else name] = pair
        self._dataset = dataset

    def _state(self, index: int) -> dict[str, Any]:
        facts = self._dataset.manifest.facts
        index = min(max(index, 0), len(self._questions) - 1)
        upcoming = self._questions[index : index + PAIRS_AHEAD]
        self._clips.prepare(upcoming)
        question, pair = upcoming[0], upcoming[0].pair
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
                "aspect": pair.aspect,
                "split": question.split,
                "task": pair.task,
                "segments": [_details(segment, facts) for segment in self._clips.segments(question)],
                "judgments": [
                    {"labels": name, "label": p.label, "scores": [p.score_a, p.score_b], "reason": p.reason}
                    for name, p in self._judged[pair.spans].items()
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
