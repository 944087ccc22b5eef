"""The trainer's only door to the simulators. Every import of one is inside a function."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from trainer.policies.model import Policy

SIMULATORS = ("metaworld",)


def successes(policies: Sequence[Policy], seeds: Mapping[str, Sequence[int]]) -> list[dict[str, int]]:
    """For each policy and task, on how many of the starts ``seeds`` its mean action succeeds at any step."""
    from datagen.evaluation import Trial, count_successes

    trials = [
        Trial(policy.spec.simulator, task, policy.actors[task], starts, policy.spec.simulator_settings)
        for policy in policies
        for task, starts in seeds.items()
    ]
    counts = iter(count_successes(trials))
    return [{task: next(counts) for task in seeds} for _ in policies]


def film(policy: Policy, seeds: Mapping[str, Sequence[int]], path: Path) -> None:
    raise NotImplementedError
