"""Applying reward models to a dataset: ``pref-train score``, ``relabel`` and ``rank``."""

import os
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, fields
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from annotators.grades import mean_grades, ranks
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.files import check_writable, refuse_existing, write_atomically
from data_cards.base.settings import known_tasks
from data_cards.base.sheets import check_replaceable, write_sheet
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.records import Floats
from data_cards.store.catalog import catalog, shares_numbers
from data_cards.store.reader import Dataset, as_dataset
from trainer.rewards.endings import worth_of
from trainer.rewards.model import RewardModel, covered_tasks, load_reward
from trainer.runs.folder import Run, open_run, training_dataset, weights_digest

_Path = str | os.PathLike[str]
_FEWEST_EPISODES = 4
"""The quartiles of fewer scores mean nothing, and any two members of an ensemble would seem to agree."""
_SCHEMA = pa.schema(
    {"episode_id": pa.string(), "split": pa.string(), "task": pa.string(), "rewards": pa.list_(pa.float32())}
)


def open_models(
    given: _Path | Sequence[_Path], data: Dataset | _Path | None, tasks: str | Sequence[str] | None
) -> tuple[list[Run], list[RewardModel], Dataset, Sequence[str]]:
    """The runs, their models, ``data`` or else the first run's own, and ``tasks`` or else all that they can score."""
    runs = [open_run(each, "reward") for each in ([given] if isinstance(given, str | os.PathLike) else given)]
    if len(set(map(weights_digest, runs))) < max(len(runs), 1):
        raise PrefkitError("Name one or more runs, no two with the same weights. Train each with another --seed.")
    models, dataset = list(map(load_reward, runs)), as_dataset(data) if data else training_dataset(runs[0])
    covered = covered_tasks(models, dataset)
    wanted = covered if tasks is None else known_tasks(tasks, dataset.tasks())
    if tasks is None and (others := [task for task in dataset.tasks() if task not in covered]):
        notice(
            f"warning: {len(others)} of the {len(dataset.tasks())} tasks are left out, since a bt run has models for "
            f"its own tasks only: {', '.join(others)}. Train on them too, or train bt-multi."
        )
    if new := [t for t in wanted if t in covered and any(t not in run.config["settings"]["tasks"] for run in runs)]:
        notice(f"These tasks were not trained on, so their rewards come from other tasks' labels: {', '.join(new)}.")
    return runs, models, dataset, wanted


def learned_grades(run: Run, dataset: Dataset) -> dict[str, float]:
    """By episode id, the mean grades in the label set that ``run`` learned from."""
    labels = run.config["settings"].get("labels")
    return mean_grades(dataset.grades(labels)) if labels in dataset.label_sets else {}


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
    source: int | None = None
    """Where appended sources share numbers: 1 for an episode of the first import, 2 for one of the next."""

    @property
    def name(self) -> str:
        """Its number in its source, or failing that its id."""
        if self.source_index is None:
            return self.episode_id
        return f"{self.source_index} of source {self.source}" if self.source else str(self.source_index)


