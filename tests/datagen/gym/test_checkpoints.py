"""Stable-Baselines3's checkpoints, with that library as the oracle."""

import base64
import json
import pickle
import re
import shlex
import shutil
import zipfile

import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from data_cards import PrefkitError, validate

pytestmark = pytest.mark.slow


def saved(kind, env, path, **settings):
    """An agent whose weights are shaken, so that its actions depend much on what it sees."""
    more = {"n_steps": 8, "batch_size": 8} if kind in (PPO, TRPO, MaskablePPO) else {"buffer_size": 100}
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


@pytest.mark.parametrize("kind", [SAC, TQC, CrossQ])
@torch.no_grad()
def test_sac_log_probs_are_its_own_and_its_actions_reach_the_environments_bounds(made, tmp_path, kind):
    agent = saved(kind, "Pendulum-v1", tmp_path / "sac.zip", policy_kwargs={"net_arch": [16]})
    agent.policy.set_training_mode(False)
    dataset = made("Pendulum-v1", f"sb3:{tmp_path}/sac.zip", episode_length=60)
    mean, log_std, _ = agent.actor.get_action_dist_params(steps(dataset, "observations"))
    raw = steps(dataset, "raw_actions")
    theirs = agent.actor.action_dist.proba_distribution(mean, log_std).log_prob(raw.tanh(), raw)
    np.testing.assert_allclose(steps(dataset, "log_probs"), theirs, atol=1e-4, rtol=0)
    np.testing.assert_allclose(steps(dataset, "actions"), agent.policy.unscale_action(raw.tanh().numpy()), atol=1e-6)
    assert ((raw - mean) / log_std.exp()).std() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("kind", [DQN, QRDQN])
def test_deterministic_agents_act_around_their_own_choice(made, tmp_path, kind):
    agent = saved(TD3, "Pendulum-v1", tmp_path / "td3.zip")
    dataset = made("Pendulum-v1", f"sb3:{tmp_path}/td3.zip", episode_length=20)
    theirs = agent.predict(steps(dataset, "observations").numpy())[0]
    np.testing.assert_allclose(steps(dataset, "policy_means"), theirs, atol=1e-5)
    (agent := saved(kind, "CartPole-v1", tmp_path / "dqn.zip")).exploration_rate = 0.5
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
    with pytest.raises(PrefkitError, match=r"VecNormalize.*ppo\.zip,STATS\.pkl"):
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
    with pytest.raises(PrefkitError, match=rf"ppo\.zip.* --policy sb3:{tmp_path}/ppo\.zip "):
        made("CartPole-v1", f"sb3:{tmp_path}/ppo.zip")


@pytest.mark.parametrize(("kind", "env_id"), [(SAC, "Pendulum-v1"), (TD3, "Pendulum-v1"), (DQN, "CartPole-v1")])
def test_an_off_policy_checkpoint_cannot_show_its_statistics_so_they_are_asked_for(made, tmp_path, kind, env_id):
    for env in (VecNormalize(make_vec_env(env_id)), make_vec_env(env_id)):
        agent = saved(kind, env, tmp_path / "agent.zip", policy_kwargs={"net_arch": [8]}).learn(4)
        assert not np.array_equal(agent._last_obs, agent._last_original_obs)
        agent.save(tmp_path / "agent.zip")
        with pytest.raises(PrefkitError, match=r"agent\.zip,STATS\.pkl.*agent\.zip,none"):
            made(env_id, f"sb3:{tmp_path}/agent.zip")
    (policy,) = made(env_id, f"sb3:{tmp_path}/agent.zip,none", episode_length=8).manifest.policies.values()
    assert "without VecNormalize" in policy.description


def test_the_refusal_names_the_statistics_that_rl_zoo_saved(made, tmp_path):
    (run := tmp_path / "my logs/Pendulum-v1_1/Pendulum-v1").mkdir(parents=True)
    env, best = VecNormalize(make_vec_env("Pendulum-v1")), run.parent / "best_model.zip"
    agent = saved(SAC, env, best, policy_kwargs={"net_arch": [8]}).learn(20)
    agent.save(best), env.save(run / "vecnormalize.pkl")
    with pytest.raises(PrefkitError) as refusal:
        made("Pendulum-v1", f"sb3:{best}")
    (fix,) = shlex.split(re.search(r"--policy (.*), or", str(refusal.value))[1])
    dataset = made("Pendulum-v1", fix, episode_length=8)
    seen = torch.tensor(env.normalize_obs(steps(dataset, "observations").numpy()))
    theirs = agent.actor.get_action_dist_params(seen)[0].detach()
    np.testing.assert_allclose(steps(dataset, "policy_means"), theirs, atol=1e-5)


