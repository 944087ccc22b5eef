"""Another network goes through the same sampler, loop and scoring."""

import itertools

import numpy as np
import pytest
from torch import nn

import trainer
from data_cards import Episode, Pair, write_dataset
from trainer.core.networks import Standardize
from trainer.rewards.network import RewardNetwork


class Smoothness(RewardNetwork):
    """It reads only the actions, and how they changed since the step before."""

    def __init__(self, spec):
        super().__init__()
        self.standardize = Standardize(sum(spec.widths.values()))
        self.layer, self.head = nn.Linear(spec.widths["actions"], 8), nn.Linear(8, spec.embedding_size, bias=False)

    def forward(self, inputs):
        actions = inputs["actions"]
        return self.layer(actions.diff(dim=-2, prepend=actions[..., :1, :])).square()


class SmoothnessSettings(trainer.BTSettings):
    def reward_network(self, spec):
        return Smoothness(spec)


def jerky(folder):
    """Every episode takes the same actions, in another order and so with another length of path. The shorter wins."""
    rng, episodes, pairs = np.random.default_rng(0), {}, []
    for split in ("train", "validation"):
        orders = [np.argsort(np.arange(12) + rng.normal(0, noise, 12)) for noise in np.linspace(1, 9, 20)]
        arrays = [{"observations": np.zeros((13, 1)), "actions": order[:, None] / 12} for order in orders]
        episodes[split] = [Episode(task="t", policy="p", **each) for each in arrays]
        for a, b in itertools.combinations(episodes[split], 2):
            first, second = (np.square(np.diff(episode.actions, axis=0)).sum() for episode in (a, b))
            sides = {"episode_a": a.episode_id, "start_a": 0, "episode_b": b.episode_id, "start_b": 0, "length": 12}
            pairs.append(Pair(task="t", instruction="t", **sides, label=float(first < second), annotator="rule"))
    return write_dataset(folder / "data", episodes, pairs)


@pytest.mark.slow
def test_a_network_that_reads_time_learns_what_no_network_of_single_steps_can(robot):
    data = jerky(robot.folder)
    run = trainer.train(SmoothnessSettings(data=data.root, steps=100, segment_samples=0), robot.folder / "run")
    assert run.metrics["accuracy"]["validation"]["t"] > 0.95
