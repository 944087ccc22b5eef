"""Calls as the release's manual shows them, where a signature says too little: plug-ins, and what comes back."""

import copy
import csv
import dataclasses
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import annotators
import data_cards
import datagen
import trainer

SMALL = {"data": "dataset", "steps": 2, "hidden_size": 4, "device": "cpu"}
PLUGINS = """
import annotators, trainer

def teacher(a: annotators.Segment, b, rng):
    effort_a, effort_b = (float(abs(s.episode.actions[s.start : s.stop]).sum()) for s in (a, b))
    assert abs(a.term_totals.sum() - a.rewards.sum()) < 1e-4 and 0 <= rng.random() < 1
    return annotators.Judgment(float(effort_a < effort_b), -effort_a, -effort_b, a.task_info.instruction)

def loss(batch: trainer.RewardBatch):
    rewards = batch.along(batch.task)
    margin = (2 * batch.label - 1) * (rewards[:, 0] - rewards[:, 1])
    assert batch.segments.shape[1] == 2
    return ((1 - margin).relu() + batch.explained * batch.bradley_terry(batch.along(batch.reason))).mean()

def score(log_policy, log_behavior):
    return log_policy - log_behavior

act = trainer.load_policy("policy").gaussian
"""


@pytest.fixture
def plugins(stored, monkeypatch):
    (stored / "released_plugins.py").write_text(PLUGINS)
    monkeypatch.syspath_prepend(stored)
    yield "released_plugins"
    sys.modules.pop("released_plugins", None)


def test_teachers_and_sheets(plugins, holds):
    annotators.annotate("dataset", "gentle", annotators.AnnotateSettings(teacher=f"{plugins}:teacher"))
    annotators.annotate("dataset", "noisy", annotators.AnnotateSettings(teacher="noisy", beta=0.1, reasons="softmax"))
    assert data_cards.export_pairs("dataset", "out.csv", labels="gentle", split="train", tasks=["push"]) == 4
    dataset = annotators.import_labels("dataset", "crowd", "out.csv")
    labels = {name: [[p.label, p.reason] for p in dataset.pairs(labels=name)] for name in ("gentle", "noisy", "crowd")}
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        holds("annotated", labels | {"exported": list(csv.DictReader(file))})


def test_a_users_loss_and_score(plugins):
    run = trainer.train(trainer.CustomRewardSettings(loss=f"{plugins}:loss", **SMALL), out="runs/custom")
    assert (run.path, run.config["method"]) == (Path("runs/custom"), "custom")
    assert 0 <= run.metrics["accuracy"]["validation"]["push"] <= 1
    settings = trainer.PPLSettings(score=f"{plugins}:score", cloning_steps=2, eval_episodes=0, **SMALL)
    assert trainer.load_policy(trainer.train(settings))(np.zeros(39)).shape == (4,)


def test_a_learned_policy_gathers_data(plugins):
    sizes = {"episodes": 2, "eval_episodes": 2, "pairs": 1, "eval_pairs": 1, "segment_length": 2, "episode_length": 2}
    settings = datagen.MetaWorldSettings(tasks="push", policy=[f"{plugins}:act"], **sizes)
    episode = datagen.generate_metaworld(settings, "learned", workers=1).episodes()[0]
    np.testing.assert_allclose(
        episode.policy_means, trainer.load_policy("policy")(episode.observations[:-1]), atol=1e-5
    )


def test_environments_replay_and_take_a_learned_reward(stored):
    dataset, model = data_cards.open_dataset("dataset"), trainer.load_reward("reward")
    episode, inner = dataset.episodes()[0], datagen.MetaWorldEnv("push", horizon=8, disturbance=0.0)
    assert (inner.task, inner.horizon, inner.disturbance, inner.sim.action_scale) == ("push", 8, 0, 0.01)
    env = trainer.LearnedReward(inner, "reward", task="push")
    assert isinstance(env, gymnasium.Wrapper)
    assert {"layout_seed", "hand_start"} <= env.reset(seed=episode.seed)[1].keys()
    start = inner.snapshot()
    observations, rewards, _, truncated, infos = zip(*map(env.step, episode.actions), strict=True)
    np.testing.assert_allclose(observations, episode.observations[1:], atol=1e-4)
    np.testing.assert_allclose([info["true_reward"] for info in infos], episode.rewards, atol=1e-4)
    np.testing.assert_allclose(rewards, model.rewards(episode.observations, episode.actions, "push"), atol=1e-4)
    assert truncated == (False,) * 7 + (True,)
    inner.restore(start)
    np.testing.assert_allclose(inner.step(episode.actions[0])[0], observations[0], atol=1e-6)
    render = datagen.MetaWorldRenderer()
    frames = render(annotators.Segment(episode, dataset.manifest.tasks["push"], 0, 1))
    render.close()
    assert (len(frames), frames.shape[-1], frames.dtype) == (2, 3, np.uint8)


def test_ranking_and_relabelling(stored, holds):
    ranked = trainer.rank_pairs(["reward"], out="order.csv")
    assert trainer.relabel("reward") == Path("reward/rewards.parquet")
    accuracy = trainer.evaluate_reward("reward")["accuracy"]
    holds("ranked", {"pairs": [[r.pair_id, r.task, r.score] for r in ranked], "accuracy": accuracy})


def test_a_users_episodes_and_files(stored, holds):
    episodes = [
        data_cards.Episode(task="wipe", policy="teleop", observations=np.full((6, 3), n), actions=np.ones((5, 2)))
        for n in range(2)
    ]
    a, b = (episode.episode_id for episode in episodes)
    pair = data_cards.Pair(
        task="wipe",
        instruction="wipe",
        episode_a=a,
        start_a=0,
        episode_b=b,
        start_b=1,
        length=4,
        label=1.0,
        annotator="lab",
    )
    dataset = data_cards.write_dataset("wipe", {"train": episodes}, [pair], notes=["An example."])
    assert (data_cards.validate(dataset), dataset.pairs(), len(dataset.episodes()[0])) == ([], [pair], 5)
    imported = data_cards.import_npz("pairs.npz", "again", data_cards.ImportSettings(task="walker"))
    data_cards.export_pairs(imported, "back.npz")
    with np.load("pairs.npz") as original, np.load("back.npz") as back:
        assert all(np.array_equal(back[name], original[name]) for name in original)
    holds("ids", {"written": [a, b, pair.pair_id], "imported": [p.pair_id for p in imported.pairs()]})
    data_cards.update_card("again", license="mit")
    assert data_cards.open_dataset("again").manifest.license == "mit"
    assert isinstance(data_cards.audit_dataset("again"), data_cards.AuditReport)
    frames = np.full((3, 16, 16, 3), 90, np.uint8)
    np.testing.assert_allclose(data_cards.decode_video(data_cards.encode_video(frames)), frames, atol=3)
    with pytest.raises(data_cards.PrefkitError):
        data_cards.open_dataset(Path("absent"))


def test_the_fields_of_a_pair_stand_where_they_stood():
    names = "task instruction episode_a start_a episode_b start_b length label score_a score_b reason reason_key"
    given = {name: name for name in [*names.split(), "annotator", "pair_id"]}
    pair = data_cards.Pair(**given)
    assert dataclasses.astuple(copy.deepcopy(pair))[:14] == tuple(given)
