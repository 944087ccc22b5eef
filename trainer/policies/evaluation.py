"""A policy's success or return in its simulator, and the choice among candidates that ``--select`` makes by them."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from data_cards.base import limits
from data_cards.base.console import progress
from data_cards.base.errors import PrefkitError
from data_cards.base.files import check_writable, write_atomically
from data_cards.base.seeds import derive_seed
from data_cards.base.settings import check_range
from datagen.evaluation import Trial, evaluation_pool, film, play_trials
from datagen.registry import is_simulator
from datagen.simulator import Outcome
from datagen.workers import Pool
from trainer.policies.actors import PolicySpec
from trainer.policies.policy import Controller, Policy, load_policy
from trainer.runs.folder import CLONE, open_run
from trainer.runs.verdict import mean_interval

_FILMED = 3
_Z = 1.959963984540054
THE_CLONE = "the clone"
_ROUNDS, _FINALISTS = (1 / 6, 1 / 3, 2 / 3, 1), 2
"""The share of the starts that has been played after each round of a selection."""
Outcomes = Mapping[str, Sequence[Outcome]]


def evaluate_policy(
    run: str | os.PathLike[str],
    *,
    episodes: int = 200,
    seed: int = 0,
    video: str | os.PathLike[str] | None = None,
    clone: bool = False,
    network: Any = None,
) -> dict[str, Any]:
    """Success or return, on starts that neither the data nor the run's own evaluation used, with 95% intervals.

    With ``video``, the first few of those episodes of each task are written to that MP4 file.
    The run's plain clone plays the same starts, for the policy's ``gain`` over it; or with ``clone``, it plays alone.
    ``network`` is as for :func:`load_policy`.
    """
    check_range("--episodes", episodes, 1, limits.EPISODES)
    if video is not None:
        check_writable(Path(video).expanduser().parent)
    policy = load_policy(run, clone=clone, network=network)
    if not is_simulator(policy.spec.simulator):
        raise PrefkitError(f"The data of {run} names no simulator. Test trainer.load_policy(run) in your own code.")
    with simulator_pool(policy.spec) as pool:
        if video is not None:
            filmed = trials(policy, "eval", seed, min(episodes, _FILMED))
            write_atomically(Path(video).expanduser(), film(filmed, pool))
        compared = not clone and (open_run(run).path / CLONE).exists()
        cloned = load_policy(run, clone=True, network=network) if compared else None
        return success(policy, episodes, seed, pool, cloned, "eval")


def success(
    policy: Policy, episodes: int, seed: int, pool: Pool, cloned: Policy | None = None, purpose: str = "run"
) -> dict[str, Any]:
    """A run's metrics. ``cloned`` plays the same starts. A task whose policy is its clone has no ``gain``."""
    if not episodes:
        return _summary({}, 0)
    ours = outcomes(policy, pool, purpose, seed, episodes)
    metrics = _summary(ours, episodes)
    if cloned:
        theirs = outcomes(cloned, pool, purpose, seed, episodes)
        plain = _summary(theirs, episodes)
        metrics |= {f"cloning_{name}": plain[name] for name in ("success", "return") if name in plain}
        trained = [task for task in ours if not _same(policy.actors[task], cloned.actors[task])]
        metrics["gain"] = {task: found for task in trained if (found := gain(ours[task], theirs[task]))}
    return metrics


def gain(ours: Sequence[Outcome], theirs: Sequence[Outcome]) -> dict[str, Any] | None:
    """The mean difference over the same starts, with its 95% interval.

    It is in success; or in return, where no start is judged or both sides always end alike.
    """
    (our_wins, our_returns), (their_wins, their_returns) = (zip(*side, strict=True) for side in (ours, theirs))
    wins = (*our_wins, *their_wins)
    if len(set(map(bool, wins))) == 1 and None not in (*our_returns, *their_returns):
        leads = [a - b for a, b in zip(our_returns, their_returns, strict=True)]
        return {"measure": "return", "difference": fmean(leads), "interval": mean_interval(leads)}
    if set(wins) == {None}:
        return None
    leads = [bool(a) - bool(b) for a, b in zip(our_wins, their_wins, strict=True)]
    # Bonett and Price (2012): as if each side had won one more start. Wald's interval is far too short near 0 and 1.
    ahead, behind = ((leads.count(lead) + 1) / (len(leads) + 2) for lead in (1, -1))
    half = _Z * math.sqrt((ahead + behind - (ahead - behind) ** 2) / (len(leads) + 2))
    interval = max(ahead - behind - half, -1), min(ahead - behind + half, 1)
    return {"measure": "success", "difference": fmean(leads), "interval": interval}


