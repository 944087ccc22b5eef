"""Unequal lengths, soft labels and discrete actions, in a reward model."""

import numpy as np
import pytest

import trainer
from data_cards import ActionSpace, Episode, Facts, Pair, PrefkitError, write_dataset

WORTH = np.array([0.0, 0.5, -0.5])
"""Of each discrete action. No line through the actions' numbers gives it."""
DISCRETE = Facts(action_space=ActionSpace(kind="discrete", n=3))


@pytest.fixture(autouse=True)
def short_card(monkeypatch):
    monkeypatch.setattr("data_cards.card.body.add_pictures", lambda draft, facts: {})


def games(count):
    """Whole episodes, of which b is the longer, labelled with Bradley-Terry's probability."""
    rng, episodes, pairs = np.random.default_rng(0), [], []
    for seed in range(count):
        actions = [rng.integers(3, size=(steps, 1)) for steps in (rng.integers(1, 4), rng.integers(4, 20))]
        a, b = (
            Episode(
                task="play",
                policy="p",
                seed=seed,
                observations=np.zeros((len(x), 1)),
                actions=x,
                rewards=WORTH[x[:, 0]],
            )
            for x in actions
        )
        sides = {"episode_a": a.episode_id, "start_a": 0, "episode_b": b.episode_id, "start_b": 0}
        label = 1 / (1 + np.exp(b.rewards.sum() - a.rewards.sum()))
        pairs.append(
            Pair(task="play", instruction="win", **sides, length=len(a), length_b=len(b), label=label, annotator="t")
        )
        episodes += [a, b]
    return episodes, pairs


@pytest.mark.slow
def test_a_reward_model_recovers_the_worth_of_discrete_actions_from_soft_unequal_pairs(tmp_path):
    episodes, pairs = games(80)
    dataset = write_dataset(tmp_path / "data", {"train": episodes}, pairs, facts=DISCRETE)
    settings = trainer.BTSettings(
        data=str(dataset.root), steps=600, hidden_size=32, learning_rate=3e-3, segment_samples=0, lengths="sum"
    )
    model = trainer.load_reward(trainer.train(settings, tmp_path / "run"))
    np.testing.assert_allclose(model.rewards(np.zeros((3, 1)), np.arange(3)[:, None], "play"), WORTH, atol=0.05)
    totals = np.reshape([model.rewards(e.observations, e.actions, "play").sum() for e in episodes], (-1, 2))
    np.testing.assert_allclose(model.logits(dataset, pairs), totals[:, 0] - totals[:, 1], atol=1e-4)


@pytest.mark.parametrize("method", ["BT", "ReCouPLe", "SFT", "CPL", "PPL", "PIQL"])
def test_episodes_alone_are_refused_by_name(tmp_path, method):
    dataset = write_dataset(tmp_path / "d", {"train": games(2)[0]}, [], tasks={"play": "win"})
    with pytest.raises(PrefkitError, match="has episodes alone, and this needs labelled pairs"):
        trainer.train(getattr(trainer, f"{method}Settings")(data=dataset.root), tmp_path / "run")
    assert not (tmp_path / "run").exists()