def score_episodes(
    run: _Path | Sequence[_Path],
    *,
    data: Dataset | _Path | None = None,
    by: str | None = None,
    tasks: str | Sequence[str] | None = None,
    out: _Path | None = None,
    report: _Path | None = None,
) -> list[ScoredEpisode]:
    """The episodes of ``data``, by default the first run's own, task by task and best first.

    A run of ``bt`` scores only the tasks that it was trained on.
    Several runs are an ensemble, which gives each score an ``uncertainty``. ``by`` is a sentence to score by in place
    of the task. ``out`` names a CSV file to write, and ``report`` an HTML file with each episode's clip and reward.
    """
    runs, models, dataset, wanted = open_models(run, data, tasks)
    entries, usual = catalog(dataset), [field.name for field in fields(ScoredEpisode)][:-2]
    shared = shares_numbers(entries)
    if out is not None:
        earlier = ([*usual, *more] for more in (["source"], ["uncertainty"], ["source", "uncertainty"]))
        check_replaceable(Path(out).expanduser(), usual, "the scores from pref-train score", *earlier)
    if report is not None:
        from trainer.rewards.report import check_report, write_report  # Scoring alone needs none of its libraries.

        check_report(report := Path(report).expanduser(), None if out is None else Path(out).expanduser())
    models, home = [model if by is None else model.by(by) for model in models], dataset
    if data and len(runs) > 1:  # On their own scale, episodes that are all unusual would seem ordinary.
        try:
            home = training_dataset(runs[0])
        except PrefkitError:
            notice(
                f"warning: the data that {runs[0]} was trained on is missing or has changed, so the ensemble takes its "
                f"scale from {dataset.root}. Uncertainties then compare within that dataset alone."
            )
    scored, curves = list[ScoredEpisode](), dict[str, Floats]()
    for task in dict.fromkeys(task for split in dataset.splits for task in dataset.tasks(split) if task in wanted):
        rewards, table = task_scores(models, dataset, task, dataset.splits)
        places = [entries[episode] for episode in rewards]
        curves |= {} if report is None else rewards
        scores, spreads = table[0], [None] * len(places)
        if len(runs) > 1:
            trained = [each.split == "train" for each in places]
            if home is not dataset and task in home.tasks("train"):
                reference = task_scores(models, home, task, ["train"])[1]
            else:
                reference = table[:, trained] if any(trained) else table
            scores, deviations = pooled(table, reference, task)
            spreads = deviations.tolist()
        rows = [
            ScoredEpisode(e.episode_id, task, score, rank, e.split, e.number, spread, e.source if shared else None)
            for e, score, rank, spread in zip(places, scores.tolist(), ranks(scores), spreads, strict=True)
        ]
        scored += sorted(rows, key=lambda row: (row.rank, row.episode_id))
    if out is not None:
        header = usual + [name for name, used in (("source", shared), ("uncertainty", len(runs) > 1)) if used]
        write_sheet(Path(out).expanduser(), header, ([getattr(row, name) for name in header] for row in scored))
    if report is not None:
        cards = [asdict(row) | {"name": row.name, "rewards": curves[row.episode_id]} for row in scored]
        write_report(report, runs, dataset, cards, {} if by else learned_grades(runs[0], dataset), by)
    return scored


def task_scores(
    models: Sequence[RewardModel], dataset: Dataset, task: str, splits: Sequence[str]
) -> tuple[dict[str, Floats], Floats]:
    """The first model's rewards in N episodes, by id, and the episodes' scores (models, N)."""
    summed, *others = {model.counts_length(task) for model in models}
    if others:
        raise PrefkitError(
            f"Some of these runs score {task} by the sum of its steps, and some by their mean. "
            "Name runs that were trained with the same --lengths."
        )
    table = []
    for model in reversed(models):
        found: dict[str, Floats] = {}
        for split in (split for split in splits if task in dataset.tasks(split)):
            found |= model.step_rewards(dataset, task, split=split)
        table.append([rewards.sum(dtype=float) / (1 if summed else len(rewards)) for rewards in found.values()])
    return found, np.array(table[::-1])


def pooled(scores: Floats, reference: Floats, task: str) -> tuple[Floats, Floats]:
    """The mean (N,) and standard deviation (N,) over members of their ``scores`` (members, N), on a common scale.

    Labels leave a reward's offset free, and each loss gives it another size. So each member's scores are taken from
    its median, in interquartile ranges, over the same episodes, which it scored as ``reference`` (members, R).
    """
    low, median, high = np.quantile(reference, [0.25, 0.5, 0.75], axis=1, keepdims=True)
    alike = ", which a member scores mostly alike" if (high == low).any() else ""
    if reference.shape[1] < _FEWEST_EPISODES or alike:
        raise PrefkitError(
            f"An ensemble takes its scale from {_FEWEST_EPISODES} or more episodes whose scores differ, and {task} has "
            f"{reference.shape[1]}{alike}. Leave it out with --tasks, or score with one run."
        )
    common = (scores - median) / (high - low)
    return common.mean(axis=0), common.std(axis=0, ddof=1)


