"""Expert steps on the four tasks that have reward terms, resets included."""

import time
import warnings

import gymnasium
import mujoco
from metaworld.policies import ENV_POLICY_MAP

from data_cards.format.schema import encode_episodes
from datagen.metaworld.behavior import expert as scripted
from datagen.metaworld.behavior import mixed_policies
from datagen.metaworld.env import MetaWorldEnv
from datagen.metaworld.reward_terms import TERM_NAMES
from datagen.metaworld.rollout import MetaWorldRecorder

EPISODES, LENGTH = 5, 250
STEPS = len(TERM_NAMES) * EPISODES * LENGTH


def plain() -> dict[str, float]:
    """Meta-World's environment without its wrappers, and nothing kept."""
    warnings.simplefilter("ignore")
    seconds = 0.0
    for task in TERM_NAMES:
        wrapped = gymnasium.make("Meta-World/MT1", env_name=f"{task}-v3", seed=0)
        wrapped.reset()
        env, expert = wrapped.unwrapped, ENV_POLICY_MAP[f"{task}-v3"]()
        began = time.perf_counter()
        for _ in range(EPISODES):
            observation, _ = env.reset()
            for _ in range(LENGTH):
                observation = env.step(expert.get_action(observation))[0]
        seconds += time.perf_counter() - began
    return {"seconds": seconds / STEPS}


def ours() -> dict[str, float]:
    """With noise, reward terms, log-probs and Parquet. Values are further rollouts, and are left out."""
    seconds = 0.0
    for task in TERM_NAMES:
        env, expert = MetaWorldEnv(task), mixed_policies(task, 0)[0]
        encode_episodes("train", 0, [MetaWorldRecorder(env, 0).record(expert, 1)])
        began = time.perf_counter()
        encode_episodes("train", 0, [MetaWorldRecorder(env, seed).record(expert, LENGTH) for seed in range(EPISODES)])
        seconds += time.perf_counter() - began
    return {"seconds": seconds / STEPS}


def rollout_step(bare: bool) -> dict[str, float]:
    """A step of the expert's rollouts for values; or, from the same states with the same targets, ``mj_step`` alone."""
    seconds = 0.0
    for task in TERM_NAMES:
        env, act = MetaWorldEnv(task), scripted(task)
        model, data = env.sim.model, env.sim.data
        for seed in range(EPISODES):
            observation, _ = env.reset(seed=seed)
            start, controls, began = env.snapshot(), [], time.perf_counter()
            for _ in range(LENGTH):
                observation = env.advance(act(observation))[0]
                if bare:
                    controls.append((data.mocap_pos.copy(), data.ctrl.copy()))
            if bare:
                env.restore(start)
                began = time.perf_counter()
                for data.mocap_pos[:], data.ctrl[:] in controls:
                    mujoco.mj_step(model, data, env.sim.frame_skip)
            seconds += time.perf_counter() - began
    return {"seconds": seconds / STEPS}
