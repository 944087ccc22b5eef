"""A user's module of environments and policies."""

import sys
import textwrap

import gymnasium
import pytest

WORLDS = """
import copy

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
    "image": spaces.Dict(pixels=spaces.Box(0, 255, (8, 8, 3), np.uint8)),
    "multi": spaces.MultiDiscrete([2, 2]),
    "shifted": spaces.Discrete(3, start=-1),
}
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
    gymnasium.registry.pop("Walk-v0", None)


@pytest.fixture
def made(tmp_path, monkeypatch):
    """Generates a small dataset in this process, which has loaded torch already."""
    from datagen import GymSettings, generate_gym
    from datagen.execution.workers import ThisWorker

    monkeypatch.setattr("datagen.generate.choose_pool", lambda *_: ThisWorker())
    monkeypatch.setattr("data_cards.card.body.add_pictures", lambda draft, facts: {})

    def make(env_id, *policies, out="data", **settings):
        sizes = {"episodes": 4, "eval_episodes": 2, "pairs": 5, "eval_pairs": 1, "segment_length": 4}
        return generate_gym(GymSettings(env_id=env_id, policy=list(policies), **sizes | settings), tmp_path / out)

    return make
