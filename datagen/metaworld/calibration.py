"""Finding policies that succeed as often as asked: biased experts, or SAC's checkpoints as in CPL's paper."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import gymnasium
import numpy as np

from data_cards.base.console import notice
from data_cards.base.seeds import derive_seed
from data_cards.format.records import Episode, Floats
from data_cards.store.reader import Dataset
from data_cards.store.writer import DatasetWriter
from datagen.metaworld.behavior import BiasedExpert
from datagen.metaworld.env import MetaWorldEnv, shared_env, succeeds
from datagen.metaworld.rollout import MetaWorldRecorder
from datagen.metaworld.settings import DEFAULT_NOISE, SUCCESS_TARGETS, MetaWorldSettings
from datagen.metaworld.tasks import MAX_REWARD
from datagen.policies import BehaviorPolicy, Distribution, Draws, Env
from datagen.recipes import episode_seed
from datagen.workers import Job, Pool, ThisWorker

TOLERANCE = 0.06
_MOST_EPISODES = 250
_FIELDS = 4
_PROBES_PER_FIELD = 9
_MOST_KEPT = 4000
"""Episodes that wait in memory for their shards, at about 70 kB each."""


@dataclass(frozen=True)
class Goal:
    """A behaviour policy that is wanted."""

    task: str
    name: str
    noise: float
    success: float
    seeds: tuple[int, ...]
    """Those of the episodes to be stored, so that what is measured here is what the dataset gets."""

    def is_met(self, rate: float) -> bool:
        return abs(rate - self.success) <= max(TOLERANCE, 0.5 / len(self.seeds))

    def measure(
        self, policy: BehaviorPolicy, settings: MetaWorldSettings, pool: Pool, *, record: bool = False
    ) -> tuple[float, list[Episode]]:
        """Success over the seeds, or over the first few where those already put it outside the tolerance.

        Results are counted in the order of the seeds, so the rate does not depend on the number of workers.
        With ``record``, episodes are also recorded for the dataset, but only while the rate so far meets the goal.
        The others stop at success and keep nothing, which is quicker, and most probes miss the goal.
        """
        finished: dict[int, bool] = {}
        episodes, count, wins, missed = [], 0, 0, False

        def jobs() -> Iterator[Job[tuple[int, bool, Episode | None]]]:
            for seed in itertools.takewhile(lambda _: not missed, self.seeds):
                promising = record and count > 0 and self.is_met(wins / count)
                yield Job(f"the calibration of {self.name}", _play, (settings, self.task, policy, seed, promising))

        for _, (seed, won, episode) in pool.run(jobs()):
            finished[seed] = won
            if episode:
                episodes.append(episode)
            while not missed and count < len(self.seeds) and self.seeds[count] in finished:
                count, wins = count + 1, wins + finished[self.seeds[count]]
                standard_error = math.sqrt(self.success * (1 - self.success) / count)
                missed = count >= 8 and abs(wins / count - self.success) > TOLERANCE + 1.5 * standard_error
        return wins / count, episodes


def _play(
    settings: MetaWorldSettings, task: str, policy: BehaviorPolicy, seed: int, record: bool
) -> tuple[int, bool, Episode | None]:
    env = shared_env(task, settings.disturbance)
    if record:
        episode = MetaWorldRecorder(env, seed).record(policy, settings.episode_length)
        return seed, bool(episode.success), episode
    return seed, succeeds(env, Draws(policy, task, env, seed), seed, settings.episode_length), None


Found = tuple[BehaviorPolicy, float]
"""A policy and its success rate."""


def calibrated_policies(
    settings: MetaWorldSettings, writer: DatasetWriter, pool: Pool, growing: Dataset | None, kept: dict[int, Episode]
) -> list[BehaviorPolicy]:
    """The policies of a ``--behavior`` that has success targets. An interrupted command does not search again.

    Episodes that they played on the way are added to ``kept``, by seed.
    A ``growing`` dataset keeps its biased experts, since another number of episodes would calibrate other ones.
    """
    if settings.behavior not in SUCCESS_TARGETS:
        return []
    goals = list(_goals(settings))
    stored = growing.manifest.policies if growing and settings.behavior != "sac" else {}
    known = {name: {"name": name, **info.settings} for name, info in stored.items() if "bias" in info.settings}
    if due := [goal for goal in goals if known.get(goal.name, {}).get("noise") != goal.noise]:
        known |= writer.remember("calibration", lambda: _calibrate(settings, due, pool, kept))
    return [(SACCheckpoint if settings.behavior == "sac" else BiasedExpert)(**known[goal.name]) for goal in goals]


def _calibrate(settings: MetaWorldSettings, goals: list[Goal], pool: Pool, kept: dict[int, Episode]) -> dict[str, Any]:
    """The fields of the nearest policy to each goal, by its name."""
    notice(f"Calibrating {len(goals)} behaviour {'policy' if len(goals) == 1 else 'policies'}.")
    if settings.behavior == "sac":
        by_task = itertools.groupby(goals, lambda goal: goal.task)
        jobs = [Job(f"the training of SAC on {task}", sac_checkpoints, (settings, [*own])) for task, own in by_task]
        found = [each for done in pool.map(jobs) for each in done]
    else:
        found = [_biased_expert(settings, goal, pool, kept) for goal in goals]
    for (policy, rate), goal in zip(found, goals, strict=True):
        if abs(rate - goal.success) > 0.1:
            notice(f"warning: {policy.name} misses its target. The nearest success rate found was {rate:.0%}.")
    return {policy.name: asdict(policy) for policy, _ in found}


def _goals(settings: MetaWorldSettings) -> Iterator[Goal]:
    targets = SUCCESS_TARGETS[settings.behavior or ""]
    for split, task in (place for place in settings.split_tasks() if place[0] != "validation"):
        count = min(-(-settings.episode_count(split) // len(targets)), _MOST_EPISODES)
        for target, noise in zip(targets, itertools.cycle(settings.noise or [DEFAULT_NOISE])):
            name = f"{task}/success-{target * 100:.0f}"
            seeds = tuple(episode_seed(settings.seed, split, task, name, turn) for turn in range(count))
            yield Goal(task, name, noise, target, seeds)


def _biased_expert(settings: MetaWorldSettings, goal: Goal, pool: Pool, kept: dict[int, Episode]) -> Found:
    """Success need not fall steadily with the bias, so a bisection that fails starts again with another field."""
    record = not settings.values and len(kept) < _MOST_KEPT  # Values are measured as an episode is recorded.
    first_field, tried = derive_seed(settings.seed, goal.name, "field"), list[Found]()
    for field_seed in range(first_field, first_field + _FIELDS):
        low, high = 0.0, math.inf
        for _ in range(_PROBES_PER_FIELD):
            bias = max(2 * low, 0.5) if high == math.inf else (low + high) / 2
            if not 0.01 < bias < 10:
                break
            candidate = BiasedExpert(goal.name, goal.noise, bias, field_seed)
            rate, episodes = goal.measure(candidate, settings, pool, record=record)
            if goal.is_met(rate):
                kept.update({episode.seed or 0: episode for episode in episodes})
                return candidate, rate
            tried.append((candidate, rate))
            low, high = (bias, high) if rate > goal.success else (low, bias)
    return min(tried, key=lambda probe: abs(probe[1] - goal.success))


MOST_STEPS = 200_000
ROUND_STEPS = 500
"""Environment steps between two checkpoints."""
_RANDOM_STEPS = 3000
_UPDATES_PER_STEP = 0.25
_SCALE = 0.1
"""Metres. SAC sees an observation's difference from a first one, in this unit."""