def _same(ours: Controller, theirs: Controller) -> bool:
    return all(np.array_equal(weights, theirs.weights[name]) for name, weights in ours.weights.items())


def simulator_pool(spec: PolicySpec) -> Pool:
    """Workers for the policy's simulator. One that cannot run here is refused."""
    return evaluation_pool(spec.simulator, spec.simulator_settings)


def outcomes(policy: Policy, pool: Pool, purpose: str, seed: int, episodes: int, *, quiet: bool = False) -> Outcomes:
    """How each task's episodes go, from the starts that :func:`start_seeds` gives."""
    played = play_trials(trials(policy, purpose, seed, episodes), pool, quiet=quiet)
    return dict(zip(policy.actors, played, strict=True))


def wilson_interval(wins: int, trials: int) -> tuple[float, float]:
    """The 95% score interval of a proportion."""
    centre, half = wins + _Z**2 / 2, _Z * math.sqrt(wins * (trials - wins) / trials + _Z**2 / 4)
    low, high = (centre - half) / (trials + _Z**2), (centre + half) / (trials + _Z**2)
    return low if wins else 0.0, high if wins < trials else 1.0


def start_seeds(policy: Policy, purpose: str, seed: int, episodes: int) -> dict[str, list[int]]:
    """Each task's episode seeds. Every ``purpose`` has its own, and no dataset has any of them."""
    return {task: [derive_seed("start", purpose, seed, task, n) for n in range(episodes)] for task in policy.spec.tasks}


def trials(policy: Policy, purpose: str, seed: int, episodes: int) -> list[Trial]:
    spec, starts = policy.spec, start_seeds(policy, purpose, seed, episodes)
    return [Trial(spec.simulator, task, policy.actors[task], starts[task], spec.simulator_settings) for task in starts]


def _summary(outcomes: Outcomes, episodes: int) -> dict[str, Any]:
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


def select(candidates: Mapping[str, Policy], pool: Pool, seed: int, starts: int) -> dict[str, Any]:
    """A task's entry under ``selection`` in ``metrics.json``. Of equal candidates the first is chosen.

    Each of ``candidates`` is a policy of that task alone, and one is named :data:`THE_CLONE`. All play the same starts,
    on which nothing is reported. After each round the worse half of the learned ones leaves, down to two, as does any
    that is clearly behind the best of them. The clone can win only in the last round, and loses a tie.
    """
    planned = {name: trials(policy, "select", seed, starts)[0] for name, policy in candidates.items()}
    played: dict[str, list[Outcome]] = {name: [] for name in candidates}
    left, done = list(candidates), 0

    def ranked(names: Sequence[str]) -> list[str]:
        order = sorted(names, key=lambda name: (name == THE_CLONE, list(candidates).index(name)))
        return sorted(order, key=lambda name: list(outcome_means(played[name]).values()), reverse=True)

    with progress(f"{planned[THE_CLONE].task} selection", starts) as advance:
        for stop in sorted({math.ceil(share * starts) for share in _ROUNDS}):
            due = [replace(planned[name], seeds=planned[name].seeds[done:stop]) for name in left]
            for name, outcomes in zip(left, play_trials(due, pool, quiet=True), strict=True):
                played[name] += outcomes
            learned = ranked([name for name in left if name != THE_CLONE])
            kept = [*learned[: max(math.ceil(len(learned) / 2), _FINALISTS)], *({THE_CLONE} & set(left))]
            left = [name for name in kept if not _clearly_ahead(played[learned[0]], played[name])]
            advance(starts - done if len(left) == 1 else stop - done)
            done = stop
            if len(left) == 1:
                break
    return {
        "chosen": ranked(left)[0],
        "episodes": sum(map(len, played.values())),
        "candidates": {name: {"starts": len(outcomes), **outcome_means(outcomes)} for name, outcomes in played.items()},
    }


def outcome_means(outcomes: Sequence[Outcome]) -> dict[str, float]:
    """Success and then return, of those that the simulator gives."""
    wins, returns = zip(*outcomes, strict=True)
    found = {"success": fmean(map(bool, wins))} if set(wins) != {None} else {}
    return found if None in returns else found | {"return": fmean(returns)}


def _clearly_ahead(ours: Sequence[Outcome], theirs: Sequence[Outcome]) -> bool:
    found = gain(ours, theirs)
    return bool(found and found["interval"] and found["interval"][0] > 0)