def test_weights_that_were_copied_into_a_new_agent_say_nothing_of_statistics(made, tmp_path):
    trained = saved(PPO, VecNormalize(make_vec_env("CartPole-v1")), tmp_path / "ppo.zip").learn(8)
    (new := PPO("MlpPolicy", "CartPole-v1")).set_parameters(trained.get_parameters())
    new.save(tmp_path / "ppo.zip")
    with pytest.raises(PrefkitError, match="VecNormalize"):
        made("CartPole-v1", f"sb3:{tmp_path}/ppo.zip")


@pytest.mark.parametrize(
    ("kind", "trained", "run"),
    [
        (PPO, "multi", "multi"),
        (TRPO, "binary", "binary"),
        (PPO, "plain", "shifted"),
        (MaskablePPO, "plain", "plain"),
        (MaskablePPO, "multi", "multi"),
    ],
)
@torch.no_grad()
def test_discrete_log_probs_are_the_agents_own(worlds, made, kind, trained, run, monkeypatch):
    monkeypatch.syspath_prepend(worlds.parent)
    agent = saved(kind, env := gymnasium.make("worlds:Masked-v0", actions=trained), "agent.zip")
    dataset = made("worlds:Masked-v0", "sb3:agent.zip", env_kwargs=json.dumps({"actions": run}))
    actions = steps(dataset, "actions")
    masks = [np.tile(env.unwrapped.action_masks(), (len(actions), 1))] if kind is MaskablePPO else []
    theirs = agent.policy.evaluate_actions(steps(dataset, "observations"), actions.squeeze(1), *masks)[1]
    np.testing.assert_allclose(steps(dataset, "log_probs"), theirs, atol=1e-5)
    assert (0 in actions[:, 0]) == (kind is not MaskablePPO)
    assert validate(dataset) == []


class Contrary(ActorCriticPolicy):
    def _predict(self, observation, deterministic=False):
        return 1 - super()._predict(observation, deterministic)


def test_an_agent_that_would_act_otherwise_here_is_refused(worlds, made, monkeypatch):
    monkeypatch.syspath_prepend(worlds.parent)
    for cause, env_id, actions, agent in [
        ("RecurrentActorCriticPolicy", "CartPole-v1", None, RecurrentPPO("MlpLstmPolicy", "CartPole-v1")),
        ("ARSPolicy", "CartPole-v1", None, ARS("MlpPolicy", "CartPole-v1")),
        ("Contrary", "CartPole-v1", None, PPO(Contrary, "CartPole-v1")),
        ("action_masks", "CartPole-v1", None, MaskablePPO("MlpPolicy", "CartPole-v1")),
        ("start", "worlds:Echo-v0", "shifted", PPO("MlpPolicy", gymnasium.make("worlds:Echo-v0", actions="shifted"))),
    ]:
        agent.save("agent.zip")
        with pytest.raises(PrefkitError, match=cause):
            made(env_id, "sb3:agent.zip", env_kwargs=json.dumps({"actions": actions} if actions else {}))


@pytest.mark.parametrize("kind", [PPO, SAC])
@torch.no_grad()
def test_gsde_keeps_its_noise_for_as_long_as_in_training(made, tmp_path, kind):
    more = {"train_freq": 8} if kind is SAC else {}
    layers = {"policy_kwargs": {"net_arch": [2], "activation_fn": torch.nn.Tanh, "log_std_init": 0}}
    agent = saved(kind, "Pendulum-v1", tmp_path / "agent.zip", use_sde=True, sde_sample_freq=4, **more | layers)
    dataset = made("Pendulum-v1", f"sb3:{tmp_path}/agent.zip", episode_length=200)
    seen, noise = steps(dataset, "observations"), steps(dataset, "raw_actions") - steps(dataset, "policy_means")
    features = (agent.actor.latent_pi if kind is SAC else agent.policy.mlp_extractor.policy_net)(seen)

    def misfit(period):
        x, y = features.view(-1, period, 2).double(), noise.view(-1, period, 1).double()
        return (x @ torch.linalg.lstsq(x, y).solution - y).abs().max()

    assert misfit(4) < 1e-4 < 0.1 < misfit(8)
    assert (noise / steps(dataset, "policy_stds")).std() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("order", ["stack", "normalise stack", "stack normalise"])
