"""Finding the bias at which a policy succeeds as often as asked."""

import math
from collections.abc import Sequence
from dataclasses import replace

from datagen.metaworld.behavior import BiasedExpert
from datagen.metaworld.env import MetaWorldEnv, shared_env
from datagen.metaworld.rollout import succeeds

TOLERANCE = 0.06
_FIELDS = 4
_PROBES_PER_FIELD = 9


def calibrate(
    task: str, disturbance: float, policy: BiasedExpert, target: float, seeds: Sequence[int], length: int
) -> tuple[BiasedExpert, float]:
    """``policy`` with the bias whose success on ``seeds`` came nearest to ``target``, and that success.

    The seeds are those of the episodes to be stored, so what is measured here is what the dataset gets.
    Success need not fall steadily with the bias, so a bisection that fails starts again with another field.
    """
    env = shared_env(task, disturbance)
    tried: list[tuple[BiasedExpert, float]] = []
    for field_seed in range(policy.field_seed, policy.field_seed + _FIELDS):
        low, high = 0.0, math.inf
        for _ in range(_PROBES_PER_FIELD):
            bias = max(2 * low, 0.5) if high == math.inf else (low + high) / 2
            if not 0.01 < bias < 10:
                break
            candidate = replace(policy, bias=bias, field_seed=field_seed)
            rate = _success_rate(env, candidate, target, seeds, length)
            if abs(rate - target) <= max(TOLERANCE, 0.5 / len(seeds)):
                return candidate, rate
            tried.append((candidate, rate))
            low, high = (bias, high) if rate > target else (low, bias)
    return min(tried, key=lambda trial: abs(trial[1] - target))


def _success_rate(env: MetaWorldEnv, policy: BiasedExpert, target: float, seeds: Sequence[int], length: int) -> float:
    """Success over ``seeds``, or over the first few where those already put it outside the tolerance."""
    wins = 0
    for count, seed in enumerate(seeds, start=1):
        wins += succeeds(env, policy, seed, length)
        standard_error = math.sqrt(target * (1 - target) / count)
        if count >= 8 and abs(wins / count - target) > TOLERANCE + 1.5 * standard_error:
            return wins / count
    return wins / len(seeds)
