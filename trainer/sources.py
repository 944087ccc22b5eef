"""Choosing the dataset, label set and tasks of a run."""

from collections.abc import Callable, Sequence
from pathlib import Path

from data_cards.console import notice
from data_cards.errors import PrefkitError
from data_cards.hub.ids import cached_hub_id
from data_cards.manifest import MANIFEST
from data_cards.names import known_tasks, label_config
from data_cards.reader import Dataset, open_dataset
from data_cards.records import Pair

DATA_FOLDER = Path("data")


def choose_dataset(source: str | None, suits: Callable[[Dataset], bool], need: str, make: str) -> tuple[Dataset, str]:
    """The dataset that ``--data`` names, or else the newest under ``data/`` that ``suits``.

    Also returns a name that opens it again from any folder. ``need`` says in words what suits, and ``make``
    is a command that generates such a dataset.
    """
    if source is None:
        manifests = sorted(DATA_FOLDER.glob(f"*/{MANIFEST}"), key=lambda path: path.stat().st_mtime, reverse=True)
        folders = [manifest.parent for manifest in manifests]
        # A damaged dataset is an error here. Passing over it would train on other data than the user expects.
        chosen = next((folder for folder in folders if suits(open_dataset(folder))), None)
        others = ", ".join(str(folder) for folder in folders if folder != chosen)
        if chosen is None:
            found = f" (only {others})" if others else ""
            raise PrefkitError(f"There is no dataset {need} under data/{found}. Name one with --data, or run: {make}")
        notice(f"Training on {chosen}." + (f" Also here, for --data: {others}." if others else ""))
        source = str(chosen)
    dataset = open_dataset(source)
    return dataset, cached_hub_id(dataset.root) or lasting_name(source)


def lasting_name(source: str) -> str:
    """A folder's absolute path; a Hub id as it is."""
    path = Path(source).expanduser()
    return str(path.resolve()) if path.exists() else source


def training_tasks(dataset: Dataset, names: Sequence[str] | None, labels: str | None = None) -> tuple[str, ...]:
    """The tasks that ``--tasks`` names; by default, those of the train split that ``labels`` has pairs for."""
    available = dataset.tasks("train")
    if not available:
        raise PrefkitError(f"{dataset.root} has no train split. Add one, or choose another dataset.")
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
            f"Add --tasks {','.join(task for task in tasks if task in covered)}" if covered else "Choose other --labels"
        )
        raise PrefkitError(f"The label set {labels!r} has no training pairs for {', '.join(missing)}. {fix}.")
    return pairs
