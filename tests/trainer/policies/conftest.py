import pytest
import torch

from trainer.core.steps import PairSampler
from trainer.policies.actors import PolicySpec
from trainer.policies.experience import Experience
from trainer.policies.learner import Learner


@pytest.fixture
def learner_of():
    """An untrained learner of episodes and pairs, whose phases a test can compare with their formulas."""

    def make(episodes, pairs=(), dense=False):
        torch.manual_seed(0)
        first = episodes[0]
        observed, acted = ["x"] * first.observations.shape[1], ["u"] * first.actions.shape[1]
        spec = PolicySpec(tasks=[first.task], observation_fields=observed, action_fields=acted, hidden_size=8)
        learner = Learner(first.task, spec, Experience(episodes, torch.device("cpu")))
        if pairs:
            learner.pairs = PairSampler(pairs, learner.experience.steps, dense=dense)
        return learner.eval()

    return make
