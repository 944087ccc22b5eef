"""A learned reward, written out for every step of a dataset."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from data_cards.base.errors import PrefkitError
from data_cards.base.files import check_writable, refuse_existing, write_atomically
from data_cards.base.names import known_tasks
from data_cards.format.records import Floats
from data_cards.store.reader import Dataset, as_dataset
from trainer.rewards.model import RewardModel, load_reward
from trainer.runs.folder import open_run, training_dataset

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
    rows = [
        {"episode_id": episode, "split": split, "task": task, "rewards": rewards}
        for split, task, episode, rewards in episode_rewards(model, dataset, tasks)
    ]
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows, _SCHEMA), sink, compression="zstd")
    write_atomically(path, sink.getvalue().to_pybytes(), overwrite=overwrite)
    return path


def episode_rewards(
    model: RewardModel, dataset: Dataset, tasks: str | Sequence[str] | None
) -> Iterator[tuple[str, str, str, Floats]]:
    """The split, task, id and rewards (T,) of each episode of ``tasks``, or of all that the model can score."""
    wanted = scored_tasks([model], dataset, tasks)
    for split in dataset.splits:
        for task in (task for task in dataset.tasks(split) if task in wanted):
            for episode, rewards in model.step_rewards(dataset, task, split=split).items():
                yield split, task, episode, rewards


def scored_tasks(models: Sequence[RewardModel], dataset: Dataset, tasks: str | Sequence[str] | None) -> Sequence[str]:
    """``tasks`` as the dataset spells them, or all that every one of ``models`` can score."""
    covered = [task for task in dataset.tasks() if all(model.covers(task) for model in models)]
    if not (wanted := covered if tasks is None else known_tasks(tasks, dataset.tasks())):
        cause = "The run has no model for the tasks" if len(models) == 1 else "The runs share no task"
        raise PrefkitError(f"{cause} of {dataset.root}. Choose other data, or train bt-multi.")
    return wanted
