import numpy as np
import pytest

from datagen import MetaWorldEnv, MetaWorldSettings, generate_metaworld
from datagen.metaworld.behavior import BiasedExpert
from datagen.metaworld.calibration import Goal, checkpoint_of, new_sac, sac_checkpoints


def test_a_checkpoint_acts_as_stable_baselines_does():
    env = MetaWorldEnv("reach")
    origin = env.reset(seed=0)[0]
    sac = new_sac(env, origin, 0)
    act = checkpoint_of(sac, origin).start("reach", env, 0)
    for seed in (1, 2, 3):
        observation = env.reset(seed=seed)[0]
        expected = sac.predict(sac.env.envs[0].env.env.observation(observation), deterministic=True)[0]
        np.testing.assert_allclose(act(observation)[0], expected, atol=1e-6)


def test_each_goal_keeps_its_nearest_checkpoint_and_training_stops_once_all_are_met(monkeypatch):
    run = iter([BiasedExpert("", 0, bias) for bias in (9, 8, 0, 7)])
    monkeypatch.setattr("datagen.metaworld.calibration._training", lambda env, seed: run)
    goals = [Goal("reach", "good", 0.1, 1, (1, 2, 3)), Goal("reach", "bad", 0.2, 0, (4, 5, 6))]
    found = sac_checkpoints(MetaWorldSettings(episode_length=80), goals)
    assert found == [(BiasedExpert("good", 0.1, 0), 1), (BiasedExpert("bad", 0.2, 9), 0)]
    assert next(run).bias == 7


@pytest.mark.slow
def test_checkpoints_act_with_their_own_noise_and_the_manifest_holds_no_weights(tmp_path):
    sizes = {
        "episodes": 2,
        "pairs": 1,
        "eval_episodes": 2,
        "eval_pairs": 1,
        "segment_length": 50,
        "episode_length": 100,
    }
    settings = MetaWorldSettings(tasks="drawer-open", behavior="sac", noise="0.6,0.2", value_retries=0, **sizes)
    dataset = generate_metaworld(settings, tmp_path / "data", workers=1)
    for episode, noise in zip(dataset.episodes(), (0.6, 0.2), strict=True):
        assert np.allclose(episode.policy_stds, noise)
        assert dataset.manifest.policies[episode.policy].settings == {"noise": noise, "steps": 3500}
