"""Which of a dataset's pairs are asked about, and in what order."""

from collections import Counter

from annotators.files.ids import read_order
from annotators.questions import Question, stored_pairs
from annotators.settings import QuestionSettings
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.names import known_tasks
from data_cards.base.seeding import derive_seed
from data_cards.store.reader import Dataset


def choose_questions(dataset: Dataset, settings: QuestionSettings, *, usual_split: str | None) -> list[Question]:
    """The pairs that ``settings`` allow, in the order of asking, with no budget applied.

    ``usual_split`` holds where neither a split nor an order is given. ``None`` is every split.
    """
    pairs = stored_pairs(dataset, settings.labels)
    split = settings.split or (None if settings.order else usual_split)
    if split is not None and split not in dataset.splits:
        raise unknown_name("split", split, dataset.splits)
    tasks = known_tasks(settings.tasks, dataset.manifest.tasks) if settings.tasks else dataset.manifest.tasks
    if settings.order is None:
        ids = _shuffled(pairs, settings.seed)
    else:
        ids = read_order(settings.order, stored_pairs(dataset))
    questions = [q for q in map(pairs.get, ids) if q and split in (None, q.split) and q.pair.task in tasks]
    if not questions:
        raise PrefkitError(
            f"The label set {settings.labels!r} has no pairs in {split or 'any split'} that fit. "
            "Check --labels, --split, --tasks and --order."
        )
    return questions


def _shuffled(pairs: dict[str, Question], seed: int) -> list[str]:
    """A random order in which the tasks take turns, so that even a small budget covers them all."""
    asked: Counter[tuple[str, str]] = Counter()
    turns = {}
    for pair_id in sorted(pairs, key=lambda pair_id: derive_seed(seed, "order", pair_id)):
        place = pairs[pair_id].split, pairs[pair_id].pair.task
        asked[place] += 1
        turns[pair_id] = asked[place]
    return sorted(turns, key=turns.__getitem__)
