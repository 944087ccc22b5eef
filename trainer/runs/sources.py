"""The tasks, pairs and files that a run reads from its dataset."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.settings import known_tasks
from data_cards.format.folders import DEFAULT_LABELS, label_config
from data_cards.format.records import Pair
from data_cards.store.reader import Dataset
from trainer.core.settings import AnySettings, RunSettings

_LENGTH_NOTICES = {
    "mean": "and that earns nothing. If the judges minded it, add --lengths sum.",
    "sum": "and their sums are compared. If the judges did not mind length, add --lengths mean.",
}


@dataclass(frozen=True)
class Plan(Generic[AnySettings]):
    """What a run will train on. Making one loads no torch, so most mistakes are refused at once."""

    dataset: Dataset
    settings: AnySettings
    """With every choice that depends on the dataset made."""
    pairs: list[Pair]
    warnings: list[str]


def lasting_name(source: str) -> str:
    """A folder's absolute path; a Hub id as it is."""
    path = Path(source).expanduser()
    return str(path.resolve()) if path.exists() else source


def training_tasks(dataset: Dataset, names: Sequence[str] | None, labels: str | None = None) -> tuple[str, ...]:
    """The tasks that ``--tasks`` names; by default, those of the train split that ``labels`` has pairs for."""
    available = dataset.tasks("train")
    if names is None and labels is not None:
        shards = dataset.manifest.shards(label_config(dataset.label_set(labels)), "train")
        covered = {task for path in shards for task in dataset.manifest.files[path].tasks or available}
        if covered and (bare := [task for task in available if task not in covered]):
            notice(f"The label set {labels!r} has no training pairs for {', '.join(bare)}; training on the rest.")
            names = [task for task in available if task in covered]
    tasks = tuple(available) if names is None else known_tasks(names, dataset.manifest.tasks)
    for task in tasks:
        if task not in available:
            raise PrefkitError(
                f"{task} is held out of training in {dataset.root}. Choose from: {', '.join(available)}."
            )
    return tasks


def file_hashes(dataset: Dataset, configs: Sequence[str]) -> dict[str, str]:
    """The checksum of each file in the dataset's folders ``configs``."""
    manifest = dataset.manifest
    return {path: manifest.files[path].sha256 for config in configs for path in manifest.shards(config)}


def training_pairs(dataset: Dataset, labels: str, tasks: Sequence[str]) -> list[Pair]:
    pairs = dataset.pairs("train", labels, tasks=tasks)
    covered = {pair.task for pair in pairs}
    if missing := [task for task in tasks if task not in covered]:
        fix = (
            f"Use --tasks {shlex.quote(','.join(task for task in tasks if task in covered))}"
            if covered
            else "Choose other --labels"
        )
        raise PrefkitError(f"The label set {labels!r} has no training pairs for {', '.join(missing)}. {fix}.")
    return pairs


def tie_warnings(pairs: Sequence[Pair], labels: str) -> list[str]:
    """A sentence on the tasks whose training ``pairs`` are all ties, if there are any."""
    decided = {pair.task for pair in pairs if pair.label != 0.5}
    if tied := [task for task in dict.fromkeys(pair.task for pair in pairs) if task not in decided]:
        return [
            f"Every training pair of {', '.join(tied)} in {labels!r} is a tie, so no preference can be learned there."
        ]
    return []


def with_lengths(dataset: Dataset, settings: AnySettings, pairs: Sequence[Pair]) -> AnySettings:
    """With ``--lengths`` chosen, where the method has it and some of ``pairs`` need it."""
    if not (hasattr(settings, "lengths") and any(pair.length_b for pair in pairs)):
        return settings
    if (lengths := settings.lengths) is None:
        name, usual = dataset.label_set(settings.labels or DEFAULT_LABELS), "mean"
        if "unknown" in (rules := dataset.manifest.compared_lengths(dataset.manifest.label_sets[name])):
            usual = suggested(dataset, type(settings), "lengths", usual)
        lengths, *others = {usual if rule == "unknown" else rule for rule in rules}
        if others:
            raise PrefkitError(
                f"Segments differ in length, and only some of the judges behind {name!r} are known to have compared "
                "sums. Add --lengths sum if length counted, or --lengths mean if it did not."
            )
        notice(f"Segments differ in length, {_LENGTH_NOTICES[lengths]}")
    return settings.model_copy(update={"lengths": lengths})


def suggested(dataset: Dataset, kind: type[RunSettings], name: str, otherwise: Any) -> Any:
    """The value of a setting that the dataset suggests, checked as a flag would be."""
    if (value := dataset.manifest.facts.suggested.get(name)) is None:
        return otherwise
    try:
        return getattr(kind(**{name: value}), name)
    except PrefkitError as error:
        raise PrefkitError(f"The manifest of {dataset.root} suggests a bad setting: {error} Give that flag.") from None
