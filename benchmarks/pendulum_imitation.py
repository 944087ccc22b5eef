"""The `imitation` library's preference comparisons on Pendulum. benchmarks/pendulum_loop.py runs this.

    PYTHON benchmarks/pendulum_imitation.py REQUEST.json RESULT.json

PYTHON is that of an environment with imitation 1.0.1, whose Gymnasium and Stable-Baselines3 are older than prefkit's.
"""

import json
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
from imitation.algorithms import preference_comparisons as comparisons
from imitation.policies.base import FeedForward32Policy, NormalizeFeaturesExtractor
from imitation.rewards.reward_nets import BasicRewardNet
from imitation.util import logger
from imitation.util.networks import RunningNorm
from imitation.util.util import make_vec_env
from stable_baselines3 import PPO
from stable_baselines3.common.utils import set_random_seed

ENV = "Pendulum-v1"
STEPS, ITERATIONS, ENVIRONMENTS = 100_000, 12, 16


def trained(budget: int, length: int, seed: int, epochs: int = 10, gamma: float = 0.97, first: float = 0.25) -> PPO:
    """PPO has the settings that the library's own tutorial tuned for Pendulum. The teacher is prefkit's oracle."""
    set_random_seed(seed)
    rng = np.random.default_rng(seed)
    venv = make_vec_env(ENV, rng=rng, n_envs=ENVIRONMENTS)
    reward = BasicRewardNet(venv.observation_space, venv.action_space, normalize_input_layer=RunningNorm)
    features = {"features_extractor_class": NormalizeFeaturesExtractor}
    features["features_extractor_kwargs"] = {"normalize_class": RunningNorm}
    tutorial = {"batch_size": 64, "ent_coef": 0.01, "learning_rate": 2e-3, "clip_range": 0.1, "gamma": gamma}
    agent = PPO(FeedForward32Policy, venv, n_steps=2048 // ENVIRONMENTS, policy_kwargs=features, seed=seed, **tutorial)
    loss, model = comparisons.CrossEntropyRewardLoss(), comparisons.PreferenceModel(reward)
    with tempfile.TemporaryDirectory() as logs:
        comparisons.PreferenceComparisons(
            comparisons.AgentTrainer(agent, reward, venv, rng, exploration_frac=0.05),
            reward,
            num_iterations=ITERATIONS,
            fragmenter=comparisons.RandomFragmenter(rng, warning_threshold=0),
            preference_gatherer=comparisons.SyntheticGatherer(temperature=0, sample=False),
            reward_trainer=comparisons.BasicRewardTrainer(model, loss, rng, epochs=epochs),
            fragment_length=length,
            initial_comparison_frac=first,
            initial_epoch_multiplier=4,
            custom_logger=logger.configure(logs, []),
        ).train(STEPS, budget)
    return agent


def mean_return(agent: PPO, starts: list[int]) -> float:
    envs, total = [gymnasium.make(ENV) for _ in starts], 0.0
    observations = [env.reset(seed=seed)[0] for env, seed in zip(envs, starts, strict=True)]
    for _ in range(envs[0].spec.max_episode_steps):
        actions = agent.predict(np.array(observations), deterministic=True)[0]
        observations, rewards, *_ = zip(*map(lambda env, action: env.step(action), envs, actions), strict=True)
        total += float(np.mean(rewards))
    return total


if __name__ == "__main__":
    request = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    agent = trained(**request["training"])
    found = {"return": mean_return(agent, request["starts"]), "environment_steps": agent.num_timesteps}
    Path(sys.argv[2]).write_text(json.dumps(found), encoding="utf-8")
