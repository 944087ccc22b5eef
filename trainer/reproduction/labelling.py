"""The label sets that a table's runs train on, beyond those that their dataset is generated with."""

from collections.abc import Iterable
from pathlib import Path

from data_cards.base.console import notice
from trainer import simulation
from trainer.reproduction.trials import ORDER, Trial
from trainer.rewards.ranking import rank_pairs


def add_labels(trials: Iterable[Trial], made: set[tuple[Path, str]]) -> None:
    """Make the label sets of ``trials`` that are not in ``made``, and add them to it. Their rankers must be trained.

    A set of an earlier call is not trusted, but replaced. The same recipe gives the same files, so runs stay current.
    """
    for trial in trials:
        for labels in trial.label_sets:
            name, settings = labels.name_for(trial.seed), labels.settings_for(trial.seed)
            if trial.data is None or (trial.data, name) in made:
                continue
            notice(f"Label set {name}")
            if labels.ranked_by:
                ranker = trial.of(labels.ranked_by).folder
                rank_pairs(ranker, data=trial.data, out=ranker / ORDER)
                settings["order"] = ranker / ORDER
            simulation.annotate(trial.data, name, settings)
            made.add((trial.data, name))
