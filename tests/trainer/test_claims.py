"""Each headline claim at a small size, in the real simulators and beside its control."""

import numpy as np
import pytest

import datagen
import trainer


@pytest.fixture(autouse=True)
def undrawn(robot):
    """Nothing here looks at a card or a curve."""


def test_recouple_survives_the_colour_swap_and_bt_does_not(tmp_path):
    sizes = {"pairs": 25, "eval_pairs": 8, "image_size": 48}
    settings = datagen.ManiSkillSettings(tasks="pick,push", swap_colors=True, **sizes)
    shared = {"data": datagen.generate_maniskill(settings, tmp_path / "cubes", workers=1).root, "batch_size": 16}
    ours = trainer.train(trainer.ReCouPLeSettings(**shared, steps=400), tmp_path / "ours").metrics["accuracy"]
    bt = trainer.train(trainer.BTSettings(**shared, steps=100), tmp_path / "bt").metrics["accuracy"]
    print(ours, bt)
    assert min(ours["test_swapped"].values()) > 0.8
    assert min(bt["validation"].values()) > 0.8
    assert max(bt["test_swapped"].values()) < 0.3


def test_a_reward_transfers_to_a_held_out_task(tmp_path):
    sizes = {"episodes": 18, "eval_episodes": 2, "pairs": 400, "eval_pairs": 4, "episode_length": 96}
    settings = datagen.MetaWorldSettings(
        tasks="push-wall",
        holdout="push",
        reasons="softmax",
        **sizes | {"segment_length": 32, "eval_episodes": 6, "eval_pairs": 100},
    )
    shared = {"data": datagen.generate_metaworld(settings, tmp_path / "data", workers=1).root, "hidden_size": 64}
    trained, untrained = (
        trainer.train(trainer.ReCouPLeSettings(**shared, steps=300, learning_rate=rate), tmp_path / str(rate)).metrics
        for rate in (4e-3, 1e-12)
    )
    print(trained, untrained)
    assert trained["accuracy"]["test_heldout"]["push"] > max(0.75, untrained["accuracy"]["test_heldout"]["push"] + 0.1)


def test_ppl_beats_its_clone_and_shuffled_labels(tmp_path):
    sizes = {
        "episodes": 60,
        "eval_episodes": 2,
        "pairs": 500,
        "eval_pairs": 1,
        "episode_length": 96,
        "segment_length": 32,
    }
    settings = datagen.MetaWorldSettings(tasks="button-press", behavior="heterogeneous", **sizes)
    shared = {"data": datagen.generate_metaworld(settings, tmp_path / "data", workers=1).root}
    shared |= {"steps": 500, "cloning_steps": 500, "eval_episodes": 20}
    ours = trainer.train(trainer.PPLSettings(**shared), tmp_path / "ours").metrics
    control = trainer.train(
        trainer.PPLSettings(**shared, shuffle_labels=True, eval_cloning=False), tmp_path / "control"
    )
    print(ours, control.metrics)
    others = ours["cloning_success"]["button-press"], control.metrics["success"]["button-press"]
    assert ours["success"]["button-press"] >= max(others) + 0.2


def final_distance(act):
    """How far the hand ends from the goal, in metres."""
    env, distances = datagen.MetaWorldEnv("reach"), []
    for seed in range(6):
        observation, _ = env.reset(seed=seed)
        for _ in range(48):
            observation, _, _, _, info = env.step(act(observation))
        distances.append(info["obj_to_target"])
    return np.mean(distances)


@pytest.mark.parametrize(
    ("kind", "extra"),
    [(trainer.PPLSettings, {"online": True}), (trainer.PebbleSettings, {"sac_steps": 250, "batch_size": 64})],
)
def test_an_online_method_learns_to_reach(kind, extra, tmp_path):
    sizes = {"rounds": 8, "round_episodes": 10, "queries": 800, "episode_length": 48, "segment_length": 8}
    settings = kind(tasks="reach", hidden_size=64, eval_episodes=0, device="cpu", **sizes, **extra)
    policy = trainer.load_policy(trainer.train(settings, tmp_path / "run"))
    print(final_distance(policy), final_distance(lambda observation: np.zeros(4)))
    assert final_distance(policy) < 0.6 * final_distance(lambda observation: np.zeros(4))
