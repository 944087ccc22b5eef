"""Which cube a policy goes for."""

from dataclasses import replace

import numpy as np
import pytest

import trainer
from data_cards import Episode, Facts, write_dataset
from trainer.reproduction.recouple import measure_choices, reached_cube

pytestmark = pytest.mark.slow


def test_the_planner_reaches_its_own_cube_and_a_still_hand_neither(maniskill_data):
    for episode in maniskill_data.episodes("train"):
        assert reached_cube(episode) == {"large": "larger", "small": "smaller"}[episode.attributes["target"]]
        still = np.broadcast_to(episode.observations[0], episode.observations.shape)
        assert reached_cube(replace(episode, observations=still)) is None


def test_an_untrained_camera_policy_is_played_in_both_colourings_and_solves_nothing(maniskill_data, tmp_path):
    sizes = {"encoder_steps": 1, "cloning_steps": 1, "steps": 1, "eval_episodes": 0, "chunk": 16}
    settings = trainer.SFTSettings(data=maniskill_data.root, tasks="push", inputs="pixels,robot", **sizes)
    found = measure_choices(1, ["policy"], trainer.train(settings, tmp_path / "run"))["policy"]
    assert (found["usual, success"], found["swapped, success"]) == (0, 0)
    assert found["swapped, larger"] + found["swapped, smaller"] <= 100


def test_joint_targets_far_from_zero_are_cloned_to_a_fraction_of_their_spread(tmp_path):
    states = np.random.default_rng(0).uniform(-1, 1, (20, 21, 2))
    episodes = [
        Episode(task="hold", policy="any", observations=s, actions=2.5 + s[:-1] / 50, rewards=s[1:, 0]) for s in states
    ]
    facts = Facts(known_units=True, absolute_actions=True)
    data = write_dataset(tmp_path / "data", {"train": episodes}, tasks={"hold": "hold still"}, facts=facts)
    settings = trainer.PIQLSettings(data=data.root, reward="true", cloning_steps=200, steps=1, hidden_size=32)
    clone = trainer.load_policy(trainer.train(settings, tmp_path / "run").path, clone=True)
    assert np.abs([clone(state) - (2.5 + state / 50) for state in states[0]]).max() < 0.003
