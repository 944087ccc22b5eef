"""The page of a run that learns while a person labels, and adds questions round after round."""

import threading
from collections.abc import Iterable
from typing import Any

from annotators.page.modes import QueryQueue
from annotators.questions import Question
from data_cards import Dataset

_POLL_SECONDS = 0.1


class LiveQueue(QueryQueue):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.stopped = threading.Event()
        """Set when the person asks for the run to end."""
        self._live: dict[str, Any] = {"status": "", "clip": None}
        self._later = 0

    def add(self, dataset: Dataset, questions: Iterable[Question], later: int, status: str, newest: Question) -> None:
        """Ask ``questions`` too, and count on so many ``later`` ones. Segment a of ``newest`` is shown beside them."""
        with self._lock:
            self._clips.dataset, self._later = dataset, later
            self._agenda.add(questions)
            self._live = {"status": status, "clip": self._token(newest)}
            if upcoming := self._upcoming():
                self._clips.prepare(upcoming)

    def wait(self, left: int) -> bool:
        """Until only so many questions are ``left`` open. False if the person stops the run first."""
        while not self.stopped.is_set():
            with self._lock:
                if self._total - len(self._settled()) <= left:
                    return True
            self.stopped.wait(_POLL_SECONDS)
        return False

    def state(self) -> dict[str, Any]:
        with self._lock:
            state = super().state() | {"total": self._total + self._later, "live": self._live}
            return state | {"question": None, "undo": None, "stopped": True} if self.stopped.is_set() else state
