"""The label sets that a table's runs train on, beyond those that their dataset is generated with."""

from pathlib import Path

from data_cards.base.console import notice
from data_cards.base.files import STATE_FOLDER, write_atomically
from data_cards.card.dataset import edit_dataset
from data_cards.format.folders import label_config
from data_cards.store.reader import open_dataset
from trainer import simulation
from trainer.reproduction.plans import Labels
from trainer.reproduction.trials import ORDER, Trial
from trainer.rewards.ranking import rank_pairs
from trainer.runs.folder import weights_digest


def add_labels(trial: Trial, data: Path) -> None:
    """Make those of its label sets that are missing, or were made otherwise. Its earlier runs must be finished."""
    for labels in trial.label_sets:
        name, settings = labels.name_for(trial.seed), labels.settings_for(trial.seed)
        stamp = data / STATE_FOLDER / f"recipe-{name}"
        if stamp.exists() and stamp.read_bytes() == _recipe(trial, labels, data):
            continue
        notice(f"Label set {name}")
        if labels.ranked_by:
            ranker = trial.of(labels.ranked_by).folder
            rank_pairs(ranker, data=data, out=ranker / ORDER)
            settings["order"] = ranker / ORDER
        simulation.annotate(data, name, settings)
        write_atomically(stamp, _recipe(trial, labels, data))


def add_dense_labels(data: Path, labels: str, count: int) -> None:
    """Make ``LABELS-dense``: an exact teacher's first ``count`` training pairs, and its validation pairs."""
    dataset, name = open_dataset(data), f"{labels}-dense"
    sets = dataset.manifest.label_sets
    info = sets[labels].model_copy(update={"dense": True, "settings": {f"first_pairs_of_{labels}": count}})
    if sets.get(name) != info:
        pairs = [("train", dataset.pairs("train", labels)[:count]), ("validation", dataset.pairs("validation", labels))]
        with edit_dataset(data) as draft:
            draft.add_labels(name, info, pairs, replace=True)


def _recipe(trial: Trial, labels: Labels, data: Path) -> bytes:
    """What a label set is made from, and what it now holds."""
    manifest = open_dataset(data).manifest
    names = [each.name_for(trial.seed) for each in (labels, labels.extends) if each]
    made = [manifest.files[path].sha256 for name in names for path in manifest.shards(label_config(name))]
    if labels.ranked_by:
        ranker = trial.of(labels.ranked_by).folder
        made += [ranker.name, weights_digest(ranker)]
    return repr([labels.settings_for(trial.seed), made]).encode()
