"""``--browse``: stored pairs with all that is known about them, for checking a dataset by eye."""

from typing import Any

from annotators.page.asking import OutOfDateError, Side
from annotators.page.clips import PAIRS_AHEAD, Clips
from annotators.questions import Question, stored_pairs
from annotators.segments import Segment
from data_cards.format.folders import QUERIES
from data_cards.store.reader import Dataset


class Browser:
    """Segment a is on the left. A pair's token is its id."""

    def __init__(self, dataset: Dataset, labels: str, questions: list[Question], clips: Clips) -> None:
        self._labels = QUERIES if dataset.means_queries(labels) else dataset.label_set(labels)
        self._questions, self._clips = questions, clips
        self._by_id = {question.pair.pair_id: question for question in questions}
        self._label_sets = {name: stored_pairs(dataset, name) for name in dataset.label_sets}

    def state(self, index: int = 0) -> dict[str, Any]:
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
            "question": {
                "token": pair.pair_id,
                "instruction": pair.instruction,
                "preferred": None if pair.label == 0.5 else "left" if pair.label > 0.5 else "right",
                "split": question.split,
                "task": pair.task,
                "segments": [_facts(segment) for segment in self._clips.segments(question)],
                "judgments": [
                    {"labels": name, "label": p.label, "scores": [p.score_a, p.score_b], "reason": p.reason}
                    for name, p in judged.items()
                ],
            },
        }

    def clip(self, token: str, side: Side) -> bytes:
        if token not in self._by_id:
            raise OutOfDateError("There is no such clip. Reload the page.")
        return self._clips.get(self._clips.segments(self._by_id[token])[side == "right"])


def _facts(segment: Segment) -> dict[str, Any]:
    episode = segment.episode
    totals = [] if episode.reward_terms is None else segment.term_totals.tolist()
    return {
        "policy": episode.policy,
        "steps": [segment.start, segment.stop],
        "success": episode.success,
        "return": None if episode.rewards is None else float(segment.rewards.sum()),
        "terms": list(zip(segment.task_info.reward_terms or [], totals, strict=False)),
    }
