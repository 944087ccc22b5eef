"""``pref-train rank``: which pairs are most worth asking about, by what trained reward models make of them."""

import os
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from scipy.special import expit

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.records import Floats
from data_cards.store.reader import Dataset, as_dataset
from trainer.rewards.model import load_reward
from trainer.rewards.relabelling import scored_tasks
from trainer.rewards.sheets import check_replaceable, write_sheet
from trainer.runs.folder import Run, open_run, training_dataset

_Path = str | os.PathLike[str]
_HEADER = ("pair_id", "task", "score")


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
        check_replaceable(Path(out).expanduser(), _HEADER, "an order from pref-train rank")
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
        write_sheet(Path(out).expanduser(), _HEADER, map(astuple, ranked))
    return ranked


def _trained_on(runs: Sequence[Run]) -> Dataset:
    first, *others = sorted({run.config["settings"]["data"] for run in runs})
    if others:
        raise PrefkitError(f"The runs were trained on different data ({first}, {others[0]}). Name one with --data.")
    dataset, *_ = map(training_dataset, runs)  # Each run checks the files that it read.
    return dataset
