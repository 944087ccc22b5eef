"""From a Gymnasium environment to a reward and a policy, and back into the environment."""

import gymnasium
import numpy as np
import pytest
from scipy.stats import spearmanr

import trainer
from data_cards import PrefkitError, decode_video

CARTS = {"episodes": 120, "eval_episodes": 30, "pairs": 1000, "eval_pairs": 100, "segment_length": 32}


@pytest.mark.slow
def test_cartpole_gives_a_reward_for_staying_alive_and_a_policy_that_does(worlds, made, tmp_path):
    dataset = made("CartPole-v1", "random", "worlds:lean", episode_length=100, **CARTS)
    reward = trainer.train(trainer.BTSettings(data=dataset.root, steps=200, hidden_size=32), tmp_path / "bt")
    lengths = {episode.episode_id: len(episode) for episode in dataset.episodes("validation")}
    scored = [(e.score, lengths[e.episode_id]) for e in trainer.score_episodes(reward) if e.split == "validation"]
    assert spearmanr(*zip(*scored, strict=True))[0] > 0.9
    env, earned = trainer.LearnedReward(gymnasium.make("CartPole-v1"), reward, "cartpole"), []
    env.reset(seed=0)
    while not (result := env.step(np.int64(len(earned) % 2)))[2]:
        earned.append(result[1])
    assert 0 < result[1] < 3 * np.mean(earned)
    pushed = gymnasium.wrappers.TransformAction(gymnasium.make("CartPole-v1"), int, gymnasium.spaces.Discrete(3))
    with pytest.raises(PrefkitError, match="2 actions"):
        trainer.LearnedReward(pushed, reward, "cartpole")

    small = {"data": dataset.root, "cloning_steps": 300, "hidden_size": 32, "eval_episodes": 5}
    run = trainer.train(trainer.PPLSettings(objective="centred", select="none", steps=100, **small), tmp_path / "ppl")
    assert run.metrics["success"] == {}
    assert run.metrics["return"]["cartpole"] > 90
    policy, clone = trainer.load_policy(run), trainer.load_policy(run, clone=True)
    seen = np.concatenate([episode.observations for episode in dataset.episodes("validation")])
    right = (seen[:, 2:].sum(1) > 0).astype(int)
    ours, plain = (np.take_along_axis(p.probabilities(seen), right[:, None], 1).mean() for p in (policy, clone))
    assert ours > plain + 0.03
    assert gymnasium.spaces.Discrete(2).contains(policy(seen[0]))
    assert (policy(seen) == policy.probabilities(seen).argmax(1)).all()


@pytest.mark.slow
def test_a_policy_is_measured_by_plain_gymnasiums_returns_and_filmed(made, command, tmp_path):
    from trainer.policies.evaluation import start_seeds

    dataset = made("Pendulum-v1", episode_length=10)
    printed = command(
        "pref-train", "sft", "--data", dataset.root, "--steps", 2, "--cloning-steps", 2, "--eval-episodes", 3
    )
    policy, returns = trainer.load_policy("runs/sft"), []
    for seed in start_seeds(policy, "run", 0, 3)["pendulum"]:
        env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("Pendulum-v1", max_episode_steps=10))
        observation, info = env.reset(seed=seed)
        while "episode" not in info:
            observation, *_, info = env.step(policy(observation))
        returns.append(info["episode"]["r"])
    assert trainer.open_run("runs/sft").metrics["return"]["pendulum"] == pytest.approx(np.mean(returns))
    assert "Return of runs/sft" in printed
    trainer.evaluate_policy("runs/sft", episodes=1, video=tmp_path / "film.mp4")
    assert len(decode_video((tmp_path / "film.mp4").read_bytes())) == 21


def test_the_wrapper_reads_a_dict_by_name_and_an_array_as_it_is(worlds, made, tmp_path):
    dataset = made("worlds:Walk-v0", segment_length=1)
    run = trainer.train(trainer.BTSettings(data=dataset.root, steps=5, hidden_size=8), tmp_path / "bt")
    episode, plain = dataset.episodes()[0], gymnasium.make("Walk-v0")
    expected = trainer.load_reward(run).rewards(episode.observations, episode.actions, "walk")[0]

    def wrapped(change, space):
        return trainer.LearnedReward(gymnasium.wrappers.TransformObservation(plain, change, space), run, "walk")

    spaces, parts = gymnasium.spaces, plain.observation_space
    for env in (
        wrapped(lambda seen: seen, spaces.Dict([(name, parts[name]) for name in ("lane", "where")])),
        *(
            wrapped(lambda seen: spaces.flatten(parts, seen), space)
            for space in (spaces.Space((4,), float), spaces.MultiDiscrete([3] * 4), spaces.Box(-9, 9, (4,), int))
        ),
    ):
        env.reset(seed=episode.seed)
        assert env.step({"push": episode.actions[0]})[1] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(PrefkitError, match="reads where_0, and the environment's observation has lane, place"):
        wrapped(None, spaces.Dict(lane=parts["lane"], place=parts["where"]))
