"""Where the page's next question comes from: a list, or a choice among episodes by the answers so far."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import numpy as np

from annotators import journal
from annotators.grades import by_place, episode_pair, is_whole
from annotators.questions import LABELS, Question, choose_episodes, choose_ids, stored_pairs
from annotators.settings import LabelSettings
from data_cards import Dataset, PrefkitError
from data_cards.format.folders import DEFAULT_LABELS, QUERIES
from data_cards.format.records import Ints
from data_cards.store.catalog import Entry, catalog

_CHOSEN_AHEAD = 2
"""The pair on screen and the next one, whose clips load meanwhile."""


class Agenda:
    """Questions that are asked in order. The page calls it under its own lock."""

    def __init__(self, questions: Iterable[Question] = ()) -> None:
        self.by_id: dict[str, Question] = {}
        """All that are known so far, answered or not."""
        self._order: list[str] = []
        self.add(questions)

    @property
    def total(self) -> int:
        """How many there are to answer, whatever the budget."""
        return len(self.by_id)

    def add(self, questions: Iterable[Question]) -> None:
        new = {question.pair.pair_id: question for question in questions if question.pair.pair_id not in self.by_id}
        self.by_id |= new
        self._order += new

    def resume(self, answered: Iterable[Question]) -> None:
        """Take up the questions of earlier sittings. A list has those that count here already."""

    def put_first(self, pair_id: str) -> None:
        self._order.sort(key=lambda other: other != pair_id)

    def upcoming(self, answers: Mapping[str, journal.Entry], count: int) -> list[Question]:
        """Up to ``count`` that have no answer. Until one is answered or undone, they stay the same."""
        return list(islice((self.by_id[pair_id] for pair_id in self._order if pair_id not in answers), count))


class SortingAgenda(Agenda):
    """Pairs of whole episodes, each chosen from the answers so far: among ``proposed``, or else among all."""

    def __init__(
        self, dataset: Dataset, episodes: Sequence[Entry], proposed: Sequence[Question], settings: LabelSettings
    ) -> None:
        super().__init__()
        self._dataset, self._episodes, self._settings = dataset, episodes, settings
        self._places = {episode.episode_id: place for place, episode in enumerate(episodes)}
        self._proposed = {frozenset(self._ends(question)): question for question in proposed}
        self._partners: list[Ints] = [np.zeros(0, int)] * len(episodes)
        for one, other in self._proposed:
            self._partners[one] = np.append(self._partners[one], other)
            self._partners[other] = np.append(self._partners[other], one)
        self._total = len(self._proposed)
        if not proposed:
            for group in by_place(episodes):
                places, possible = np.array([self._places[e.episode_id] for e in group]), math.comb(len(group), 2)
                for place in places:
                    self._partners[place] = places
                to_sort = math.ceil(len(group) * math.log2(len(group)))
                self._total += possible if settings.budget else min(possible, to_sort)

    @property
    def total(self) -> int:
        return self._total

    def resume(self, answered: Iterable[Question]) -> None:
        for question in answered:
            if {question.pair.episode_a, question.pair.episode_b} <= self._places.keys():
                one, other = self._ends(question)
                if other in self._partners[one] and self._question(one, other).pair.pair_id == question.pair.pair_id:
                    self.add([question])

    def upcoming(self, answers: Mapping[str, journal.Entry], count: int) -> list[Question]:
        from annotators.ranking import next_pair  # SciPy is slow to import.

        heard = {} if self._settings.same_pairs or self._settings.aspects else answers
        while len(found := super().upcoming(answers, count)) < min(count, _CHOSEN_AHEAD):
            labels = [LABELS.get(heard[pair_id].choice) if pair_id in heard else None for pair_id in self.by_id]
            chosen = next_pair(self._partners, list(map(self._ends, self.by_id.values())), labels, self._settings.seed)
            if chosen is None:
                break
            self.add([self._question(*chosen)])
        return found

    def _ends(self, question: Question) -> tuple[int, int]:
        return self._places[question.pair.episode_a], self._places[question.pair.episode_b]

    def _question(self, one: int, other: int) -> Question:
        proposed = self._proposed.get(frozenset((one, other)))
        return proposed or episode_pair(self._dataset, self._episodes[one], self._episodes[other])


def needs_no_pairs(dataset: Dataset, settings: LabelSettings) -> bool:
    """Whether the page asks about the episodes themselves: for grades, or where there are no pairs to ask about."""
    has_pairs = DEFAULT_LABELS in dataset.label_sets or dataset.manifest.shards(QUERIES)
    return settings.grade or not (has_pairs or settings.changed(["labels", "order", "reasons_only", "disagree"]))


def episode_agenda(dataset: Dataset, settings: LabelSettings) -> Agenda:
    """A question for a grade is its episode paired with itself, under the episode's id."""
    episodes = choose_episodes(dataset, settings)
    if settings.grade:
        return Agenda(episode_pair(dataset, each, each).changed(pair_id=each.episode_id) for each in episodes)
    if not (agenda := SortingAgenda(dataset, episodes, [], settings)).total:
        raise PrefkitError(
            f"No two episodes of {dataset.root} are of one task and split, so there is no pair to ask about. "
            "Importing with --instruction makes them one task."
        )
    return agenda


def pair_agenda(dataset: Dataset, questions: Sequence[Question], settings: LabelSettings) -> Agenda:
    """Only training queries of whole episodes are sorted. Pairs that measure a model or a judge stay a fair sample."""
    in_order = settings.order or settings.same_pairs or settings.aspects or not dataset.means_queries(settings.labels)
    if in_order or settings.disagree or any(question.split != "train" for question in questions):
        return Agenda(questions)
    episodes = catalog(dataset)
    distinct = len({frozenset(question.pair.spans) for question in questions}) == len(questions)
    if not (distinct and all(is_whole(question.pair, episodes) for question in questions)):
        return Agenda(questions)
    return SortingAgenda(dataset, list(episodes.values()), questions, settings)


def with_source(settings: LabelSettings) -> LabelSettings:
    """Disputed pairs are taken from the first of their two sets, unless ``--labels`` names another."""
    if settings.disagree is None or "labels" in settings.model_fields_set:
        return settings
    return settings.model_copy(update={"labels": settings.disagree[0]})


def shown_questions(dataset: Dataset, settings: LabelSettings) -> list[Question]:
    """The stored pairs to show. With ``--disagree``, only those that two sets judge differently, ties included."""
    ids = choose_ids(dataset, settings, usual_split=None if settings.disagree else "train")
    if settings.disagree:
        first, second = map(dataset.label_set, settings.disagree)
        ours, theirs = stored_pairs(dataset, first), stored_pairs(dataset, second)
        shared = ours.keys() & theirs.keys()
        if not (disputed := {key for key in shared if ours[key].pair.choice != theirs[key].pair.choice}):
            found = f"agree on all {len(shared)} pairs that both have" if shared else "have no pair in common"
            raise PrefkitError(f"{first!r} and {second!r} {found}, so there is nothing to settle.")
        if not (ids := [pair_id for pair_id in ids if pair_id in disputed]):
            found = f"disagree on {len(disputed)} pairs, but none of those was chosen"
            raise PrefkitError(f"{first!r} and {second!r} {found}. Check --labels, --split, --tasks and --order.")
    stored = stored_pairs(dataset, settings.labels)
    return [stored[pair_id] for pair_id in ids]
