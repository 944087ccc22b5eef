"""Stable-Baselines3's checkpoints, with that library as the oracle."""

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from data_cards import PrefkitError, validate


def saved(kind, env, path, **settings):
    """An agent whose weights are shaken, so that its actions depend much on what it sees."""
    more = {"n_steps": 8, "batch_size": 8} if kind is PPO else {"buffer_size": 100}
    agent = kind("MlpPolicy", env, seed=0, device="cpu", **more | settings)
    with torch.no_grad():
        for weight in agent.policy.parameters():
            weight.add_(0.03 * torch.randn_like(weight))
    agent.save(path)
    return agent


def steps(dataset, column):
    return torch.tensor(np.concatenate([getattr(e, column)[: len(e)] for e in dataset.episodes()]))


@pytest.mark.parametrize(
    ("env_id", "kind", "settings"),
    [
        ("Pendulum-v1", "gaussian", {}),
        ("Pendulum-v1", "gaussian", {"use_sde": True}),
        ("CartPole-v1", "categorical", {}),
    ],
)
@torch.no_grad()
def test_ppo_log_probs_are_its_own(made, tmp_path, env_id, kind, settings):
    agent = saved(PPO, env_id, tmp_path / "ppo.zip", **settings)
    dataset = made(env_id, f"sb3:{tmp_path}/ppo", episode_length=40)
    actions = steps(dataset, "raw_actions") if kind == "gaussian" else steps(dataset, "actions")[:, 0]
    _, theirs, _ = agent.policy.evaluate_actions(steps(dataset, "observations"), actions)
    np.testing.assert_allclose(steps(dataset, "log_probs"), theirs, atol=1e-4, rtol=0)
    assert theirs.std() > 0.01
    assert (dataset.manifest.facts.log_prob_kind, validate(dataset)) == (kind, [])


@torch.no_grad()
def test_sac_log_probs_are_its_own_and_its_actions_reach_the_environments_bounds(made, tmp_path):
    agent = saved(SAC, "Pendulum-v1", tmp_path / "sac.zip")
    dataset = made("Pendulum-v1", f"sb3:{tmp_path}/sac.zip", episode_length=60)
    mean, log_std, _ = agent.actor.get_action_dist_params(steps(dataset, "observations"))
    raw = steps(dataset, "raw_actions")
    theirs = agent.actor.action_dist.proba_distribution(mean, log_std).log_prob(raw.tanh(), raw)
    np.testing.assert_allclose(steps(dataset, "log_probs"), theirs, atol=1e-4, rtol=0)
    np.testing.assert_allclose(steps(dataset, "actions"), agent.policy.unscale_action(raw.tanh().numpy()), atol=1e-6)
    assert ((raw - mean) / log_std.exp()).std() == pytest.approx(1, abs=0.15)


def test_deterministic_agents_act_around_their_own_choice(made, tmp_path):
    agent = saved(TD3, "Pendulum-v1", tmp_path / "td3.zip")
    dataset = made("Pendulum-v1", f"sb3:{tmp_path}/td3.zip", episode_length=20)
    theirs = agent.predict(steps(dataset, "observations").numpy())[0]
    np.testing.assert_allclose(steps(dataset, "policy_means"), theirs, atol=1e-5)
    (agent := saved(DQN, "CartPole-v1", tmp_path / "dqn.zip")).exploration_rate = 0.5
    agent.save(tmp_path / "dqn.zip")
    dataset = made("CartPole-v1", f"sb3:{tmp_path}/dqn.zip", out="other")
    best = agent.predict(steps(dataset, "observations").numpy(), deterministic=True)[0]
    expected = np.where(steps(dataset, "actions")[:, 0].numpy() == best, 0.75, 0.25)
    np.testing.assert_allclose(steps(dataset, "log_probs").exp(), expected, rtol=1e-6)
    assert len(set(expected)) == 2


def test_statistics_are_applied_and_never_silently_left_out(made, tmp_path):
    normalised = VecNormalize(make_vec_env("Pendulum-v1"))
    agent = saved(PPO, normalised, tmp_path / "ppo.zip").learn(16)
    agent.save(tmp_path / "ppo.zip")
    normalised.save(tmp_path / "stats.pkl")
    with pytest.raises(PrefkitError, match=r"trained with VecNormalize.*ppo\.zip,STATS\.pkl"):
        made("Pendulum-v1", f"sb3:{tmp_path}/ppo.zip")
    dataset = made("Pendulum-v1", f"sb3:{tmp_path}/ppo.zip,{tmp_path}/stats.pkl", episode_length=20)
    seen, means = steps(dataset, "observations").numpy(), steps(dataset, "policy_means")
    np.testing.assert_allclose(means, agent.predict(normalised.normalize_obs(seen), deterministic=True)[0], atol=1e-5)
    assert not np.allclose(means, agent.predict(seen, deterministic=True)[0], atol=1e-3)
    saved(SAC, normalised, tmp_path / "sac_9_steps.zip")
    normalised.save(tmp_path / "sac_vecnormalize_9_steps.pkl")
    with pytest.raises(PrefkitError, match=r"sac_9_steps\.zip,.*sac_vecnormalize_9_steps\.pkl"):
        made("Pendulum-v1", f"sb3:{tmp_path}/sac_9_steps.zip", out="other")


def test_each_policy_of_a_mix_has_its_own_kind(made, tmp_path):
    sac, ppo = (f"sb3:{tmp_path}/{name}.zip" for name in ("sac", "ppo"))
    saved(SAC, "Pendulum-v1", tmp_path / "sac.zip"), saved(PPO, "Pendulum-v1", tmp_path / "ppo.zip")
    for out, policies, kinds in (("a", [sac], ["squashed"] * 2), ("b", [sac, ppo], ["squashed", *["gaussian"] * 2])):
        dataset = made("Pendulum-v1", *policies, "random", out=out, episode_length=8)
        assert list(map(dataset.manifest.facts.distribution_of, dataset.manifest.policies)) == kinds
        assert validate(dataset) == []


def test_a_checkpoint_that_does_not_fit_is_named_before_anything_is_written(made, tmp_path):
    saved(PPO, "CartPole-v1", tmp_path / "cart.zip")
    saved(SAC, gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), -1.0, 1.0), tmp_path / "rescaled.zip")
    (tmp_path / "text.zip").write_text("no")
    for name, message in {
        "cart": "cart.zip is for another environment: its observation space",
        "rescaled": "rescaled.zip is for another environment: its action space",
        "text": "text.zip as a Stable-Baselines3 policy: it is no zip file",
        "gone": "There is no file .*gone.zip",
    }.items():
        with pytest.raises(PrefkitError, match=message):
            made("Pendulum-v1", f"sb3:{tmp_path}/{name}.zip")
    assert not (tmp_path / "data").exists()


def test_a_checkpoint_that_was_trained_on_is_not_passed_off_as_the_old_one(made, tmp_path):
    agent = saved(PPO, "CartPole-v1", tmp_path / "ppo.zip")
    made("CartPole-v1", f"sb3:{tmp_path}/ppo.zip")
    agent.learn(8).save(tmp_path / "ppo.zip")
    with pytest.raises(PrefkitError, match=r"ppo\.zip before it was edited"):
        made("CartPole-v1", f"sb3:{tmp_path}/ppo.zip")
