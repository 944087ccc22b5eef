"""``pref-train improve``."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import trainer
from data_cards import Episode, Pair, write_dataset
from trainer.core import loop
from trainer.core.networks import Ensemble
from trainer.policies.improvement import Improver

SMALL = {"steps": 300, "cloning_steps": 200, "hidden_size": 32, "rounds": 2, "critic_steps": 200, "device": "cpu"}
PLACES = np.linspace(-0.8, 0.8, 9)[:, None]


def walks(noise=0.5, count=60, ends=None, length=20):
    """Along a line, by a policy that goes nowhere on average. ``ends`` is where an episode terminates."""
    rng, episodes = np.random.default_rng(0), []
    for seed in range(count):
        places, actions = [rng.uniform(-1, 1)], []
        while len(actions) < length and not (terminated := ends is not None and places[-1] > ends):
            actions.append(rng.normal(0, noise) if noise else -places[-1])
            places.append(places[-1] + 0.2 * actions[-1])
        if actions:
            arrays = {"observations": np.array(places)[:, None], "actions": np.array(actions)[:, None]}
            episodes.append(Episode(task="walk", policy="p", seed=seed, terminated=terminated, **arrays))
    return episodes


def judged(folder, episodes, score, count=100):
    rng, pairs = np.random.default_rng(1), {}
    while len(pairs) < count:
        a, b = (episodes[place] for place in sorted(rng.choice(len(episodes), 2, replace=False)))
        sides = {"episode_a": a.episode_id, "start_a": 0, "episode_b": b.episode_id, "start_b": 0}
        label = (np.sign(score(a) - score(b)) + 1) / 2
        words = {"task": "walk", "instruction": "walk", "annotator": "rule"}
        pairs[a.seed, b.seed] = Pair(**words, **sides, length=len(a), length_b=len(b), label=label)
    return write_dataset(folder / "data", {"train": episodes}, list(pairs.values()), tasks={"walk": "walk"}).root


def rightward(episode):
    return episode.observations.mean()


def lead(run):
    return float((trainer.load_policy(run)(PLACES) - trainer.load_policy(run, clone=True)(PLACES)).mean())


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])
def test_it_goes_where_the_labels_say_though_no_episode_tried_to(sign, tmp_path):
    data = judged(tmp_path, walks(), lambda episode: sign * rightward(episode))
    assert sign * lead(trainer.train(trainer.ImproveSettings(data=data, **SMALL), tmp_path / "run")) > 0.2


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])
def test_it_seeks_or_avoids_an_ending_as_labels_that_compare_lengths_say(sign, tmp_path):
    data = judged(tmp_path, walks(1.0, 200, ends=0.9), lambda episode: -sign * len(episode), 200)
    run = trainer.train(trainer.ImproveSettings(data=data, lengths="sum", **SMALL), tmp_path / "run")
    assert sign * lead(run) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("score", "count", "cause"), [(lambda episode: 0, 100, "tie"), (rightward, 10, "too few labels")]
)
def test_labels_that_show_nothing_are_named_and_leave_the_clone(score, count, cause, tmp_path):
    settings = trainer.ImproveSettings(data=judged(tmp_path, walks(), score, count), reward_steps=20, **SMALL)
    run = trainer.train(settings, tmp_path / "run")
    assert lead(run) == 0
    assert cause in run.metrics["warnings"][0]


@pytest.mark.slow
def test_data_without_noise_is_named(tmp_path):
    settings = trainer.ImproveSettings(data=judged(tmp_path, walks(0), rightward), **SMALL)
    run = trainer.train(settings, tmp_path / "run")
    assert any("almost no noise" in warning for warning in run.metrics["warnings"])
    assert abs(lead(run)) < 0.05


@pytest.mark.slow
def test_a_run_that_is_interrupted_in_any_phase_resumes_to_the_same_weights(tmp_path, monkeypatch):
    sizes = SMALL | {"steps": 120, "cloning_steps": 60, "critic_steps": 60, "reward_steps": 60, "fall_back": False}
    settings, schedule, met = (
        trainer.ImproveSettings(data=judged(tmp_path, walks(), rightward), **sizes),
        loop._schedule,
        [],
    )
    whole = trainer.train(settings, tmp_path / "whole")

    def interrupted(phase, optimizer, step):
        if step == 55 and phase.name not in met:
            met.append(phase.name)
            raise KeyboardInterrupt
        schedule(phase, optimizer, step)

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "_schedule", interrupted)
    for _ in range(6):
        with pytest.raises(KeyboardInterrupt):
            trainer.train(settings, tmp_path / "parts", resume=True)
    resumed = trainer.train(settings, tmp_path / "parts", resume=True)
    assert (resumed.path / "model.safetensors").read_bytes() == (whole.path / "model.safetensors").read_bytes()


@pytest.mark.slow
def test_the_command_learns_from_pairs_and_chooses_a_shift_by_rollouts(command, metaworld_data):
    sizes = "--steps 2 --cloning-steps 2 --critic-steps 2 --reward-steps 2 --eval-episodes 1 --select-episodes 1"
    words = ["--data", metaworld_data.root, "--tasks", "push-wall", "--no-fall-back", "--json", *sizes.split()]
    found = json.loads(command("pref-train", "improve", *words))
    assert found["labels"] == "pairs"
    assert set(found["selection"]["push-wall"]["candidates"]) == {"shift 0", "shift 1.4", "shift 2.8", "the clone"}
    assert set(found["success"]) == set(found["cloning_success"]) == {"push-wall"}


@pytest.mark.parametrize("seed", range(5))
def test_returns_stay_within_their_episode_and_end_with_a_termination(seed, learner_of):
    rng = np.random.default_rng(seed)
    episodes = [
        replace(each, terminated=bool(rng.integers(2))) for each in walks(count=9, ends=0.5, length=seed * 9 + 1)
    ]
    learner, discount = learner_of(episodes), 0.9
    improver, rewards = Improver(learner, discount), rng.normal(size=len(learner.experience.rows))
    improver._look_ahead(torch.tensor(rewards))
    steps = max(round(improver._lookahead / improver.plenty), 1)
    for episode in episodes:
        rows = learner.experience.steps.rows[episode.episode_id]
        for row in rows:
            seen = rewards[row : min(row + steps, rows.stop)]
            ended = episode.terminated and row + steps >= rows.stop
            assert improver._returns[row] == pytest.approx(np.polyval(seen[::-1], discount))
            assert improver._later[row] == min(row + steps, rows[-1])
            assert improver._discounts[row] == pytest.approx(0 if ended else discount ** len(seen), rel=1e-5)


def test_each_member_of_an_ensemble_is_a_plain_network():
    ensemble, inputs = Ensemble(3, 5, 7, normalized=True), torch.randn(4, 5)
    for member, found in enumerate(ensemble(inputs)):
        layers = [torch.nn.Linear(*weight.shape[1:]) for weight in ensemble.weights]
        for layer, weight, bias in zip(layers, ensemble.weights, ensemble.biases, strict=True):
            layer.load_state_dict({"weight": weight[member].T, "bias": bias[member, 0]})
        between = torch.nn.LayerNorm(7), torch.nn.ReLU()
        plain = torch.nn.Sequential(layers[0], *between, layers[1], *between, layers[2])
        torch.testing.assert_close(found, plain(inputs)[:, 0])
