"""Actions that are several choices at once."""

import os
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import datagen
import trainer
from data_cards import ActionSpace, Episode, Facts, Pair, PrefkitError, TaskInfo, write_dataset

pytestmark = pytest.mark.slow

SIZES = [3, 2]
WORTH = [np.array([0.0, 1.0, -1.0]), np.array([0.9, 0.0])]
"""Of each part's choices, counted on from the state. No line through the first part's numbers fits."""
SEEN = np.eye(3)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The best action in state s is (s + 1, s) modulo the sizes, and the commonest first part is s."""
    rng, episodes = np.random.default_rng(0), []
    chances = np.array([0.47, 0.33, 0.2]), np.array([0.5, 0.5])
    for seed in range(400):
        state, shifts = rng.integers(3), [rng.choice(len(p), p=p) for p in chances]
        arrays = {
            "observations": SEEN[[state, state]],
            "actions": (state + np.array([shifts])) % SIZES,
            "rewards": np.array([WORTH[0][shifts[0]] + WORTH[1][shifts[1]]]),
            "log_probs": np.log([chances[0][shifts[0]] * chances[1][shifts[1]]]),
        }
        episodes.append(Episode(task="play", policy="p", seed=seed, **arrays))
    pairs = []
    for step in (1, 2, 3):
        for a, b in zip(episodes, episodes[step:], strict=False):
            sides = {"episode_a": a.episode_id, "start_a": 0, "episode_b": b.episode_id, "start_b": 0, "length": 1}
            label = float(1 / (1 + np.exp(2 * (b.rewards[0] - a.rewards[0]))))
            pairs.append(Pair(task="play", instruction="win", **sides, label=label, annotator="t"))
    facts = Facts(action_space=ActionSpace(kind="multi_discrete", sizes=SIZES), log_prob_kind="categorical")
    return write_dataset(tmp_path_factory.mktemp("multi") / "data", {"train": episodes}, pairs, facts=facts).root


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("SFT", {}),
        ("CPL", {"objective": "centred"}),
        ("PPL", {"objective": "published"}),
        ("PIQL", {"reward_steps": 150, "temperature": 0.02}),
    ],
)
def test_a_policy_finds_the_best_choice_of_each_part(data, tmp_path, method, settings):
    sizes = {"cloning_steps": 150, "hidden_size": 16, "steps": 300, "learning_rate": 5e-3}
    run = trainer.train(getattr(trainer, f"{method}Settings")(data=data, **sizes, **settings), tmp_path / "run")
    policy = trainer.load_policy(run)
    assert policy(SEEN).tolist() == [[1, 0], [2, 1], [0, 0]]
    assert policy(SEEN[0]).tolist() == [1, 0]
    logits = policy.network()(torch.tensor(SEEN)).detach().split(SIZES, -1)
    expected = torch.cat([torch.distributions.Categorical(logits=part).probs for part in logits], -1)
    np.testing.assert_allclose(policy.probabilities(SEEN), expected, atol=1e-5)


def test_a_reward_model_recovers_the_worth_of_each_choice(data, tmp_path):
    run = trainer.train(trainer.BTSettings(data=data, steps=400, hidden_size=32), tmp_path / "run")
    model, actions = trainer.load_reward(run), np.array([(a, b) for a in range(3) for b in range(2)])
    rewards, true = model.rewards(SEEN[[0] * 6], actions, "play"), 2 * np.add.outer(*WORTH).ravel()
    np.testing.assert_allclose(rewards - rewards.mean(), true - true.mean(), atol=0.2)
    batched = model(torch.tensor(SEEN[[0] * 6]).view(2, 3, 3), torch.tensor(actions).view(2, 3, 2), "play")
    np.testing.assert_allclose(batched.detach().flatten(), rewards, atol=1e-4)
    for wrong in ([0, 2], [0.5, 0]):
        with pytest.raises(PrefkitError, match="whole number"):
            model.rewards(SEEN[:1], np.array([wrong]), "play")


class Panel(gymnasium.Env):
    """It shows one of three states, and pays for choosing (state - 1, on)."""

    observation_space = spaces.Dict(state=spaces.Discrete(3))
    action_space = spaces.Dict([("switch", spaces.MultiBinary(1)), ("dial", spaces.Discrete(3, start=-1))])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(3))
        return {"state": self.state}, {}

    def step(self, action):
        assert action in self.action_space
        reward = float(action["dial"] == self.state - 1) + float(action["switch"][0])
        return self.reset()[0], reward, False, False, {}


def test_an_environment_with_actions_in_parts_is_learned_and_measured(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.syspath_prepend(Path(__file__).parent)
    sizes = {"episodes": 40, "eval_episodes": 2, "pairs": 600, "eval_pairs": 2, "segment_length": 1}
    settings = datagen.GymSettings(env_id="test_multi_discrete:Panel-v0", **sizes)
    dataset = datagen.generate_gym(settings, tmp_path / "data", workers=1)
    small = {"data": dataset.root, "steps": 300, "hidden_size": 16}
    run = trainer.train(
        trainer.SFTSettings(**small, cloning_steps=50, eval_episodes=2, learning_rate=0.01), tmp_path / "p"
    )
    assert run.metrics["return"] == {"panel": 2 * 8}

    env = trainer.LearnedReward(Panel(), trainer.train(trainer.BTSettings(**small), tmp_path / "r"), "panel")
    earned = {0: [], 1: [], 2: []}
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(40):
        _, learned, _, _, info = env.step(env.action_space.sample())
        earned[info["true_reward"]].append(learned)
    assert max(earned[0]) < min(earned[1]) and max(earned[1]) < min(earned[2])


def test_the_wrapper_reads_choices_as_an_import_stores_them(tmp_path):
    rng = np.random.default_rng(0)
    arrays = ({"observations": rng.integers(3, size=(9, 1)), "actions": rng.integers(SIZES, size=(8, 2))} for _ in "ab")
    a, b = (Episode(task="play", policy="p", **each) for each in arrays)
    sides = {"episode_a": a.episode_id, "start_a": 0, "episode_b": b.episode_id, "start_b": 0, "length": 8}
    info = TaskInfo(instruction="win", observation_fields=["state_0"], action_fields=["dial_0", "switch_0"])
    pair = Pair(task="play", instruction="win", **sides, label=1, annotator="t")
    facts = Facts(action_space=ActionSpace(kind="multi_discrete", sizes=SIZES))
    data = write_dataset(tmp_path / "data", {"train": [a, b]}, [pair], tasks={"play": info}, facts=facts)
    model = trainer.load_reward(trainer.train(trainer.BTSettings(data=data.root, steps=3), tmp_path / "run"))
    env = trainer.LearnedReward(Panel(), model, "play", discount=0)
    for seed in range(6):
        expected = model.rewards([[env.reset(seed=seed)[0]["state"]]], [[0, 1]], "play")[0]
        assert env.step({"dial": -1, "switch": np.ones(1, np.int8)})[1] == pytest.approx(expected, abs=1e-6)
    other = Panel()
    other.action_space = spaces.MultiDiscrete([2, 3])
    with pytest.raises(PrefkitError, match="MultiDiscrete"):
        trainer.LearnedReward(other, model, "play")


if __name__ == "test_multi_discrete":  # As the id of the environment imports it.
    gymnasium.register("Panel-v0", Panel, max_episode_steps=8)
