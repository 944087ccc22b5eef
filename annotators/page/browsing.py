"""``--browse``: stored pairs with all that is known about them, for checking a dataset by eye."""

import threading
from typing import Any

from annotators.page.asking import OutOfDateError, Side
from annotators.page.clips import PAIRS_AHEAD, Clips
from annotators.page.disputes import shown_questions
from annotators.questions import stored_pairs
from annotators.segments import Segment
from annotators.settings import LabelSettings
from data_cards.base.errors import PrefkitError
from data_cards.format.facts import Facts
from data_cards.format.folders import QUERIES
from data_cards.store.reader import Dataset, open_dataset


class Browser:
    """Segment a is on the left. A pair's token is its id. Labels are read again whenever the dataset has changed."""

    def __init__(self, dataset: Dataset, settings: LabelSettings, clips: Clips) -> None:
        self._settings, self._clips, self._lock = settings, clips, threading.Lock()
        self._read(dataset)

    def state(self, index: int = 0) -> dict[str, Any]:
        with self._lock:
            old, new = self._dataset.manifest, (dataset := open_dataset(self._dataset.root)).manifest
            if any(old.files[path] != new.files.get(path) for path in old.shards("episodes")):
                raise PrefkitError(f"{dataset.root} now holds other episodes. Start pref-gen label again.")
            if old.files != new.files:
                self._read(dataset)
            return self._state(index)

    def clip(self, token: str, side: Side, view: str | None = None) -> bytes:
        if (question := self._by_id.get(token)) is None:
            raise OutOfDateError("There is no such clip. Reload the page.")
        return self._clips.get(self._clips.segments(question)[side == "right"], view)

    def _read(self, dataset: Dataset) -> None:
        labels = self._settings.labels
        self._labels = QUERIES if dataset.means_queries(labels) else dataset.label_set(labels)
        self._questions = shown_questions(dataset, self._settings)[: self._settings.budget]
        self._by_id = {question.pair.pair_id: question for question in self._questions}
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
                "preferred": None if pair.label == 0.5 else "left" if pair.label > 0.5 else "right",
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
