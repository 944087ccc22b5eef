"""``pref-train score``: a dataset's episodes, ranked by a reward model or by an ensemble of them."""

import csv
import io
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.special import expit
from scipy.stats import rankdata

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.files import check_writable, refuse_existing, write_atomically
from data_cards.base.settings import known_tasks
from data_cards.base.text import escape_cell
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.records import SOURCE_INDEX, Floats
from data_cards.store.reader import Dataset, as_dataset
from trainer.rewards.endings import worth_of
from trainer.rewards.model import RewardModel, load_reward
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


FEWEST_EPISODES = 4
"""Fewer have no quartiles to speak of, and any two members would agree on them."""


def pooled(scores: Floats, reference: Floats, task: str) -> tuple[Floats, Floats]:
    """The mean (N,) and standard deviation (N,) over members of their ``scores`` (members, N), on a common scale.

    Labels leave a reward's offset free, and each loss gives it another size. So each member's scores are taken from
    its median, in interquartile ranges, over the same episodes, which it scored as ``reference`` (members, R).
    """
    low, median, high = np.quantile(reference, [0.25, 0.5, 0.75], axis=1, keepdims=True)
    if reference.shape[1] < FEWEST_EPISODES or (high == low).any():
        raise PrefkitError(
            f"An ensemble takes its scale from {FEWEST_EPISODES} or more episodes whose scores differ, and {task} has "
            f"{reference.shape[1]}{', which a member scores mostly alike' * bool((high == low).any())}. "
            "Leave it out with --tasks, or score with one run."
        )
    common = (scores - median) / (high - low)
    return common.mean(axis=0), common.std(axis=0, ddof=1)


_SCHEMA = pa.schema(
    {"episode_id": pa.string(), "split": pa.string(), "task": pa.string(), "rewards": pa.list_(pa.float32())}
)