Layer = tuple[list[list[float]], list[float]]
"""A weight matrix and its bias, as JSON holds them."""


@dataclass(frozen=True)
class SACCheckpoint(BehaviorPolicy):
    """SAC's deterministic action plus noise. It runs without torch."""

    noise: float
    steps: int = 0
    origin: list[float] = field(default_factory=list, repr=False)
    layers: list[Layer] = field(default_factory=list, repr=False)

    @property
    def description(self) -> str:
        return f"SAC's deterministic action after {self.steps:,} steps on the task's reward, with noise {self.noise:g}."

    def start(self, task: str, env: Env, seed: int) -> Distribution:
        origin, layers = np.array(self.origin), [(np.array(weight), np.array(bias)) for weight, bias in self.layers]

        def act(observation: Floats) -> tuple[Floats, float]:
            features = (observation - origin) / _SCALE
            for weight, bias in layers[:-1]:
                features = np.maximum(weight @ features + bias, 0)
            return np.tanh(layers[-1][0] @ features + layers[-1][1]), self.noise

        return act


def sac_checkpoints(settings: MetaWorldSettings, goals: Sequence[Goal]) -> list[Found]:
    """All are of one run of SAC."""
    env = MetaWorldEnv(goals[0].task, horizon=settings.episode_length, disturbance=settings.disturbance)
    best: dict[Goal, tuple[SACCheckpoint, float]] = {}
    for learned in _training(env, derive_seed(settings.seed, env.task, "sac")):
        rates = []
        for goal in goals:
            if goal in best and goal.is_met(best[goal][1]):
                continue
            policy = replace(learned, name=goal.name, noise=goal.noise)
            rates.append(rate := goal.measure(policy, settings, ThisWorker())[0])
            if goal not in best or abs(rate - goal.success) < abs(best[goal][1] - goal.success):
                best[goal] = policy, rate
        if all(goal.is_met(best[goal][1]) for goal in goals) or min(rates) == 1:
            break
    return [best[goal] for goal in goals]


def _training(env: MetaWorldEnv, seed: int) -> Iterator[SACCheckpoint]:
    origin = env.reset(seed=seed)[0]
    sac = new_sac(env, origin, seed)
    sac.learn(_RANDOM_STEPS)
    while sac.num_timesteps < MOST_STEPS:
        sac.learn(ROUND_STEPS, reset_num_timesteps=False)
        sac.train(round(_UPDATES_PER_STEP * ROUND_STEPS), sac.batch_size)
        yield checkpoint_of(sac, origin)


def new_sac(env: MetaWorldEnv, origin: Floats, seed: int) -> Any:
    from stable_baselines3 import SAC  # It loads torch, which no other behaviour policy needs.

    seen = gymnasium.wrappers.TransformObservation(env, lambda o: (o - origin) / _SCALE, env.observation_space)
    return SAC(
        "MlpPolicy",
        gymnasium.wrappers.TransformReward(seen, lambda reward: float(reward) / MAX_REWARD),
        learning_rate=1e-3,
        buffer_size=MOST_STEPS + ROUND_STEPS,
        learning_starts=_RANDOM_STEPS,
        gradient_steps=0,
        tau=0.01,
        ent_coef="auto_0.1",
        policy_kwargs={"net_arch": [128, 128], "optimizer_kwargs": {"fused": True}},
        seed=seed % 2**32,
        device="cpu",
    )


def checkpoint_of(sac: Any, origin: Floats) -> SACCheckpoint:
    layers = [(layer.weight.tolist(), layer.bias.tolist()) for layer in (*sac.actor.latent_pi[::2], sac.actor.mu)]
    return SACCheckpoint("", 0.0, sac.num_timesteps, origin.tolist(), layers)
