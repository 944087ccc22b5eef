"""Our rollouts against plain Meta-World environments, set up here without any prefkit code."""

import mujoco
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from metaworld.env_dict import ALL_V3_ENVIRONMENTS
from metaworld.policies import ENV_POLICY_MAP
from metaworld.utils import reward_utils
from scipy import stats

from data_cards import PrefkitError
from data_cards.format.records import episode_problems
from data_cards.store.validation import STALE_RESET_TASKS
from datagen import MetaWorldEnv
from datagen.metaworld import shortcuts
from datagen.metaworld.behavior import BiasedExpert, expert, mixed_policies
from datagen.metaworld.env import shared_env, succeeds
from datagen.metaworld.reward_terms import TERM_NAMES
from datagen.metaworld.rollout import MetaWorldRecorder
from datagen.metaworld.tasks import INSTRUCTIONS
from datagen.policies import Draws


def plain_env(episode):
    env = ALL_V3_ENVIRONMENTS[f"{episode.task}-v3"]()
    env._set_task_called, env.seeded_rand_vec, env._freeze_rand_vec = True, True, False
    env._partially_observable = False
    del env.sawyer_observation_space
    env.hand_init_pos = np.array(episode.attributes["hand_start"])
    env.seed(episode.attributes["layout_seed"])
    first = env.reset()[0]
    if episode.task in STALE_RESET_TASKS:
        env._freeze_rand_vec = True
        env.reset()
        mujoco.mj_kinematics(env.model, env.data)
        env._get_obs()  # The first frame is its own previous one.
        first = env._get_obs()
    return env, first


def replay(episode, steps=None):
    env, first = plain_env(episode)
    results = [env.step(action) for action in episode.actions[:steps]]
    observations = np.array([first, *(result[0] for result in results)])
    return env, observations, np.array([r[1] for r in results]), [bool(r[4]["success"]) for r in results]


def test_the_task_list_is_metaworlds():
    assert {f"{task}-v3" for task in INSTRUCTIONS} == set(ALL_V3_ENVIRONMENTS)
    assert len(INSTRUCTIONS) == 50


@pytest.mark.slow
@pytest.mark.parametrize("task", INSTRUCTIONS)
def test_every_task_replays_in_a_fresh_plain_environment(task):
    env, policy = MetaWorldEnv(task), BiasedExpert("noisy", 0.3)
    MetaWorldRecorder(env, 1).record(policy, 10)  # Nothing of an earlier episode may survive the reset.
    episode = MetaWorldRecorder(env, 2).record(policy, 70)
    plain, observations, rewards, _ = replay(episode)
    np.testing.assert_array_equal(env.sim.data.qpos, plain.data.qpos)  # To the last bit of a double.
    np.testing.assert_array_equal(env.sim.data.qvel, plain.data.qvel)
    np.testing.assert_allclose(episode.observations, observations, atol=1e-6)
    np.testing.assert_allclose(episode.rewards, rewards, atol=1e-5)
    assert episode.observations[:, -3:].any(axis=1).all(), "the goal is hidden"
    assert not list(episode_problems(episode))
    script = ENV_POLICY_MAP[f"{task}-v3"]()
    for observation in observations:
        np.testing.assert_array_equal(expert(task)(observation), script.get_action(observation.copy()).clip(-1, 1))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["stick-push", "stick-pull"])
def test_success_comes_at_the_step_at_which_a_plain_environment_sees_it(task):
    episode = MetaWorldRecorder(MetaWorldEnv(task), 1).record(BiasedExpert("expert", 0.05), 200)
    assert episode.success_step == replay(episode)[3].index(True)


@given(st.floats(-2, 2), st.floats(0, 1), st.floats(0, 1), st.sampled_from(["gaussian", "long_tail", "linear"]))
def test_the_quick_tolerance_is_metaworlds(x, upper, margin, sigmoid):
    arguments = (np.float64(round(x, 3)), (0, upper), round(margin, 3), sigmoid)
    assert shortcuts.tolerance(*arguments) == reward_utils.tolerance(*arguments)


@pytest.mark.slow
def test_stored_seed_and_actions_replay_to_the_stored_observations(metaworld_data):
    episodes = metaworld_data.episodes("train", tasks=["push-wall"])
    env = MetaWorldEnv("push-wall")
    for episode in episodes:
        observations = [env.reset(seed=episode.seed)[0], *(env.step(action)[0] for action in episode.actions)]
        np.testing.assert_array_equal(episode.observations, np.float32(observations))
    assert len({episode.observations[0].tobytes() for episode in episodes}) == len(episodes)


