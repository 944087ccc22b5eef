"""Measuring a finished run: a policy's success in its simulator, or a reward model's accuracy on a dataset."""

import math
import os
from pathlib import Path
from typing import Any

from data_cards import limits
from data_cards.console import notice
from data_cards.errors import PrefkitError
from data_cards.files import check_writable
from data_cards.names import DEFAULT_LABELS
from data_cards.reader import Dataset, as_dataset
from data_cards.seeding import derive_seed
from data_cards.settings import check_range
from trainer import simulation
from trainer.policies.model import Policy, load_policy
from trainer.rewards.plan import require_decided
from trainer.runs import open_run, own_dataset

_Z = 1.959964
_FILMED = 3


def evaluate_policy(
    run: str | os.PathLike[str], *, episodes: int = 200, seed: int = 0, video: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """Success on starts that neither the data nor the run's own evaluation used, with 95% intervals.

    With ``video``, the first few of those episodes of each task are written to that MP4 file.
    """
    check_range("--episodes", episodes, 1, limits.EPISODES)
    if video is not None:
        check_writable(Path(video).expanduser().parent)
    policy = load_policy(run)
    if policy.spec.simulator not in simulation.SIMULATORS:
        raise PrefkitError(
            f"{run} was trained on data from {policy.spec.simulator!r}, which prefkit cannot simulate. "
            "Roll trainer.load_policy(run) out in your own environment."
        )
    with simulation.open_simulator(policy.spec.simulator) as simulator:
        if video is not None:
            simulator.film(policy, start_seeds(policy, "eval", seed, min(episodes, _FILMED)), Path(video).expanduser())
        return _summary(simulator.successes(policy, start_seeds(policy, "eval", seed, episodes)), episodes)


def evaluate_reward(
    run: str | os.PathLike[str], *, data: Dataset | str | os.PathLike[str] | None = None, eval_labels: str | None = None
) -> dict[str, Any]:
    """Accuracy on every split and task of ``data``; by default, on those of the run's own metrics."""
    from trainer.rewards.accuracy import accuracy, unscored_tasks
    from trainer.rewards.model import load_reward

    finished = open_run(run, "reward")
    settings = finished.config["settings"]
    dataset = as_dataset(data) if data else own_dataset(finished)
    labels = eval_labels or (DEFAULT_LABELS if data else settings["eval_labels"])
    model = load_reward(run)
    skip = {task for task in dataset.tasks() if not model.covers(task)}
    if skip == set(dataset.tasks()):
        raise PrefkitError(f"{run} has no model for the tasks of {dataset.root}. Choose other data, or train bt-multi.")
    skip |= set() if data else unscored_tasks(model, dataset, settings["tasks"])
    require_decided(dataset, labels, skip)
    return accuracy(model, dataset, labels, skip)


def success(policy: Policy, episodes: int, seed: int, cloned: Policy | None = None) -> dict[str, Any]:
    """The metrics of a training run. ``cloned`` is measured on the same starts as ``policy``."""
    if episodes and policy.spec.simulator not in simulation.SIMULATORS:
        notice(f"Success was not measured, since prefkit cannot simulate data from {policy.spec.simulator!r}.")
        episodes = 0
    if not episodes:
        return _summary({}, 0)
    starts = start_seeds(policy, "run", seed, episodes)
    with simulation.open_simulator(policy.spec.simulator) as simulator:
        metrics = _summary(simulator.successes(policy, starts), episodes)
        if cloned:
            metrics["cloning_success"] = _summary(simulator.successes(cloned, starts), episodes)["success"]
    return metrics


def wilson_interval(wins: int, trials: int) -> tuple[float, float]:
    """The 95% score interval of a proportion."""
    centre = (wins + _Z**2 / 2) / (trials + _Z**2)
    radius = _Z * math.sqrt(wins * (trials - wins) / trials + _Z**2 / 4) / (trials + _Z**2)
    return max(centre - radius, 0.0), min(centre + radius, 1.0)


def start_seeds(policy: Policy, purpose: str, seed: int, episodes: int) -> dict[str, list[int]]:
    """Each task's episode seeds. Every ``purpose`` has its own, and no dataset has any of them."""
    return {task: [derive_seed("start", purpose, seed, task, n) for n in range(episodes)] for task in policy.spec.tasks}


def _summary(wins: dict[str, int], episodes: int) -> dict[str, Any]:
    return {
        "success": {task: count / episodes for task, count in wins.items()},
        "interval": {task: wilson_interval(count, episodes) for task, count in wins.items()},
        "episodes": episodes,
    }
