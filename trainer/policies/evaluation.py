"""Measuring a policy's success or return in its simulator."""

import os
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from data_cards.base import limits
from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.files import check_writable
from data_cards.base.seeding import derive_seed
from data_cards.base.settings import check_range
from trainer import simulation
from trainer.policies.model import Policy, load_policy

_FILMED = 3


def evaluate_policy(
    run: str | os.PathLike[str],
    *,
    episodes: int = 200,
    seed: int = 0,
    video: str | os.PathLike[str] | None = None,
    clone: bool = False,
) -> dict[str, Any]:
    """Success or return, on starts that neither the data nor the run's own evaluation used, with 95% intervals.

    With ``video``, the first few of those episodes of each task are written to that MP4 file.
    With ``clone``, the run's plain clone is measured in its policy's place.
    """
    check_range("--episodes", episodes, 1, limits.EPISODES)
    if video is not None:
        check_writable(Path(video).expanduser().parent)
    policy = load_policy(run, clone=clone)
    if not simulation.can_simulate(policy.spec.simulator):
        raise PrefkitError(
            f"{run} was trained on data that names no simulator. "
            "Roll trainer.load_policy(run) out in your own environment."
        )
    with simulation.open_simulator(policy.spec.simulator, policy.spec.simulator_settings) as simulator:
        if video is not None:
            simulator.film(
                policy.actors, start_seeds(policy, "eval", seed, min(episodes, _FILMED)), Path(video).expanduser()
            )
        return _summary(simulator.outcomes(policy.actors, start_seeds(policy, "eval", seed, episodes)), episodes)


def success(policy: Policy, episodes: int, seed: int, cloned: Policy | None = None) -> dict[str, Any]:
    """The metrics of a training run. ``cloned`` is measured on the same starts as ``policy``."""
    if episodes and not simulation.can_simulate(policy.spec.simulator):
        notice("Success was not measured, since the data names no simulator.")
        episodes = 0
    if not episodes:
        return _summary({}, 0)
    starts = start_seeds(policy, "run", seed, episodes)
    with simulation.open_simulator(policy.spec.simulator, policy.spec.simulator_settings) as simulator:
        metrics = _summary(simulator.outcomes(policy.actors, starts), episodes)
        if cloned:
            plain = _summary(simulator.outcomes(cloned.actors, starts), episodes)
            metrics |= {f"cloning_{name}": plain[name] for name in ("success", "return") if name in plain}
    return metrics


def wilson_interval(wins: int, trials: int) -> tuple[float, float]:
    """The 95% score interval of a proportion."""
    from scipy.stats import binomtest  # It takes a second to load.

    low, high = binomtest(wins, trials).proportion_ci(method="wilson")
    return float(low), float(high)


def start_seeds(policy: Policy, purpose: str, seed: int, episodes: int) -> dict[str, list[int]]:
    """Each task's episode seeds. Every ``purpose`` has its own, and no dataset has any of them."""
    return {task: [derive_seed("start", purpose, seed, task, n) for n in range(episodes)] for task in policy.spec.tasks}


def _summary(outcomes: simulation.Outcomes, episodes: int) -> dict[str, Any]:
    judged = {task: [won for won, _ in group] for task, group in outcomes.items()}
    wins = {task: sum(map(bool, group)) for task, group in judged.items() if set(group) != {None}}
    metrics: dict[str, Any] = {
        "success": {task: count / episodes for task, count in wins.items()},
        "interval": {task: wilson_interval(count, episodes) for task, count in wins.items()},
        "episodes": episodes,
    }
    for task, group in outcomes.items():
        if returns := [total for _, total in group if total is not None]:
            metrics.setdefault("return", {})[task] = fmean(returns)
            metrics.setdefault("return_interval", {})[task] = mean_interval(returns)
    return metrics


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval, which one value does not have."""
    from scipy.stats import sem, t

    if len(values) < 2:
        return None
    half = float(t.ppf(0.975, len(values) - 1) * sem(values))
    return fmean(values) - half, fmean(values) + half
