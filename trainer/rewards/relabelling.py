"""A learned reward, written out for every step of a dataset."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.files import check_writable, refuse_existing, write_atomically
from data_cards.base.settings import known_tasks
from data_cards.format.records import Floats
from data_cards.store.reader import Dataset, as_dataset
from trainer.rewards.endings import worth_of
from trainer.rewards.model import RewardModel, load_reward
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
