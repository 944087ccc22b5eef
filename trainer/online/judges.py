"""Who answers a round's queries: any teacher of ``pref-gen annotate``, or a person at the labelling page."""

from contextlib import ExitStack
from pathlib import Path

import annotators
import datagen
from data_cards.base.errors import PrefkitError
from data_cards.base.files import STATE_FOLDER, write_atomically
from data_cards.format.folders import QUERIES
from data_cards.format.records import Pair
from data_cards.store.draft import held_still
from data_cards.store.reader import open_local
from datagen.registry import redrawing
from datagen.workers import Pool
from trainer.online.history import History
from trainer.online.settings import OnlineSettings


class Judge:
    """A teacher, whose answers are stored in the label set ``name`` of the dataset in ``root``."""

    def __init__(self, root: Path, name: str, settings: OnlineSettings, pool: Pool, held: ExitStack) -> None:
        self._root, self._name, self._settings, self._pool, self._held = root, name, settings, pool, held

    def answers(self) -> dict[str, Pair]:
        """By pair id."""
        with held_still(self._root) as dataset:
            pairs = dataset.pairs("train", self._name) if self._name in dataset.label_sets else []
        return {pair.pair_id: pair for pair in pairs}

    def ask(self, history: History) -> str | None:
        """Have the last round's queries answered. If the run is to end here, this says why."""
        dataset, last, settings = open_local(self._root), history.rounds[-1], self._settings
        if history.answers_to(last):
            return None
        order = self._root / STATE_FOLDER / f"round-{len(history.rounds):03d}.csv"
        write_atomically(order, "\n".join(["pair_id", *last.queries]).encode())
        extend = self._name if self._name in dataset.label_sets else None
        try:
            annotators.annotate(
                dataset,
                self._name,
                settings.teacher_settings(labels=QUERIES, order=order, extend=extend),
                overwrite=True,
                keep_answers=":" in settings.teacher_settings().teacher_name,
                render=redrawing(dataset),
                experts=datagen.experts_of(dataset),
                more_aspects=datagen.aspects_of(dataset),
                values=datagen.values_of(dataset, self._pool),
            )
        except PrefkitError as error:
            return str(error)
        return None


class Person(Judge):
    STOPPED = "You stopped the run."
