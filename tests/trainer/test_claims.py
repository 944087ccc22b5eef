"""Each headline claim at a small size, in the real simulators and beside its control."""

import numpy as np
import pytest

import datagen
import trainer

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def undrawn(robot):
    """Nothing here looks at a card or a curve."""


def test_recouple_survives_the_colour_swap_and_bt_does_not(tmp_path):
    sizes = {"pairs": 25, "eval_pairs": 8, "image_size": 48}
    settings = datagen.ManiSkillSettings(tasks="pick,push", swap_colors=True, **sizes)
    shared = {"data": datagen.generate_maniskill(settings, tmp_path / "cubes", workers=1).root, "batch_size": 16}
    ours = trainer.train(trainer.ReCouPLeSettings(**shared, steps=400), tmp_path / "ours").metrics["accuracy"]
    bt = trainer.train(trainer.BTSettings(**shared, steps=100), tmp_path / "bt").metrics["accuracy"]
    assert min(ours["test_swapped"].values()) > 0.8
    assert min(bt["validation"].values()) > 0.8
    assert max(bt["test_swapped"].values()) < 0.3


def test_a_reward_transfers_to_a_held_out_task(tmp_path):
    sizes = {"episodes": 18, "eval_episodes": 6, "pairs": 400, "eval_pairs": 100}
    lengths = {"episode_length": 96, "segment_length": 32}
    settings = datagen.MetaWorldSettings(tasks="push-wall", holdout="push", reasons="softmax", **sizes, **lengths)
    shared = {"data": datagen.generate_metaworld(settings, tmp_path / "data", workers=1).root, "hidden_size": 64}
    trained, untrained = (
        trainer.train(trainer.ReCouPLeSettings(**shared, steps=300, learning_rate=rate), tmp_path / str(rate)).metrics
        for rate in (4e-3, 1e-12)
    )
    assert trained["accuracy"]["test_heldout"]["push"] > max(0.72, untrained["accuracy"]["test_heldout"]["push"] + 0.1)


@pytest.mark.parametrize(
    ("objective", "steps", "task", "behavior", "episodes"),
    [("published", 800, "button-press", "homogeneous", 60), ("centred", 600, "drawer-open", "heterogeneous", 200)],
)
def test_ppl_beats_its_clone_and_shuffled_labels(objective, steps, task, behavior, episodes, tmp_path):
    sizes = {"episodes": episodes, "eval_episodes": 2, "pairs": 1000, "eval_pairs": 1, "value_retries": 0}
    settings = datagen.MetaWorldSettings(tasks=task, behavior=behavior, **sizes)
    shared = {"data": datagen.generate_metaworld(settings, tmp_path / "data", workers=1).root}
    shared |= {"objective": objective, "steps": steps, "cloning_steps": 800, "eval_episodes": 20, "select": "none"}
    shared |= {"lambda_loser": 0.9, "learning_rate": 1e-3, "fall_back": False} if objective == "published" else {}
    ours = trainer.train(trainer.PPLSettings(**shared), tmp_path / "ours").metrics
    control = trainer.train(
        trainer.PPLSettings(**shared, shuffle_labels=True, eval_cloning=False), tmp_path / "control"
    )
    others = ours["cloning_success"][task], control.metrics["success"][task]
    assert ours["success"][task] >= max(others) + 0.2


def mean_reward(task, act, steps):
    env, rewards = datagen.MetaWorldEnv(task), []
    for seed in range(8):
        observation, _ = env.reset(seed=seed)
        for _ in range(steps):
            observation, reward, *_ = env.step(act(observation))
            rewards.append(reward)
    return np.mean(rewards)


@pytest.mark.parametrize(
    "settings",
    [
        trainer.PPLSettings(online=True, tasks="button-press", rounds=14, queries=1400, eval_episodes=0),
        trainer.PebbleSettings(
            **{"tasks": "reach", "rounds": 12, "round_episodes": 10, "queries": 1200, "eval_episodes": 0},
            **{"episode_length": 40, "segment_length": 10},
            **{"sac_steps": 300, "batch_size": 64, "hidden_size": 64, "learning_rate": 3e-3},
        ),
    ],
    ids=["ppl", "pebble"],
)
def test_an_online_method_earns_more_than_standing_still(settings, tmp_path):
    policy, (task,) = trainer.load_policy(trainer.train(settings, tmp_path / "run")), settings.tasks
    learned, idle = (mean_reward(task, act, settings.episode_length) for act in (policy, lambda _: np.zeros(4)))
    assert learned > 1.5 * idle
