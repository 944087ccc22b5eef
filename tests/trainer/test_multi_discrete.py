"""Actions that are several choices at once."""

import numpy as np
import pytest
import torch

import trainer
from data_cards import ActionSpace, Episode, Facts, Pair, PrefkitError, write_dataset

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
        ("CPL", {}),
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
