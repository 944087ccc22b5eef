"""Which pairs the page shows: with ``--disagree``, only those that two label sets judge differently."""

from annotators.choosing import choose_questions
from annotators.questions import Question, stored_pairs
from annotators.settings import LabelSettings
from data_cards.base.errors import PrefkitError
from data_cards.store.reader import Dataset


def with_source(settings: LabelSettings) -> LabelSettings:
    """Disputed pairs are taken from the first of their two sets, unless ``--labels`` names another."""
    if settings.disagree is None or "labels" in settings.model_fields_set:
        return settings
    return settings.model_copy(update={"labels": settings.disagree[0]})


def shown_questions(dataset: Dataset, settings: LabelSettings) -> list[Question]:
    """In the order of asking, with no budget applied. A tie disagrees with a winner."""
    if settings.disagree is None:
        return choose_questions(dataset, settings, usual_split="train")
    first, second = map(dataset.label_set, settings.disagree)
    ours, theirs = stored_pairs(dataset, first), stored_pairs(dataset, second)
    shared = ours.keys() & theirs.keys()
    disputed = {pair_id for pair_id in shared if ours[pair_id].pair.choice != theirs[pair_id].pair.choice}
    if not disputed:
        found = f"agree on all {len(shared)} pairs that both have" if shared else "have no pair in common"
        raise PrefkitError(f"{first!r} and {second!r} {found}, so there is nothing to settle.")
    questions = [q for q in choose_questions(dataset, settings, usual_split=None) if q.pair.pair_id in disputed]
    if not questions:
        raise PrefkitError(
            f"{first!r} and {second!r} disagree on {len(disputed)} pairs, but none of them fits. "
            "Check --labels, --split, --tasks and --order."
        )
    return questions
