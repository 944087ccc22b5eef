"""One episode of a Gymnasium environment."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from data_cards.base.errors import PrefkitError
from data_cards.format.records import OTHER_TERMS, Episode
from datagen.gym.policies import Draws, GymPolicy
from datagen.gym.simulator import Gym, any_success, reported_success

_TERM = "reward_"


def term_names(info: Mapping[str, Any]) -> list[str]:
    """The terms of the reward that a step reports as ``reward_NAME``, as Gymnasium's MuJoCo tasks do."""
    return [key for key, value in info.items() if key.startswith(_TERM) and isinstance(value, Real)]


def record(
    simulator: Gym,
    policy: GymPolicy,
    seed: int,
    terms: Sequence[str] = (),
    watch: Callable[[], None] = lambda: None,
    steps: int | None = None,
) -> Episode:
    """Roll ``policy`` out, for ``steps`` at most. ``watch`` is called at each observation."""
    env = simulator.flat
    draws = Draws(env, policy, seed)
    observations, actions, rewards, reports, named = [env.reset(seed=seed)[0]], [], list[float](), [], []
    watch()
    for _ in itertools.islice(itertools.count(), steps):
        actions.append(draws(observations[-1]))
        observation, reward, terminated, truncated, info = env.step(actions[-1].copy())
        watch()
        if not (np.isfinite(observation).all() and np.isfinite(reward)):
            raise PrefkitError(f"{simulator.task} gave NaN or infinity at step {len(rewards)}, from seed {seed}.")
        observations.append(observation)
        rewards.append(reward)
        reports.append(reported_success(info))
        named.append([float(info.get(name, 0)) for name in terms if name != OTHER_TERMS])
        if terminated or truncated:
            break
    rest = np.array(rewards) - np.sum(named, axis=1)
    return Episode(
        task=simulator.task,
        policy=policy.name,
        seed=seed,
        success=any_success(reports),
        success_step=reports.index(True) if True in reports else None,
        terminated=terminated,
        observations=np.array(observations),
        actions=np.array(actions),
        rewards=np.array(rewards, np.float32),
        reward_terms=np.c_[named, rest].astype(np.float32) if terms else None,
        **draws.columns(),
    )