def test_a_stack_of_frames_is_seen_as_in_training(worlds, made, order):
    env = make_vec_env("Pendulum-v1")
    for word in order.split():
        env = VecFrameStack(env, 3) if word == "stack" else VecNormalize(env)
    agent = saved(PPO, env, "agent.zip").learn(8)
    agent.save("agent.zip")
    if normaliser := agent.get_vec_normalize_env():
        normaliser.training = False
        normaliser.save("stats.pkl")
    policy = "sb3:agent.zip,stats.pkl" if normaliser else "sb3:agent.zip"
    episode = made("worlds:Stacked-v0", policy, episode_length=6).episodes()[0]
    env.seed(episode.seed)
    seen = env.reset()
    for mean, action in zip(episode.policy_means, episode.actions, strict=True):
        np.testing.assert_allclose(mean, agent.predict(seen, deterministic=True)[0][0], atol=1e-4)
        seen = env.step(action[None])[0]


def as_pickled_by(value, old, new):
    """With other names for its modules. A pickle gives the length of each name, and may do without its frame."""
    content = pickle.dumps(value, 5)
    content = content[:2] + content[11:]
    for name in set(re.findall(rb"\x8c.(" + re.escape(old) + rb"[a-z_.]*)", content, re.DOTALL)):
        other = name.replace(old, new)
        content = content.replace(bytes([0x8C, len(name)]) + name, bytes([0x8C, len(other)]) + other)
    return content


@pytest.mark.parametrize(("old", "new"), [(b"numpy.core", b"numpy._core"), (b"gymnasium.spaces", b"gym.spaces")])
def test_a_checkpoint_from_numpy_2_or_the_old_gym_acts_the_same(made, tmp_path, old, new):
    agent = saved(PPO, "CartPole-v1", tmp_path / "ours.zip")
    largest = np.nan_to_num(agent.observation_space.high)  # The old CartPole's bounds.
    with zipfile.ZipFile(tmp_path / "ours.zip") as ours, zipfile.ZipFile(tmp_path / "theirs.zip", "w") as theirs:
        data = json.loads(ours.read("data"))
        for key, space in (
            ("observation_space", gymnasium.spaces.Box(-largest, largest)),
            ("action_space", agent.action_space),
        ):
            data[key] = {":serialized:": base64.b64encode(as_pickled_by(space, old, new)).decode()}
        for name in ours.namelist():
            theirs.writestr(name, json.dumps(data) if name == "data" else ours.read(name))
    dataset = made("CartPole-v1", f"sb3:{tmp_path}/theirs.zip")
    expected = agent.policy.evaluate_actions(steps(dataset, "observations"), steps(dataset, "actions")[:, 0])[1]
    np.testing.assert_allclose(steps(dataset, "log_probs"), expected.detach(), atol=1e-5)


def test_a_dataset_is_the_same_wherever_its_checkpoints_lie(made, tmp_path):
    for run, rate in (("one", 0.1), ("two", 0.2)):
        saved(PPO, "CartPole-v1", tmp_path / f"alice/{run}/best_model.zip", learning_rate=rate)
    saved(PPO, "CartPole-v1", tmp_path / "alice/last.zip")
    shutil.copytree(tmp_path / "alice", tmp_path / "bob")

    def of(user, out):
        files = ("one/best_model.zip", "two/best_model.zip", "last.zip")
        return made("CartPole-v1", *(f"sb3:{tmp_path}/{user}/{file}" for file in files), out=out)

    dataset = of("alice", "a")
    assert dataset.manifest == of("bob", "b").manifest == of("bob", "a").manifest
    names = {episode.policy for episode in dataset.episodes()}
    assert len(names) == 3
    assert all(re.fullmatch(r"sb3:(last|best_model-\w{8})\.zip", name) for name in names)
    assert not [path for path in dataset.root.rglob("*") if path.is_file() and b"alice" in path.read_bytes()]
