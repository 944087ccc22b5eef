"""``pref-train score``: a dataset's episodes, ranked by a reward model or by an ensemble of them."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

import numpy as np
from scipy.stats import rankdata

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.format.records import SOURCE_INDEX, Floats
from data_cards.store.reader import Dataset, as_dataset
from trainer.rewards.ensemble import pooled
from trainer.rewards.model import RewardModel, load_reward
from trainer.rewards.relabelling import scored_tasks
from trainer.rewards.sheets import check_replaceable, write_sheet
from trainer.runs.folder import Run, open_run, training_dataset, weights_digest

_Path = str | os.PathLike[str]


@dataclass(frozen=True)
class ScoredEpisode:
    """A row of what ``pref-train score`` writes."""

    episode_id: str
    task: str
    score: float
    """The mean reward of its steps, or their sum if the model ``counts_length``. It means nothing across tasks.

    An ensemble's is its members' mean, in interquartile ranges from the median of the task's training episodes.
    """
    rank: int
    """1 is the best of its task, and equal scores share a rank."""
    split: str
    source_index: int | None
    """An imported episode's number in its source."""
    uncertainty: float | None = None
    """The standard deviation of an ensemble's members, in the unit of ``score``. One run has none."""


_HEADER = [field.name for field in fields(ScoredEpisode)]


def score_episodes(
    run: _Path | Sequence[_Path],
    *,
    data: Dataset | _Path | None = None,
    by: str | None = None,
    tasks: str | Sequence[str] | None = None,
    out: _Path | None = None,
) -> list[ScoredEpisode]:
    """The episodes of ``data``, by default the first run's own, task by task and best first.

    A run of ``bt`` scores only the tasks that it was trained on.
    Several runs are an ensemble, which gives each score an ``uncertainty``. ``by`` is a sentence to score by in place
    of the task. ``out`` names a CSV file to write.
    """
    runs = [open_run(each, "reward") for each in ([run] if isinstance(run, str | os.PathLike) else run)]
    path, header = None if out is None else Path(out).expanduser(), _HEADER if len(runs) > 1 else _HEADER[:-1]
    if path:
        check_replaceable(path, _HEADER, "the scores from pref-train score", _HEADER[:-1])
    models = [load_reward(each) if by is None else load_reward(each).by(by) for each in runs]
    if len(set(map(weights_digest, runs))) < max(len(runs), 1):
        raise PrefkitError("Name one or more runs, no two with the same weights. Train each with another --seed.")
    dataset = as_dataset(data) if data else training_dataset(runs[0])
    home = _scale_source(runs[0], dataset) if data and len(runs) > 1 else dataset
    episodes = (episode for split in dataset.splits for episode in dataset.iter_episodes(split, arrays=()))
    scored, sources = [], {episode.episode_id: episode.attributes.get(SOURCE_INDEX) for episode in episodes}
    for task in _chosen(models, dataset, scored_tasks(runs, dataset, tasks)):
        places, table = _scores(models, dataset, task, dataset.splits)
        scores, spreads = table[0], [None] * len(places)
        if len(runs) > 1:
            trained = [split == "train" for split, _ in places]
            if home is not dataset and task in home.tasks("train"):
                reference = _scores(models, home, task, ["train"])[1]
            else:
                reference = table[:, trained] if any(trained) else table
            scores, deviations = pooled(table, reference, task)
            spreads = deviations.tolist()
        ranks = rankdata(-scores, method="min").tolist()
        rows = [
            ScoredEpisode(episode, task, score, int(rank), split, sources[episode], spread)
            for (split, episode), score, rank, spread in zip(places, scores.tolist(), ranks, spreads, strict=True)
        ]
        scored += sorted(rows, key=lambda row: (row.rank, row.episode_id))
    if path:
        write_sheet(path, header, (astuple(row)[: len(header)] for row in scored))
    return scored


def _chosen(models: Sequence[RewardModel], dataset: Dataset, wanted: Sequence[str]) -> list[str]:
    for task in (task for task in wanted if len({model.counts_length(task) for model in models}) > 1):
        raise PrefkitError(
            f"Some of these runs score {task} by the sum of its steps, and some by their mean. "
            "Name runs that were trained with the same --lengths."
        )
    return list(dict.fromkeys(task for split in dataset.splits for task in dataset.tasks(split) if task in wanted))


def _scale_source(run: Run, scored: Dataset) -> Dataset:
    """The training data, so that new episodes that are all strange do not pass for usual ones."""
    try:
        return training_dataset(run)
    except PrefkitError:
        notice(
            f"warning: the data that {run} was trained on is missing or has changed, so the ensemble takes its scale "
            f"from {scored.root}. Uncertainties then compare within that dataset alone."
        )
        return scored


def _scores(
    models: Sequence[RewardModel], dataset: Dataset, task: str, splits: Sequence[str]
) -> tuple[list[tuple[str, str]], Floats]:
    """The split and id of N episodes, and their scores (models, N)."""
    found: dict[tuple[str, str], list[float]] = {}
    for model, split in itertools.product(models, (split for split in splits if task in dataset.tasks(split))):
        for episode, rewards in model.step_rewards(dataset, task, split=split).items():
            if not np.isfinite(rewards).all():
                raise PrefkitError(f"The model gives NaN or infinity for episode {episode}. Train it again.")
            score = rewards.sum(dtype=float) / (1 if model.counts_length(task) else len(rewards))
            found.setdefault((split, episode), []).append(float(score))
    return list(found), np.array(list(found.values())).T
