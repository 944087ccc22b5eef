"""``pref-train score``: a dataset's episodes, ranked by a reward model."""

import os
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

import numpy as np
from scipy.stats import rankdata

from data_cards.base.errors import PrefkitError
from data_cards.format.records import SOURCE_INDEX
from data_cards.store.reader import Dataset, as_dataset
from trainer.rewards.model import RewardModel, load_reward
from trainer.rewards.relabelling import episode_rewards
from trainer.rewards.sheets import check_replaceable, write_sheet
from trainer.runs.folder import open_run, training_dataset


@dataclass(frozen=True)
class ScoredEpisode:
    episode_id: str
    task: str
    score: float
    """The mean reward of its steps, or their sum if the model ``counts_length``. It means nothing across tasks."""
    rank: int
    """1 is the best of its task, and equal scores share a rank."""
    split: str
    source_index: int | None
    """An imported episode's number in its source."""


_HEADER = [field.name for field in fields(ScoredEpisode)]


def score_episodes(
    run: str | os.PathLike[str],
    *,
    data: Dataset | str | os.PathLike[str] | None = None,
    by: str | None = None,
    tasks: str | Sequence[str] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> list[ScoredEpisode]:
    """Every episode of ``data``, by default the run's own, task by task and best first.

    ``by`` is a sentence to score by in place of the task. ``out`` names a CSV file to write.
    """
    finished, path = open_run(run, "reward"), None if out is None else Path(out).expanduser()
    if path:
        check_replaceable(path, _HEADER, "the scores from pref-train score")
    model = load_reward(run) if by is None else load_reward(run).by(by)
    scored = _ranked(model, as_dataset(data) if data else training_dataset(finished), tasks)
    if path:
        write_sheet(path, _HEADER, map(astuple, scored))
    return scored


def _ranked(model: RewardModel, dataset: Dataset, tasks: str | Sequence[str] | None) -> list[ScoredEpisode]:
    found: dict[str, list[tuple[float, str, str]]] = {}
    for split, task, episode, rewards in episode_rewards(model, dataset, tasks):
        if not np.isfinite(rewards).all():
            raise PrefkitError(f"The model gives NaN or infinity for episode {episode}. Train it again.")
        score = rewards.sum(dtype=float) / (1 if model.counts_length(task) else len(rewards))
        found.setdefault(task, []).append((float(score), episode, split))
    episodes = (episode for split in dataset.splits for episode in dataset.iter_episodes(split, arrays=()))
    scored, sources = [], {episode.episode_id: episode.attributes.get(SOURCE_INDEX) for episode in episodes}
    for task, rows in found.items():
        rows.sort(key=lambda row: (-row[0], row[1]))
        ranks = rankdata([-score for score, _, _ in rows], method="min").tolist()
        for (score, episode, split), rank in zip(rows, ranks, strict=True):
            scored.append(ScoredEpisode(episode, task, score, int(rank), split, sources[episode]))
    return scored
