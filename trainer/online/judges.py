"""Who answers a round's queries: any teacher of ``pref-gen annotate``, or a person at the labelling page."""

from contextlib import ExitStack, suppress
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import annotators
import datagen
from annotators.annotation import SkippedError
from annotators.questions import Question, stored_pairs
from annotators.segments import Segment
from annotators.teachers.teacher import unjudged
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.files import STATE_FOLDER, DiskFullError, write_atomically
from data_cards.format.folders import QUERIES
from data_cards.format.records import Episode, Pair
from data_cards.store.reader import Dataset, open_local
from data_cards.store.writer import held_still
from datagen.registry import redrawing
from datagen.workers import Pool
from trainer.online.history import History
from trainer.online.settings import OnlineSettings

if TYPE_CHECKING:
    from annotators.page.answers import Publisher
    from annotators.page.live import LiveQueue

_MOST_SKIPS = 10


class Judge:
    """A teacher, whose answers are stored in the label set ``name`` of the dataset in ``root``."""

    def __init__(self, root: Path, name: str, settings: OnlineSettings, pool: Pool, held: ExitStack) -> None:
        self._root, self._name, self._settings, self._pool, self._held = root, name, settings, pool, held

    def answers(self) -> dict[str, Pair]:
        """By pair id."""
        with held_still(self._root) as dataset:
            pairs = dataset.pairs("train", self._name) if self._name in dataset.label_sets else []
        return {pair.pair_id: pair for pair in pairs}

    def ask(self, history: History, newest: Episode) -> str | None:
        """Have the last round's queries answered, of which ``newest`` is an episode. It gives any cause to stop."""
        dataset, last, settings = open_local(self._root), history.rounds[-1], self._settings
        if history.answers_to(last):
            return None
        order = self._root / STATE_FOLDER / f"round-{len(history.rounds):03d}.csv"
        write_atomically(order, "\n".join(["pair_id", *last.queries]).encode())
        extend = self._name if self._name in dataset.label_sets else None
        asking = settings.teacher_settings(labels=QUERIES, order=order, extend=extend)
        own = ":" in asking.teacher_name
        try:
            annotators.annotate(
                dataset,
                self._name,
                asking,
                overwrite=True,
                keep_answers=own,
                render=redrawing(dataset),
                experts=datagen.experts_of(dataset),
                more_aspects=datagen.aspects_of(dataset),
                values=datagen.values_of(dataset, self._pool),
            )
        except SkippedError as error:
            notice(f"warning: {error}")
        except PrefkitError as error:
            # Any other teacher always answers, unless it does not suit the simulator.
            if isinstance(error, DiskFullError) or not (own or asking.model):
                raise
            return f"warning: the judge gives no more answers, so the run ends with its best policy. {error}"
        return None

    def gave_up(self, history: History) -> str | None:
        """Once a round is over, whether it is useless to ask more."""
        silent = takewhile(lambda each: not history.answers_to(each), reversed(history.rounds))
        if (count := sum(len(each.queries) for each in silent)) < _MOST_SKIPS:
            return None
        return f"warning: the judge skipped the last {count} pairs, so the run ends with its best policy."


class Person(Judge):
    """A round goes on to training while some of its pairs are still open, so the next is ready when they run out."""

    STOPPED = "You stopped the run."
    _page: "tuple[LiveQueue, Publisher] | None" = None

    def ask(self, history: History, newest: Episode) -> str | None:
        dataset, number, settings = open_local(self._root), len(history.rounds), self._settings
        ids = [name for each in history.rounds for name in each.queries]
        stored = stored_pairs(dataset, QUERIES, only=set(ids))
        queue, publisher = self._page = self._page or self._open(dataset, [stored[name] for name in ids])
        whole = Segment(newest, dataset.manifest.tasks[newest.task], 0, len(newest))
        status = f"Round {number} of {settings.rounds}. {history.verdict() or ''}".strip()
        later = settings.total - settings.asked_by(number)
        queue.add(dataset, map(stored.__getitem__, ids), later, status, Question("train", unjudged(whole, whole, "")))
        following = settings.asked_by(min(number + 1, settings.rounds)) - settings.asked_by(number)
        going_on = False
        with suppress(KeyboardInterrupt):
            going_on = queue.wait(min(following, len(history.rounds[-1].queries)) // 2)
        publisher.publish(queue.snapshot())
        return None if going_on else self.STOPPED

    def gave_up(self, history: History) -> None:
        """A person stops the run on the page."""

    def _open(self, dataset: Dataset, questions: list[Question]) -> "tuple[LiveQueue, Publisher]":
        from annotators.page.server import live_page

        page = live_page(dataset, self._name, questions, self._settings.port, redrawing(dataset))
        address, queue, publisher = self._held.enter_context(page)
        notice(f"Label at {address} in a browser. Each answer is saved. Stop there or with Ctrl-C, at any time.")
        return queue, publisher
