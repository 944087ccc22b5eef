"""Finding a policy that succeeds as often as asked."""

import math
from dataclasses import dataclass, replace

from datagen.metaworld.behavior import BiasedExpert
from datagen.metaworld.env import MetaWorldEnv, shared_env
from datagen.metaworld.rollout import succeeds
from datagen.policies import BehaviorPolicy

TOLERANCE = 0.06
_FIELDS = 4
_PROBES_PER_FIELD = 9


@dataclass(frozen=True)
class Goal:
    """A behaviour policy that is wanted."""

    name: str
    noise: float
    success: float
    seeds: tuple[int, ...]
    """Those of the episodes to be stored, so that what is measured here is what the dataset gets."""

    def is_met(self, rate: float) -> bool:
        return abs(rate - self.success) <= max(TOLERANCE, 0.5 / len(self.seeds))

    def measure(self, env: MetaWorldEnv, policy: BehaviorPolicy, length: int) -> float:
        """Success over the seeds, or over the first few where those already put it outside the tolerance."""
        wins = 0
        for count, seed in enumerate(self.seeds, start=1):
            wins += succeeds(env, policy, seed, length)
            standard_error = math.sqrt(self.success * (1 - self.success) / count)
            if count >= 8 and abs(wins / count - self.success) > TOLERANCE + 1.5 * standard_error:
                return wins / count
        return wins / len(self.seeds)


def calibrate(task: str, disturbance: float, goal: Goal, length: int, first_field: int) -> tuple[BiasedExpert, float]:
    """The expert with the bias whose success came nearest to the goal, and that success.

    Success need not fall steadily with the bias, so a bisection that fails starts again with another field.
    """
    env, policy = shared_env(task, disturbance), BiasedExpert(goal.name, goal.noise)
    tried: list[tuple[BiasedExpert, float]] = []
    for field_seed in range(first_field, first_field + _FIELDS):
        low, high = 0.0, math.inf
        for _ in range(_PROBES_PER_FIELD):
            bias = max(2 * low, 0.5) if high == math.inf else (low + high) / 2
            if not 0.01 < bias < 10:
                break
            candidate = replace(policy, bias=bias, field_seed=field_seed)
            if goal.is_met(rate := goal.measure(env, candidate, length)):
                return candidate, rate
            tried.append((candidate, rate))
            low, high = (bias, high) if rate > goal.success else (low, bias)
    return min(tried, key=lambda trial: abs(trial[1] - goal.success))
