"""The label set that a run learns from, and the pairs that it is measured on."""

import functools
from collections.abc import Collection

from data_cards.base.errors import PrefkitError
from data_cards.format.facts import POLICY_TEACHER
from data_cards.format.records import Pair
from data_cards.store.reader import Dataset
from data_cards.store.validation import copied_episodes
from trainer.core.settings import Needs

_JUDGES = {
    "teacher": "the simulated teacher {}",
    "model": "the model {}",
    "people": "labelled by {}",
    "import": "imported",
    "merge": "merged from {}",
}
_copies = functools.lru_cache(maxsize=1)(copied_episodes)


def judge_of(dataset: Dataset, labels: str) -> str:
    """Where a label set's answers came from, in a few words."""
    info = dataset.manifest.label_sets[dataset.label_set(labels)]
    return _JUDGES.get(info.origin, "{}").format(info.annotator)


def is_simulated(dataset: Dataset, labels: str) -> bool:
    info = dataset.manifest.label_sets.get(labels)
    if info and info.origin == "merge":
        return all(is_simulated(dataset, name) for name in info.voters if name != labels)
    return info is None or info.origin == "teacher"


def has_reasons(dataset: Dataset, labels: str, tasks: Collection[str] | None) -> bool:
    return any(pair.reason and pair.label != 0.5 for pair in dataset.pairs("train", labels, tasks=tasks))


def possible_labels(needs: Needs, dataset: Dataset, tasks: Collection[str] | None) -> list[str]:
    """The label sets that may be meant: the named or usual one, and without ``--labels`` any other that would do.

    A simulated set does not compete with the usual one. For a policy, that one may be still to be made.
    """
    sets = dataset.manifest.label_sets
    known = [*sets, needs.control and dataset.manifest.facts.suggested.get(POLICY_TEACHER)]
    usual = [name for given in needs.labels if (name := given.removeprefix("pairs_")) in known][:1]
    if needs.labels_named or not needs.labels:
        return usual

    def would_do(name: str) -> bool:
        if needs.reasons:
            return has_reasons(dataset, name, tasks)
        repeats_usual = sets[name].keeps_labels and sets[name].settings.get("labels") in usual
        return not repeats_usual and bool(dataset.pairs("train", name, tasks=tasks))

    rivals = [name for name in sets if name not in usual and not (usual and is_simulated(dataset, name))]
    if others := list(filter(would_do, rivals)):
        return [name for name in usual if not needs.reasons or would_do(name)] + others
    return usual or rivals[:1]


def training_labels(needs: Needs, dataset: Dataset, tasks: Collection[str] | None) -> str:
    """The one label set that can be meant, in a dataset that meets ``needs``."""
    first, *others = possible_labels(needs, dataset, tasks)
    if others:
        names = [name for name in (first, *others) if name in dataset.label_sets]
        listed = ", ".join(f"{name} ({judge_of(dataset, name)})" for name in names)
        raise PrefkitError(
            f"{dataset.root} has more than one label set that could be meant. It has {listed}. "
            f"Say which to train on, such as --labels {first} or --labels {others[-1]}."
        )
    return first


def scored_pairs(dataset: Dataset, split: str, labels: str, tasks: Collection[str] | None) -> list[Pair]:
    """The pairs that a figure is measured on. In ``validation``, none shows a copy of a training episode."""
    pairs = dataset.pairs(split, labels, tasks=tasks) if split in dataset.splits else []
    copies = _copies(dataset) if pairs and split == "validation" else ()
    return [pair for pair in pairs if pair.episode_a not in copies and pair.episode_b not in copies]


def copy_warnings(dataset: Dataset, labels: str, tasks: Collection[str] | None) -> list[str]:
    """A sentence on the pairs that :func:`scored_pairs` leaves out, if there are any."""
    if not _copies(dataset):
        return []
    stored = len(dataset.pairs("validation", labels, tasks=tasks))
    if not (left_out := stored - len(scored_pairs(dataset, "validation", labels, tasks))):
        return []
    counted = f"{left_out} of the {stored} validation pairs in {labels!r}"
    return [f"{counted} show a copy of a training episode, so they are left out of every figure."]
