"""A network other than the built-in one goes through training, evaluation, saving and loading unchanged."""

import itertools
import sys

import numpy as np
import pytest
import torch

import trainer
from data_cards import Episode, Facts, Pair, write_dataset
from data_cards.format.facts import SimulatorInfo
from trainer.policies.actors import Actor, MLPActor
from trainer.policies.experience import Experience

OWN = """
import gymnasium
import numpy as np
import torch

import datagen


class Recurrent(torch.nn.Module):
    history = 4

    def __init__(self, shapes):
        super().__init__()
        self.memory, self.head = torch.nn.GRU(shapes.state, 16, batch_first=True), torch.nn.Linear(16, shapes.chunk)

    def log_prob(self, inputs, actions):
        return torch.distributions.Normal(self.act(inputs), 0.5).log_prob(actions).sum((1, 2))

    def act(self, inputs):
        return self.head(self.memory(inputs["state"])[0][:, -1])[..., None]


class Cue(gymnasium.Env):
    # The sign that only the first observation shows is asked for at each of three steps.
    observation_space = action_space = gymnasium.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.errors = self.np_random.choice([-1, 1]), []
        return np.float32([self.sign]), {}

    def step(self, action):
        self.errors.append(abs(float(action[0]) - self.sign))
        over = len(self.errors) == 3
        return np.float32([0]), -self.errors[-1], False, over, {"success": over and max(self.errors) < 0.5}


class Cues(datagen.Simulator):
    def tasks(self):
        return {"cue": "repeat the sign"}

    def make_env(self, task):
        return Cue()
"""
SIZES = {"steps": 30, "cloning_steps": 200, "hidden_size": 16, "device": "cpu", "eval_episodes": 12}


@pytest.fixture
def cues(robot, tmp_path, monkeypatch):
    """Noisy episodes of a task that cannot be done without memory, in a dataset that names its simulator."""
    (tmp_path / "own_network.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "own_network", raising=False)
    rng, episodes, pairs = np.random.default_rng(0), [], []
    for seed, sign in enumerate([-1, 1] * 60):
        seen, actions = np.array([[sign], [0], [0], [0]]), rng.normal(sign, 0.2, (3, 1))
        arrays = {"observations": seen, "actions": actions, "rewards": -abs(actions - sign)[:, 0]}
        episodes.append(Episode(task="cue", policy="noisy", seed=seed, **arrays))
    for a, b in itertools.pairwise(episodes):
        sides = {"episode_a": a.episode_id, "start_a": 0, "episode_b": b.episode_id, "start_b": 0, "length": 3}
        label = float(a.rewards.sum() > b.rewards.sum())
        pairs.append(Pair(task="cue", instruction="repeat the sign", **sides, label=label, annotator="rule"))
    facts = Facts(simulator=SimulatorInfo(name="own_network:Cues", title="Cues"))
    return write_dataset(tmp_path / "data", {"train": episodes}, pairs, facts=facts).root


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "more"),
    [
        (trainer.SFTSettings, {}),
        (trainer.CPLSettings, {}),
        (trainer.PPLSettings, {"objective": "published", "policy_labels": "estimated"}),
        (trainer.ImproveSettings, {"rounds": 2, "critic_steps": 60, "reward_steps": 100, "fall_back": False}),
        (trainer.PIQLSettings, {"reward_steps": 20}),
    ],
)
def test_a_network_with_memory_and_chunks_learns_what_the_mlp_cannot(kind, more, cues):
    run = trainer.train(kind(data=cues, network="own_network:Recurrent", chunk=2, **SIZES, **more), "own")
    assert (run.metrics["success"], run.metrics["cloning_success"]) == ({"cue": 1}, {"cue": 1})
    if kind is trainer.SFTSettings:
        assert trainer.train(kind(data=cues, **SIZES), "plain").metrics["success"] == {"cue": 0}

    policy = trainer.load_policy(run)
    for sign in (1, -1):
        policy.reset()
        actions = [policy(np.array([seen]))[0] for seen in (sign, 0, 0)]
        assert actions == pytest.approx([sign] * 3, abs=0.4)
        assert policy.network().act({"state": torch.full((1, 4, 1), 1.0 * sign)})[0, 0].item() == pytest.approx(
            actions[0], abs=1e-5
        )


def test_a_batch_never_reaches_into_another_episode(robot):
    episodes = robot.write().episodes()[:3]

    class Wide(Actor):
        history, chunk, act = 3, 4, None

    states, actions = Experience(episodes, torch.device("cpu")).batch(Wide(None), torch.arange(36))
    for row, (episode, step) in enumerate(itertools.product(episodes, range(12))):
        np.testing.assert_array_equal(states[row], episode.observations[np.arange(step - 2, step + 1).clip(0)])
        np.testing.assert_array_equal(actions[row], episode.actions[np.arange(step, step + 4).clip(max=11)])


@pytest.mark.parametrize("squashed", [False, True])
def test_a_rollout_takes_the_action_that_was_trained(squashed, learner_of, robot):
    learner = learner_of(robot.write().episodes())
    actor = MLPActor(learner.spec.model_copy(update={"squashed": squashed, "unit_free": True}))
    actor.fit_scales(learner.experience.inputs)
    inputs = {"state": 20 * learner.experience.states[:, None]}  # Some are clipped.
    torch.testing.assert_close(actor.planner()(inputs), actor.act(inputs))
