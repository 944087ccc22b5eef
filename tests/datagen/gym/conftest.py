"""A user's module of environments and policies."""

import sys
import textwrap

import gymnasium
import pytest

WORLDS = """
import copy
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Walk(gymnasium.Env):
    '''It ends on reaching 1. Its spaces are nested, and not in order of name.'''

    def __init__(self, seeded=True, observations=None, actions=None, pace=0.2):
        self.seeded, self.pace = seeded, pace
        parts = [("where", spaces.Box(-9, 9, (1, 1), np.float64)), ("lane", spaces.Discrete(3))]
        self.observation_space = ODD[observations] if observations else spaces.Dict(parts)
        self.action_space = ODD[actions] if actions else spaces.Dict(push=spaces.Box(0, 2, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random if self.seeded else np.random.default_rng()
        self.state = {"where": rng.uniform(-1, 0, (1, 1)), "lane": int(rng.integers(3))}
        return copy.deepcopy(self.state), {}

    def step(self, action):
        self.state["where"] += self.pace * action["push"]
        there, cost = bool(self.state["where"] >= 1), -0.01 * float(action["push"][0])
        return copy.deepcopy(self.state), cost + there - 0.1, there, False, {"is_success": there, "reward_ctrl": cost}


ODD = {
    "text": spaces.Text(3),
    "image": spaces.Dict(depth=spaces.Box(0, np.inf, (1001, 1000, 1))),
    "wide": spaces.MultiDiscrete([4000, 4000]),
}
ACTIONS = {
    "multi": spaces.MultiDiscrete([3, 2]),
    "binary": spaces.MultiBinary(3),
    "plain": spaces.Discrete(3),
    "shifted": spaces.Discrete(3, start=-1),
    "parts": spaces.Tuple([spaces.MultiDiscrete([3, 2], start=[5, -1]), spaces.Dict(on=spaces.MultiBinary([1, 1]))]),
    "counts": spaces.Box(-1, 1, (2,), np.int32),
    "mixed": spaces.Dict([("move", spaces.Box(-1, 1, (2,))), ("grip", spaces.Discrete(3, start=1))]),
}


def numbers(action):
    if isinstance(action, dict | tuple):
        return np.concatenate([numbers(part) for part in (action.values() if isinstance(action, dict) else action)])
    return np.ravel(action)


class Echo(gymnasium.Env):
    '''It shows the action that it was last given, and then a random number.'''

    def __init__(self, actions="plain", file=None):
        self.action_space, self.pay = ACTIONS[actions], float(Path(file).read_text()) if file else 1
        self.observation_space = spaces.Box(-9, 9, (len(numbers(self.action_space.sample())) + 1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(self.observation_space.shape, np.float32), {}

    def step(self, action):
        assert action in self.action_space
        seen = np.append(numbers(action), self.np_random.random()).astype(np.float32)
        return seen, self.pay * float(seen[-1]), False, False, {}


class Masked(Echo):
    def action_masks(self):
        return np.array([False, True, True, True, True])[: spaces.flatdim(self.action_space)]


def stacked():
    stack = gymnasium.wrappers.FrameStackObservation(gymnasium.make("Pendulum-v1"), 3)
    return gymnasium.wrappers.FlattenObservation(stack)


def by_part(observation):
    return [0.2, 0.3, 0.5], [0.9, 0.1]


gymnasium.register("Echo-v0", Echo, max_episode_steps=20)
gymnasium.register("Masked-v0", Masked, max_episode_steps=20)
gymnasium.register("Stacked-v0", stacked)
gymnasium.register("Walk-v0", Walk, max_episode_steps=12)


def by_lane(observation):
    return np.array([0.5 + observation["lane"] / 2]), 0.3


def lean(observation):
    right = 0.9 if observation[2] + observation[3] > 0 else 0.1
    return [1 - right, right]
"""


@pytest.fixture
def worlds(tmp_path, monkeypatch):
    (path := tmp_path / "worlds.py").write_text(textwrap.dedent(WORLDS))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield path
    sys.modules.pop("worlds", None)
    for name in ("Walk", "Echo", "Masked", "Stacked"):
        gymnasium.registry.pop(f"{name}-v0", None)


@pytest.fixture
def made(tmp_path, monkeypatch):
    """Generates a small dataset in this process, which has loaded torch already."""
    from datagen import GymSettings, generate_gym
    from datagen.workers import ThisWorker

    monkeypatch.setattr("datagen.generate.choose_pool", lambda *_: ThisWorker())
    monkeypatch.setattr("data_cards.card.body.add_pictures", lambda draft, facts: {})

    def make(env_id, *policies, out="data", **settings):
        sizes = {"episodes": 4, "eval_episodes": 2, "pairs": 5, "eval_pairs": 1, "segment_length": 4}
        return generate_gym(GymSettings(env_id=env_id, policy=list(policies), **sizes | settings), tmp_path / out)

    return make
