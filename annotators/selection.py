"""Which of a dataset's pairs are asked about, and in what order."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

from annotators.files.table import read_order
from annotators.questions import Question, stored_pairs, stored_places
from annotators.settings import LabelSettings, QuestionSettings
from data_cards import Dataset
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.seeds import derive_seed
from data_cards.base.settings import known_tasks
from data_cards.store.catalog import Entry

_Places = dict[str, tuple[str, str]]
"""The split and the task of each pair or episode."""


def choose_ids(dataset: Dataset, settings: QuestionSettings, *, usual_split: str | None) -> list[str]:
    """The pairs that ``settings`` allow, in the order of asking, with no budget applied.

    ``usual_split`` holds where neither a split nor an order is given. ``None`` is every split.
    """
    places = stored_places(dataset, settings.labels)
    split = settings.split or (None if settings.order else usual_split)
    fit = _fitting(dataset, places, split, settings)
    if settings.order is None:
        ids = _shuffled(fit, settings.seed)
    else:
        ids = [pair_id for pair_id in read_order(settings.order, stored_places(dataset)) if pair_id in fit]
    if not ids:
        raise PrefkitError(
            f"The label set {settings.labels!r} has no pairs in {split or 'any split'} that fit. "
            "Check --labels, --split, --tasks and --order."
        )
    return ids


def choose_episodes(dataset: Dataset, episodes: Mapping[str, Entry], settings: QuestionSettings) -> list[Entry]:
    """Those of ``episodes`` that ``settings`` allow, in the order of asking, with no budget applied."""
    places = {name: (episode.split, episode.task) for name, episode in episodes.items()}
    if not (fit := _fitting(dataset, places, settings.split, settings)):
        raise PrefkitError(f"{dataset.root} has no such episodes. Check --split and --tasks.")
    return [episodes[name] for name in _shuffled({name: ("", task) for name, (_, task) in fit.items()}, settings.seed)]


def _fitting(dataset: Dataset, places: _Places, split: str | None, settings: QuestionSettings) -> _Places:
    if split is not None and split not in dataset.splits:
        raise unknown_name("split", split, dataset.splits)
    tasks = known_tasks(settings.tasks, dataset.manifest.tasks) if settings.tasks else dataset.manifest.tasks
    return {name: place for name, place in places.items() if split in (None, place[0]) and place[1] in tasks}


def _shuffled(places: _Places, seed: int) -> list[str]:
    """A random order in which the tasks take turns, so that even a small budget covers them all."""
    turns: dict[tuple[str, str], Iterator[int]] = defaultdict(itertools.count)
    shuffled = sorted(places, key=partial(derive_seed, seed, "order"))
    turn = {pair_id: next(turns[places[pair_id]]) for pair_id in shuffled}
    return sorted(turn, key=turn.__getitem__)


def with_source(settings: LabelSettings) -> LabelSettings:
    """Disputed pairs are taken from the first of their two sets, unless ``--labels`` names another."""
    if settings.disagree is None or "labels" in settings.model_fields_set:
        return settings
    return settings.model_copy(update={"labels": settings.disagree[0]})


def shown_questions(dataset: Dataset, settings: LabelSettings) -> list[Question]:
    """Those of the page. With ``--disagree``, only the pairs that two sets judge differently, be it by a tie."""
    if settings.disagree is None:
        ids = choose_ids(dataset, settings, usual_split="train")
    else:
        ids = _disputed(dataset, settings, *map(dataset.label_set, settings.disagree))
    stored = stored_pairs(dataset, settings.labels)
    return [stored[pair_id] for pair_id in ids]


def _disputed(dataset: Dataset, settings: LabelSettings, first: str, second: str) -> list[str]:
    ours, theirs = stored_pairs(dataset, first), stored_pairs(dataset, second)
    shared = ours.keys() & theirs.keys()
    disputed = {pair_id for pair_id in shared if ours[pair_id].pair.choice != theirs[pair_id].pair.choice}
    if not disputed:
        found = f"agree on all {len(shared)} pairs that both have" if shared else "have no pair in common"
        raise PrefkitError(f"{first!r} and {second!r} {found}, so there is nothing to settle.")
    if not (ids := [pair_id for pair_id in choose_ids(dataset, settings, usual_split=None) if pair_id in disputed]):
        raise PrefkitError(
            f"{first!r} and {second!r} disagree on {len(disputed)} pairs, but none of them fits. "
            "Check --labels, --split, --tasks and --order."
        )
    return ids