def relabel(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    data: Dataset | str | os.PathLike[str] | None = None,
    tasks: str | Sequence[str] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the learned reward of every step of ``data``, by default the run's own, as a row for each episode.

    The Parquet file, ``RUN/rewards.parquet`` unless ``out`` says otherwise, joins ``episodes`` on ``episode_id``.
    Where episodes terminate, ``ending_worth`` is the reward of each step that would have followed.
    """
    finished = open_run(run, "reward")
    path = finished.path / "rewards.parquet" if out is None else Path(out).expanduser()
    if not overwrite:
        refuse_existing(path)
    check_writable(path.parent)
    model, dataset = load_reward(run), as_dataset(data) if data else training_dataset(finished)
    wanted = scored_tasks([finished], dataset, tasks)
    rows: list[dict[str, Any]] = [
        {"episode_id": episode, "split": split, "task": task, "rewards": rewards}
        for split in dataset.splits
        for task in dataset.tasks(split)
        if task in wanted
        for episode, rewards in model.step_rewards(dataset, task, split=split).items()
    ]
    table, sink = pa.Table.from_pylist(rows, _SCHEMA), pa.BufferOutputStream()
    if worths := _ending_worths(model, dataset, wanted, {row["episode_id"]: row["rewards"] for row in rows}):
        table = table.append_column("ending_worth", pa.array([worths.get(r["episode_id"]) for r in rows], pa.float32()))
    pq.write_table(table, sink, compression="zstd")
    write_atomically(path, sink.getvalue().to_pybytes(), overwrite=overwrite)
    return path


def _ending_worths(
    model: RewardModel, dataset: Dataset, tasks: Sequence[str], rewards: Mapping[str, Floats]
) -> dict[str, float | None]:
    """For each episode that terminates, by id. ``None`` where nothing says."""
    episodes = [e for split in dataset.splits for e in dataset.iter_episodes(split, arrays=[]) if e.task in tasks]
    worths: dict[str, float | None] = {}
    for task in dict.fromkeys(episode.task for episode in episodes if episode.terminated):
        own = [episode for episode in episodes if episode.task == task]
        steps, ended = np.concatenate([rewards[e.episode_id] for e in own]), [e for e in own if e.terminated]
        by_flag = {f: worth_of(model.ending_worths(task), f, None, steps, steps) for f in {e.success for e in ended}}
        worths |= {episode.episode_id: by_flag[episode.success] for episode in ended}
        if None in by_flag.values():
            notice(f"No label or success flag says what an ending of {task} is worth, so its ending_worth is null.")
    return worths


def scored_tasks(runs: Sequence[Run], dataset: Dataset, tasks: str | Sequence[str] | None) -> Sequence[str]:
    """``tasks`` as the dataset spells them, or all that every one of ``runs`` can score. Others are named."""
    owners = [run.config["model"].get("separate_tasks") for run in runs]
    covered = [task for task in dataset.tasks() if all(own is None or task in own for own in owners)]
    if not (wanted := covered if tasks is None else known_tasks(tasks, dataset.tasks())):
        cause = "The run has no model for the tasks" if len(runs) == 1 else "The runs share no task"
        raise PrefkitError(f"{cause} of {dataset.root}. Choose other data, or train bt-multi.")
    if tasks is None and (others := [task for task in dataset.tasks() if task not in wanted]):
        notice(
            f"warning: {len(others)} of the {len(dataset.tasks())} tasks are left out, since a bt run has models for "
            f"its own tasks only: {', '.join(others)}. Train on them too, or train bt-multi."
        )
    trained = set(covered).intersection(*(run.config["settings"]["tasks"] for run in runs))
    if new := [task for task in wanted if task in covered and task not in trained]:
        notice(f"These tasks were not trained on, so their rewards rest on other tasks' labels: {', '.join(new)}.")
    return wanted


_ORDER = ("pair_id", "task", "score")


@dataclass(frozen=True)
class RankedPair:
    """Nothing here says which side the models prefer, so an order can be handed to whoever labels."""

    pair_id: str
    task: str
    score: float


def uncertainty(logits: Floats) -> Floats:
    """(N,) from logits (runs, N): the entropy, in bits, of the runs' mean probability that a wins."""
    # From the less likely side, whose probability does not round to 1 when the runs are sure.
    p = np.minimum(expit(logits).mean(axis=0), expit(-logits).mean(axis=0)).clip(np.finfo(float).tiny)
    return -(p * np.log(p) + (1 - p) * np.log1p(-p)) / np.log(2)


def disagreement(logits: Floats) -> Floats:
    """(N,) from logits (runs, N): the standard deviation of the runs' probabilities that a wins."""
    return expit(np.where(logits.mean(axis=0) > 0, -logits, logits)).std(axis=0)


_CRITERIA = {"uncertainty": uncertainty, "disagreement": disagreement}


def rank_pairs(
    runs: _Path | Sequence[_Path],
    *,
    by: Literal["uncertainty", "disagreement"] | None = None,
    data: Dataset | _Path | None = None,
    labels: str = DEFAULT_LABELS,
    split: str = "train",
    tasks: str | Sequence[str] | None = None,
    out: _Path | None = None,
) -> list[RankedPair]:
    """The pairs of a label set, highest score first. Their labels and reasons play no part.

    ``by`` is uncertainty for one run and disagreement for several, and ``data`` is what the runs were trained on,
    unless given. ``out`` names a CSV file to write, for the ``--order`` of ``pref-gen annotate`` and ``label``.
    """
    finished = [open_run(run, "reward") for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    criterion = by or ("disagreement" if len(finished) > 1 else "uncertainty")
    if criterion not in _CRITERIA:
        raise unknown_name("criterion", criterion, _CRITERIA)
    if len({run.path.resolve() for run in finished}) < max(len(finished), 1):
        raise PrefkitError("Name one or more runs, each once.")
    if criterion == "disagreement" and len(finished) < 2:
        raise PrefkitError("Disagreement needs two or more runs. Train with another --seed, or use --by uncertainty.")
    if out is not None:
        check_replaceable(Path(out).expanduser(), _ORDER, "an order from pref-train rank")
    dataset = as_dataset(data) if data else _trained_on(finished)
    chosen = scored_tasks(finished, dataset, tasks)
    unjudged = dataset.means_queries(labels)
    if not (pairs := dataset.queries(split, tasks=chosen) if unjudged else dataset.pairs(split, labels, tasks=chosen)):
        raise PrefkitError(f"The label set {labels!r} has no pairs in {split} to rank. Check --labels and --tasks.")
    logits = np.array([load_reward(run.path).logits(dataset, pairs, split=split) for run in finished], dtype=float)
    for run, row in zip(finished, logits, strict=True):
        if not np.isfinite(row).all():
            raise PrefkitError(f"{run.path} predicts NaN or infinity, so it cannot rank pairs. Train it again.")
    scores = _CRITERIA[criterion](logits).tolist()
    if len(scores) > 1 and len(set(scores)) == 1:
        notice("warning: every pair has the same score, so their order means nothing.")
    ranked = [RankedPair(pair.pair_id, pair.task, score) for pair, score in zip(pairs, scores, strict=True)]
    ranked.sort(key=lambda pair: (-pair.score, pair.pair_id))
    if out is not None:
        write_sheet(Path(out).expanduser(), _ORDER, map(astuple, ranked))
    return ranked


def _trained_on(runs: Sequence[Run]) -> Dataset:
    first, *others = sorted({run.config["settings"]["data"] for run in runs})
    if others:
        raise PrefkitError(f"The runs were trained on different data ({first}, {others[0]}). Name one with --data.")
    dataset, *_ = map(training_dataset, runs)  # Each run checks the files that it read.
    return dataset


def check_replaceable(path: Path, header: Sequence[str], what: str, *others: Sequence[str]) -> None:
    """An earlier file with this header, or one of ``others``, is replaced. Anything else may be someone's answers."""
    ours = [[",".join(each).encode()] for each in (header, *others)]
    if path.is_dir() or (path.exists() and path.read_bytes().splitlines()[:1] not in [[], *ours]):
        raise PrefkitError(f"{path} exists, and is not {what}. Choose another --out.")
    check_writable(path.parent)


def write_sheet(path: Path, header: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    writer.writerows([escape_cell(cell) if isinstance(cell, str) else _number(cell) for cell in row] for row in rows)
    write_atomically(path, text.getvalue().encode())


def _number(value: float | None) -> str | float | None:
    return f"{value:.6g}" if isinstance(value, float) else value
