"""A learned reward, written out for every step of a dataset."""

import os
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.files import check_writable, refuse_existing, write_atomically
from data_cards.base.names import known_tasks
from data_cards.store.reader import Dataset, as_dataset
from trainer.rewards.model import load_reward
from trainer.runs.folder import Run, open_run, training_dataset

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
    """
    finished = open_run(run, "reward")
    path = finished.path / "rewards.parquet" if out is None else Path(out).expanduser()
    if not overwrite:
        refuse_existing(path)
    check_writable(path.parent)
    model, dataset = load_reward(run), as_dataset(data) if data else training_dataset(finished)
    wanted = scored_tasks([finished], dataset, tasks)
    rows = [
        {"episode_id": episode, "split": split, "task": task, "rewards": rewards}
        for split in dataset.splits
        for task in dataset.tasks(split)
        if task in wanted
        for episode, rewards in model.step_rewards(dataset, task, split=split).items()
    ]
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows, _SCHEMA), sink, compression="zstd")
    write_atomically(path, sink.getvalue().to_pybytes(), overwrite=overwrite)
    return path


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
