"""A seed gives the release's episodes and pairs, as nearly as another processor's arithmetic allows."""

import subprocess
import sys

import numpy as np

import data_cards
import datagen


def pairs(dataset, labels="pairs"):
    """Ids hash every bit of an episode, so episodes go by their numbers here."""
    number = {episode.episode_id: index for index, episode in enumerate(dataset.episodes())}
    return [[number[p.episode_a], p.start_a, number[p.episode_b], p.start_b] for p in dataset.pairs(labels=labels)]


def test_metaworld(tmp_path, holds):
    sizes = {"episodes": 9, "eval_episodes": 2, "pairs": 6, "eval_pairs": 1, "segment_length": 8, "episode_length": 8}
    settings = datagen.MetaWorldSettings(tasks="push-wall,button-press", seed=3, **sizes)
    dataset = datagen.generate_metaworld(settings, tmp_path / "data", workers=1, overwrite=False, executor="local")
    episodes = {f"{e.policy} {e.seed}": e for e in dataset.episodes()}
    found = {
        name: {
            "first": e.observations[0, [0, 1, 2, 4, 5, 6, 36, 37, 38]].astype(float).round(5),
            "last": e.observations[-1, :7].astype(float).round(5),
            "action": e.actions[-1].astype(float).round(5),
            "return": e.rewards.sum(),
            "log_prob": e.log_probs.sum(),
            "layout_seed": e.attributes["layout_seed"],
        }
        for name, e in episodes.items()
    }
    holds("metaworld", found | {"pairs": pairs(dataset), "labels": [p.label for p in dataset.pairs()]}, 1e-3)
    # A value is a long rollout with contacts, in which small differences grow.
    values = {task: np.median([e.values[0] for e in episodes.values() if e.task == task]) for task in dataset.tasks()}
    holds("metaworld-values", values, 0.03)


def test_maniskill(stored):
    then = data_cards.open_dataset("videos")
    settings = datagen.ManiSkillSettings(tasks="pick", pairs=1, eval_pairs=1, obs="state")
    now = datagen.generate_maniskill(settings, "new", workers=1, fetch_driver=False)
    assert pairs(now) == pairs(then)
    assert [(p.label, p.reason) for p in now.pairs()] == [(p.label, p.reason) for p in then.pairs()]
    for split in ("train", "validation"):
        for new, old in zip(now.episodes(split), then.episodes(split), strict=True):
            assert (new.seed, new.success) == (old.seed, old.success)
            assert old.attributes.items() <= new.attributes.items()
            np.testing.assert_allclose(new.observations[0], old.observations[0], atol=1e-4)
            np.testing.assert_allclose(new.actions, old.actions, atol=5e-3)
            np.testing.assert_allclose(new.observations[-1], old.observations[-1], atol=0.02)


def test_the_maniskill_environments_are_registered():
    script = """
import gymnasium as gym
import datagen.maniskill.envs
for name in ("Pick", "Push", "Place", "Pull"):
    env = gym.make(
        f"{name}LargerCube-v1", obs_mode="state", swap_colors=True, control_mode="pd_joint_pos", render_backend="none"
    )
    env.reset(seed=0)
    assert env.action_space.shape == (8,)
    assert "success" in env.step(env.action_space.sample())[4]
    env.close()
"""
    result = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
