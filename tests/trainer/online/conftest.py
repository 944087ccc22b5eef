"""A small simulator of a user's own, some teachers for it, and a dataset of random actions in it."""

import importlib
import sys

import pytest

import datagen
from datagen.workers import ThisWorker

WORLD = '''
import gymnasium
import numpy as np

import annotators
import datagen

SIGN, CALLS, LAST_CALL = 1, [], None


class DotEnv(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (2,))
    metadata, render_mode = {"render_modes": ["rgb_array"]}, "rgb_array"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1, 1, 2)
        return self.place, {}

    def step(self, action):
        self.place = np.clip(self.place + action / 5, -1, 1)
        distance = np.linalg.norm(self.place)
        return self.place, -SIGN * distance, False, False, {"success": (distance < 0.15) == (SIGN > 0)}

    def render(self):
        frame, (x, y) = np.zeros((64, 64, 3), np.uint8), (28 * self.place + 32).astype(int)
        frame[30:34, 30:34, 1] = frame[y - 3 : y + 3, x - 3 : x + 3] = 255
        return frame


class Dot(datagen.Simulator):
    horizon = 16

    def tasks(self):
        return {"centre": "move the dot to the middle", "again": "move the dot to the middle again"}

    def make_env(self, task):
        return DotEnv()

    def aspects(self):
        def height(segment):
            return segment.episode.observations[segment.start : segment.stop, 1].mean()

        return [annotators.Aspect("altitude", height, ["it is higher"], ["it is lower"])]


def nearer(a, b, rng):
    """It goes by what it sees, and fails after LAST_CALL answers."""
    if len(CALLS) == LAST_CALL:
        raise ConnectionError("the judge is away")
    CALLS.append((a.span, b.span))
    one, other = (np.linalg.norm(s.episode.observations[s.start + 1 : s.stop + 1], axis=1).sum() for s in (a, b))
    return float(one < other)


def nostalgic(a, b, rng):
    """Nothing beats the second round's policy."""
    ours = [each.episode.policy.endswith("-002") for each in (a, b)]
    return float(ours[0]) if ours[0] != ours[1] else nearer(a, b, rng)


def silent(a, b, rng):
    return None
'''


@pytest.fixture
def world(tmp_path, monkeypatch):
    """The module ``world``. Rollouts stay in this process, which saves starting a worker."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(ThisWorker, "exists", lambda: True)
    monkeypatch.setattr("datagen.generate.choose_pool", lambda *arguments: ThisWorker())
    monkeypatch.setattr("data_cards.card.plots.png", lambda figure: b"")
    (tmp_path / "world.py").write_text(WORLD)
    yield importlib.import_module("world")
    sys.modules.pop("world")


@pytest.fixture
def simulate(world):
    def make(out="data/dot", tasks="centre"):
        sizes = {"episodes": 40, "eval_episodes": 2, "pairs": 30, "eval_pairs": 2, "segment_length": 4}
        return datagen.simulate(datagen.SimulateSettings(simulator="world:Dot", tasks=tasks, **sizes), out)

    return make