@pytest.mark.slow
@pytest.mark.parametrize("task", TERM_NAMES)
def test_terms_sum_to_metaworlds_own_reward(task):
    episodes = [MetaWorldRecorder(shared_env(task), 3).record(p, 160) for p in mixed_policies(task, 0)[:2]]
    for episode in episodes:
        _, _, rewards, successes = replay(episode)
        np.testing.assert_allclose(episode.reward_terms.sum(axis=1), rewards, atol=1e-5, rtol=0)
        assert episode.success_step == (successes.index(True) if any(successes) else None)
    assert np.concatenate([e.reward_terms for e in episodes]).any(axis=0).all(), "a term was never exercised"


@pytest.mark.slow
def test_log_probs_match_scipy(metaworld_data):
    episodes = metaworld_data.episodes("train")
    for episode in episodes:
        expected = stats.norm.logpdf(episode.raw_actions, episode.policy_means, episode.policy_stds).sum(axis=1)
        np.testing.assert_allclose(episode.log_probs, expected, atol=1e-5)
        np.testing.assert_array_equal(episode.actions, episode.raw_actions.clip(-1, 1))
    noise = np.concatenate([(e.raw_actions - e.policy_means) / e.policy_stds for e in episodes])
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    assert max(np.abs(episode.raw_actions).max() for episode in episodes) > 1


@pytest.mark.slow
def test_values_match_replaying_the_prefix_and_handing_over_to_the_expert():
    episode = MetaWorldRecorder(shared_env("pick-place"), 5, 32).record(BiasedExpert("b", 0.3, 0.5), 64)
    assert episode.value_steps.tolist() == [0, 32, 64]
    assert not episode.success
    for step, stored in zip(episode.value_steps, episode.values, strict=True):
        env, observations, _, _ = replay(episode, step)
        observation, rewards, script = observations[-1], [], ENV_POLICY_MAP["pick-place-v3"]()
        for _ in range(200):
            observation, reward, _, _, info = env.step(script.get_action(observation.copy()).clip(-1, 1))
            rewards.append(10.0 if info["success"] else reward)
            if info["success"]:
                break
        rewards += rewards[-1:] * 3000
        assert stored == pytest.approx(sum(0.99**t * reward for t, reward in enumerate(rewards)), rel=1e-5)


def test_a_solved_state_has_the_largest_value():
    episode = MetaWorldRecorder(shared_env("push"), 0, 32).record(BiasedExpert("e", 0.1), 128)
    solved = episode.value_steps > episode.success_step
    assert solved.any()
    assert (episode.values[solved] == 1000).all()
    assert (episode.values[~solved] < 1000).all()


def test_the_quick_success_check_agrees_with_the_stored_episode():
    env, policy = shared_env("push"), BiasedExpert("b", 0.3)
    stored = [MetaWorldRecorder(env, seed).record(policy, 80).success for seed in range(8)]
    assert [succeeds(env, Draws(policy, "push", env, seed), seed, 80) for seed in range(8)] == stored
    assert len(set(stored)) == 2


def test_a_disturbance_moves_the_hand_and_not_the_stored_action():
    policy = mixed_policies("reach", 0)[3]
    calm, disturbed, again = (MetaWorldRecorder(shared_env("reach", d), 1).record(policy, 30) for d in (0.0, 0.5, 0.5))
    np.testing.assert_array_equal(calm.actions, disturbed.actions)
    np.testing.assert_array_equal(disturbed.observations, again.observations)
    assert np.abs(calm.observations - disturbed.observations).max() > 0.005


def test_a_disturbance_does_not_slow_a_saturated_action():
    env, moves = shared_env("reach", 0.5), []
    for seed in range(30):
        env.reset(seed=seed)
        start = env.sim.data.mocap_pos[0, 0]
        for _ in range(10):
            env.step(np.array([1.0, 0, 0, 0]))
        moves.append((env.sim.data.mocap_pos[0, 0] - start) / (10 * env.sim.action_scale))
    assert np.mean(moves) == pytest.approx(1, abs=0.09)


def test_an_action_of_another_shape_is_refused():
    with pytest.raises(PrefkitError, match=r"4 .*\(1,\)"):
        shared_env("reach").step(np.zeros(1))


@pytest.mark.parametrize("action", [0.5, [0.5], np.zeros((1, 4))])
def test_an_action_of_another_shape_is_refused_and_not_broadcast(action):
    env = MetaWorldEnv("reach")
    with pytest.raises(PrefkitError, match="4 numbers"):
        succeeds(env, lambda observation: action, 0, 2)
    with pytest.raises(PrefkitError, match="4 numbers"):
        env.step(action)
