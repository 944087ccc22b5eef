"""A learned reward put to use: written out for a dataset, or given to an environment."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from data_cards.base.errors import PrefkitError
from data_cards.base.files import check_writable, refuse_existing, write_atomically
from data_cards.base.names import known_tasks
from data_cards.format.records import Floats
from data_cards.store.reader import Dataset, as_dataset
from trainer.rewards.model import RewardModel, load_reward
from trainer.rewards.settings import PREFER_WEIGHT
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
    wanted = list(filter(model.covers, dataset.tasks())) if tasks is None else known_tasks(tasks, dataset.tasks())
    if not wanted:
        raise PrefkitError(
            f"The run has no model for the tasks of {dataset.root}. Choose other data, or train bt-multi."
        )
    for split in dataset.splits:
        for task in (task for task in dataset.tasks(split) if task in wanted):
            for episode, rewards in model.step_rewards(dataset, task, split=split).items():
                yield split, task, episode, rewards


class LearnedReward(gymnasium.Wrapper[Floats, Floats, Floats, Floats], gymnasium.utils.RecordConstructorArgs):
    """Gives an environment a learned reward. Its own goes to ``info["true_reward"]``.

    As in training, an action is scored in the observation in which it was taken, after clipping to the action space.
    ``prefer`` is a sentence that says how the task should be done, as in :meth:`RewardModel.preferring`.
    """

    def __init__(
        self,
        env: gymnasium.Env[Floats, Floats],
        reward: RewardModel | str | os.PathLike[str],
        task: str,
        *,
        instruction: str | None = None,
        prefer: str | None = None,
        prefer_weight: float = PREFER_WEIGHT,
    ) -> None:
        source = reward if isinstance(reward, RewardModel) else str(Path(reward).expanduser().resolve())
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, reward=source, task=task, instruction=instruction, prefer=prefer, prefer_weight=prefer_weight
        )
        super().__init__(env)
        self._model = load_reward(source) if isinstance(source, str) else source
        if self._model.spec.frame_size:
            raise PrefkitError(
                "This reward model sees pixels, and the wrapper has only states. Train one with --inputs state,actions."
            )
        if prefer is not None:
            self._model = self._model.preferring(prefer, prefer_weight)
        self._task, self._instruction = task, instruction
        self._observation: Floats | None = None
        # Spaces or a task that do not fit the model are refused here, and not in the middle of someone's training.
        self._score(np.zeros(env.observation_space.shape or ()), np.zeros(env.action_space.shape or ()))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Floats, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._observation = np.array(observation)
        return observation, info

    def step(self, action: Floats) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        if self._observation is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        space = self.action_space
        taken = np.clip(action, space.low, space.high) if isinstance(space, gymnasium.spaces.Box) else action
        reward = self._score(self._observation, taken)
        observation, true_reward, terminated, truncated, info = self.env.step(action)
        self._observation = np.array(observation)
        return observation, reward, terminated, truncated, info | {"true_reward": true_reward}

    def _score(self, observation: Floats, action: Floats) -> float:
        return float(self._model.rewards(observation[None], action[None], self._task, instruction=self._instruction)[0])
