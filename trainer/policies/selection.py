"""``--select``: choosing among a task's candidates by rollouts, from starts on which nothing is reported.

All candidates play the same starts. After each round the worse half of the learned ones leaves, down to two, as does
any candidate that is clearly behind the best of them. The clone can win only in the last round, and loses a tie.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

from data_cards.base.console import progress
from trainer.policies.evaluation import gain, trials
from trainer.policies.policy import Policy

if TYPE_CHECKING:
    from datagen.simulator import Outcome
    from datagen.workers import Pool

THE_CLONE = "the clone"
_ROUNDS = (1 / 6, 1 / 3, 2 / 3, 1)
"""The share of the starts that has been played after each."""
_FINALISTS = 2


def select(candidates: Mapping[str, Policy], pool: "Pool", seed: int, starts: int) -> dict[str, Any]:
    """A task's entry under ``selection`` in ``metrics.json``. Of equal candidates the first is chosen.

    Each of ``candidates`` is a policy of that task alone, and one is named :data:`THE_CLONE`.
    """
    from datagen.evaluation import play_trials

    planned = {name: trials(policy, "select", seed, starts)[0] for name, policy in candidates.items()}
    played: dict[str, list[Outcome]] = {name: [] for name in candidates}
    left, done = list(candidates), 0

    def ranked(names: Sequence[str]) -> list[str]:
        order = sorted(names, key=lambda name: (name == THE_CLONE, list(candidates).index(name)))
        return sorted(order, key=lambda name: list(_means(played[name]).values()), reverse=True)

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
        "candidates": {name: {"starts": len(outcomes), **_means(outcomes)} for name, outcomes in played.items()},
    }


def _means(outcomes: Sequence["Outcome"]) -> dict[str, float]:
    """Success and then return, of those that the simulator gives."""
    wins, returns = zip(*outcomes, strict=True)
    found = {"success": fmean(map(bool, wins))} if set(wins) != {None} else {}
    return found if None in returns else found | {"return": fmean(returns)}


def _clearly_ahead(ours: Sequence["Outcome"], theirs: Sequence["Outcome"]) -> bool:
    found = gain(ours, theirs)
    return bool(found and found["interval"] and found["interval"][0] > 0)
