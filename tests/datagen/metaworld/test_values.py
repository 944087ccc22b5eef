"""The expert's retries, and what the card says of the noise that is left."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from metaworld.policies import ENV_POLICY_MAP

from annotators import Segment
from annotators.teachers.simulated import negative_policy_regret, negative_regret
from datagen import MetaWorldEnv, MetaWorldSettings
from datagen.metaworld.behavior import BiasedExpert
from datagen.metaworld.env import shared_env
from datagen.metaworld.rollout import MetaWorldRecorder


def backed_off(episode, step, lift):
    """The return of lifting the hand and then following the script, if that succeeds."""
    env, script = MetaWorldEnv(episode.task), ENV_POLICY_MAP[f"{episode.task}-v3"]()
    observation, rewards = env.reset(seed=episode.seed)[0], []
    for action in episode.actions[:step]:
        observation = env.step(action)[0]
    for t in range(200):
        action = np.array([0.0, 0, 1, -1]) if t < lift else script.get_action(observation.copy()).clip(-1, 1)
        observation, reward, _, _, info = env.step(action)
        if info["success"]:
            return sum(0.99**t * reward for t, reward in enumerate(rewards + [10] * 3000))
        rewards.append(reward)
    return None


@pytest.mark.slow
def test_a_jammed_expert_backs_off_and_the_value_is_a_return_that_can_be_had():
    env, policy = shared_env("door-open"), BiasedExpert("b", 0.3, 0.5)
    for seed in range(12):
        once, retried = (MetaWorldRecorder(env, seed, 96, retries).record(policy, 96) for retries in (0, 2))
        np.testing.assert_array_equal(once.actions, retried.actions)
        if retried.values[-1] > once.values[-1] + 100:
            break
    else:
        pytest.fail("no retry helped")
    assert backed_off(once, 96, 0) is None
    assert retried.values[-1] == pytest.approx(backed_off(once, 96, 25) or backed_off(once, 96, 45), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("labels", "score"), [("regret", negative_regret), ("policy-regret", negative_policy_regret)])
def test_the_card_gives_the_noise_that_labelling_again_with_the_second_values_shows(metaworld_data, labels, score):
    card, shares = (metaworld_data.root / "README.md").read_text(), []
    for task in ("pick-place", "push-wall"):
        pairs = [p for split in ("train", "validation") for p in metaworld_data.pairs(split, labels, tasks=[task])]
        first = {span: s for p in pairs for span, s in zip(p.spans, (p.score_a, p.score_b), strict=True)}
        again = {
            episode.episode_id: replace(episode, values=np.float32(episode.attributes["second_values"]))
            for episode in metaworld_data.episodes("validation", tasks=[task])
        }
        info = metaworld_data.manifest.tasks[task]
        second = {span: score(Segment(again[span[0]], info, *span[1:])) for span in first if span[0] in again}
        decided = [(a, b) for a, b in itertools.combinations(second, 2) if first[a] != first[b]]
        shares.append(np.mean([(first[a] - first[b]) * (second[a] - second[b]) < 0 for a, b in decided]))
        impossible = np.mean([value > 0 for value in first.values()])
        assert f"| {labels} | {task} | {impossible:.1%} | {len(second)} | {shares[-1]:.1%} |" in card
    assert any(shares)


def test_no_retries_survive_a_round_trip_of_the_settings():
    assert MetaWorldSettings(**MetaWorldSettings(value_retries=0).model_dump()).value_retries == 0


@pytest.mark.slow
def test_second_values_leave_an_episode_its_id(metaworld_data):
    episode = metaworld_data.episodes("validation")[0]
    attributes = dict(episode.attributes)
    del attributes["second_values"]
    assert replace(episode, attributes=attributes, episode_id="").episode_id == episode.episode_id