def relabel(
    run: _Path,
    out: _Path | None = None,
    *,
    data: Dataset | _Path | None = None,
    tasks: str | Sequence[str] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the learned reward of every step of ``data``, by default the run's own, as a row for each episode.

    The Parquet file, ``RUN/rewards.parquet`` unless ``out`` says otherwise, joins ``episodes`` on ``episode_id``.
    Where episodes terminate, ``ending_worth`` is the reward of each step that would have followed.
    """
    (finished,), (model,), dataset, wanted = open_models(run, data, tasks)
    path = finished.path / "rewards.parquet" if out is None else Path(out).expanduser()
    if not overwrite:
        refuse_existing(path)
    check_writable(path.parent)
    rows = []
    for task in wanted:
        rewards, _ = task_scores([model], dataset, task, dataset.splits)
        steps = np.concatenate(list(rewards.values()))
        episodes = [(split, e) for split in dataset.splits for e in dataset.episodes(split, tasks=[task], arrays=())]
        flags = {episode.success for _, episode in episodes if episode.terminated}
        worths = {flag: worth_of(model.ending_worths(task), flag, None, steps, steps) for flag in flags}
        if None in worths.values():
            notice(f"No label or success flag says what an ending of {task} is worth, so its ending_worth is null.")
        for split, episode in episodes:
            name = episode.episode_id
            row: dict[str, object] = {"episode_id": name, "split": split, "task": task, "rewards": rewards[name]}
            rows.append(row | {"ending_worth": worths[episode.success]} if episode.terminated else row)
    rows.sort(key=lambda row: dataset.splits.index(str(row["split"])))
    ends = any("ending_worth" in row for row in rows)
    table = pa.Table.from_pylist(rows, _SCHEMA.append(pa.field("ending_worth", pa.float32())) if ends else _SCHEMA)
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    write_atomically(path, sink.getvalue().to_pybytes(), overwrite=overwrite)
    return path


@dataclass(frozen=True)
class RankedPair:
    """Nothing here says which side the models prefer, so an order can be handed to whoever labels."""

    pair_id: str
    task: str
    score: float


def uncertainty(logits: Floats) -> Floats:
    """(N,) from logits (runs, N): the entropy, in bits, of the runs' mean probability that a wins."""
    from scipy.special import expit  # Only ranking needs SciPy.

    # From the less likely side, whose probability does not round to 1 when the runs are sure.
    p = np.minimum(expit(logits).mean(axis=0), expit(-logits).mean(axis=0)).clip(np.finfo(float).tiny)
    return -(p * np.log(p) + (1 - p) * np.log1p(-p)) / np.log(2)


def disagreement(logits: Floats) -> Floats:
    """(N,) from logits (runs, N): the standard deviation of the runs' probabilities that a wins."""
    from scipy.special import expit

    return expit(np.where(logits.mean(axis=0) > 0, -logits, logits)).std(axis=0)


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
    finished, models, dataset, chosen = open_models(runs, data, tasks)
    criterion = by or ("disagreement" if len(finished) > 1 else "uncertainty")
    if criterion not in (criteria := {"uncertainty": uncertainty, "disagreement": disagreement}):
        raise unknown_name("criterion", criterion, criteria)
    if criterion == "disagreement" and len(finished) < 2:
        raise PrefkitError("Disagreement needs two or more runs. Train with another --seed, or use --by uncertainty.")
    header = [field.name for field in fields(RankedPair)]
    if out is not None:
        check_replaceable(Path(out).expanduser(), header, "an order from pref-train rank")
    if not data and len(sources := sorted({run.config["settings"]["data"] for run in finished})) > 1:
        raise PrefkitError(f"The runs were trained on different data ({', '.join(sources)}). Name one with --data.")
    for run in () if data else finished[1:]:
        training_dataset(run)  # Each run checks the files that it read.
    unjudged = dataset.means_queries(labels)
    if not (pairs := dataset.queries(split, tasks=chosen) if unjudged else dataset.pairs(split, labels, tasks=chosen)):
        raise PrefkitError(f"The label set {labels!r} has no pairs in {split} to rank. Check --labels and --tasks.")
    logits = np.array([model.logits(dataset, pairs, split=split) for model in models])
    scores = criteria[criterion](logits).tolist()
    if len(scores) > 1 and len(set(scores)) == 1:
        notice("warning: every pair has the same score, so their order means nothing.")
    ranked = [RankedPair(pair.pair_id, pair.task, score) for pair, score in zip(pairs, scores, strict=True)]
    ranked.sort(key=lambda pair: (-pair.score, pair.pair_id))
    if out is not None:
        write_sheet(Path(out).expanduser(), header, map(astuple, ranked))
    return ranked
