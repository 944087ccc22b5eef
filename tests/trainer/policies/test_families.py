"""Discrete and squashed actions, unequal lengths, and episodes that terminate."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import AffineTransform, Normal, TanhTransform, TransformedDistribution

import trainer
from data_cards import ActionSpace, Episode, Facts, Pair, PrefkitError, write_dataset
from trainer.core.steps import PairSampler
from trainer.policies.actors import MLPActor, PolicySpec
from trainer.policies.experience import Experience
from trainer.policies.rewards import scaled_rewards

CPU = torch.device("cpu")
SMALL = {"cloning_steps": 150, "hidden_size": 16, "device": "cpu"}


@pytest.fixture(autouse=True)
def short_card(monkeypatch):
    monkeypatch.setattr("data_cards.card.body.add_pictures", lambda draft, facts: {})


def whole(a, b, label):
    sides = {"episode_a": a.episode_id, "start_a": 0, "episode_b": b.episode_id, "start_b": 0}
    return Pair(task="play", instruction="win", **sides, length=len(a), length_b=len(b), label=label, annotator="t")


def discrete(folder, episodes, pairs):
    facts = Facts(action_space=ActionSpace(kind="discrete", n=3), log_prob_kind="categorical")
    return write_dataset(folder, {"train": episodes}, pairs, tasks={"play": "win"}, facts=facts).root


def test_the_categorical_is_torchs():
    actor = MLPActor(
        PolicySpec(tasks=[], observation_fields=["x"], action_fields=["u"], discrete_actions=4, hidden_size=8)
    )
    inputs, actions = {"state": torch.linspace(-9, 9, 9).view(9, 1, 1)}, torch.arange(9)[:, None] % 4
    theirs = torch.distributions.Categorical(logits=(logits := actor.act(inputs)))
    torch.testing.assert_close(actor.log_prob(inputs, torch.eye(4)[actions], None), theirs.log_prob(actions)[:, 0])
    torch.testing.assert_close(actor.expected(logits), theirs.probs)


def test_a_squashed_log_prob_becomes_the_density_of_the_stored_action():
    normal, raw = Normal(torch.zeros(5, 2), 0.7), torch.linspace(-1.5, 1.5, 10).view(5, 2)
    scaling = AffineTransform(torch.tensor([0.0, 50]), torch.tensor([2.0, 50]))
    stored = TransformedDistribution(normal, TanhTransform()).log_prob(raw.tanh()).sum(1)
    arrays = {"actions": scaling(raw.tanh()).numpy(), "raw_actions": raw.numpy(), "log_probs": stored.numpy()}
    episode = Episode(task="play", policy="sac", observations=np.zeros((5, 1)), **arrays)
    facts = Facts(action_space=ActionSpace(kind="box", low=[-2, 0], high=[2, 100]), squashed_policies=["sac"])
    experience = Experience([episode], CPU, facts=facts)
    theirs = TransformedDistribution(normal, [TanhTransform(), scaling]).log_prob(experience.samples).sum(1)
    torch.testing.assert_close(experience.log_probs(), theirs, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("SFT", {}),
        ("CPL", {}),
        ("PPL", {"objective": "centred"}),
        ("PPL", {"objective": "published", "policy_labels": "estimated"}),
        ("Improve", {"rounds": 2, "critic_steps": 60, "reward_steps": 100}),
        ("PIQL", {"reward_steps": 150, "temperature": 0.05}),
    ],
)
def test_every_method_finds_the_best_discrete_action_which_cloning_does_not(tmp_path, method, settings):
    """The best is the one that the observation names, and the commonest is the next."""
    rng, episodes = np.random.default_rng(0), []
    for seed in range(300):
        seen = rng.integers(3, size=rng.integers(1, 3))
        shift = rng.choice(3, len(seen), p=(chances := np.array([0.33, 0.47, 0.2])))
        arrays = {"actions": ((seen + shift) % 3)[:, None], "rewards": 1.0 * (shift == 0)}
        arrays |= {"observations": np.eye(3)[[*seen, 0]], "log_probs": np.log(chances[shift])}
        episodes.append(Episode(task="play", policy="p", seed=seed, **arrays))
    sides = zip(episodes * 2, [*episodes[1:], episodes[0], *episodes[2:], *episodes[:2]], strict=True)
    pairs = [whole(a, b, (np.sign(a.rewards.mean() - b.rewards.mean()) + 1) / 2) for a, b in sides]
    given = getattr(trainer, f"{method}Settings")(data=discrete(tmp_path / "d", episodes, pairs), **SMALL, **settings)
    run = trainer.train(given.model_copy(update={"steps": 300, "learning_rate": 5e-3}), tmp_path / "run")
    assert trainer.load_policy(run)(np.eye(3)).tolist() == [0, 1, 2]
    assert trainer.load_policy(run, clone=True)(np.eye(3)).tolist() == [1, 2, 0]
    with pytest.raises(PrefkitError, match="Call probabilities"):
        trainer.load_policy(run).gaussian(np.eye(3))


def test_length_weighs_nothing_unless_it_is_summed():
    a, b = (Episode(task="play", policy="p", observations=np.zeros((n, 1)), actions=np.zeros((n, 1))) for n in (2, 6))
    steps = Experience([a, b], CPU).steps
    for summed, totals in ((False, [4, 4]), (True, [2, 6])):
        _, weights, _ = PairSampler([whole(a, b, 1)], steps, dense=False, summed=summed).draw(1)
        assert weights.sum(-1)[0].tolist() == pytest.approx(totals)


@given(st.floats(-50, 50), st.floats(0.1, 9), st.floats(0, 0.99))
def test_iql_sees_the_same_rewards_whatever_their_offset_and_scale(offset, scale, discount):
    rewards, ends = torch.tensor([0.3, -1, 2, 0.5, 1, -2, 3], dtype=torch.float64), torch.tensor([1, 4])
    plain, moved = (scaled_rewards(r[:5], ends, r[5:], discount) for r in (rewards, scale * rewards + offset))
    torch.testing.assert_close(moved, plain, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("living", "best"), [(1, [0, 1]), (-1, [2])])
def test_iql_lives_or_dies_by_the_sign_of_a_known_reward(tmp_path, living, best):
    """Every step earns the same, and action 2 ends the episode."""
    rng, episodes = np.random.default_rng(0), []
    for seed in range(100):
        actions = np.array([*rng.integers(2, size=rng.geometric(0.4) - 1), 2])[:, None]
        arrays = {"observations": np.zeros((len(actions) + 1, 1)), "rewards": np.full(len(actions), living)}
        episodes.append(Episode(task="play", policy="p", seed=seed, actions=actions, terminated=True, **arrays))
    data = discrete(tmp_path / "d", episodes, [])
    settings = trainer.PIQLSettings(data=data, reward="true", steps=400, discount=0.9, learning_rate=5e-3, **SMALL)
    run = trainer.train(settings, tmp_path / "run")
    ours, plain = (trainer.load_policy(run, clone=c).probabilities(np.zeros(1))[best].sum() for c in (False, True))
    assert ours > plain + 0.08


def test_iql_backs_up_from_the_next_observation_of_the_same_episode(robot, learner_of):
    episodes = (dataset := robot.write()).episodes()[:3]
    (phase,) = trainer.PIQLSettings(reward="true", batch_size=2000).phases(learner_of(episodes), dataset)
    states, *_, following = phase.draw()
    true = {(float(e.observations[t, 0]), float(e.observations[t + 1, 0])) for e in episodes for t in range(len(e))}
    assert set(zip(states[:, 0, 0].tolist(), following[:, 0].tolist(), strict=True)) == true
