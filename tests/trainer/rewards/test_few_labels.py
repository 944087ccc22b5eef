"""What a reward model does with the few hundred answers that a person gives."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import expit

import annotators
import trainer
from data_cards import Episode, Facts, Pair, PrefkitError, encode_video, open_dataset, write_dataset
from trainer.rewards.losses import linear_preference
from trainer.rewards.training import fit_temperature

pytestmark = pytest.mark.usefixtures("robot")
STEPS = 8


def episodes_of(count, seed, task="reach"):
    """The first of six columns, of which each stays near a level of its own, decides how good an episode is."""
    rng = np.random.default_rng(seed)
    states = rng.normal(size=(count, 1, 6)) + rng.normal(size=(count, STEPS + 1, 6)) / 5
    return [Episode(task=task, policy="any", observations=s, actions=rng.normal(size=(STEPS, 1))) for s in states]


def judged(episodes, count, wrong):
    rng, pairs = np.random.default_rng(1), {}
    while len(pairs) < count:
        a, b = (episodes[n] for n in sorted(rng.choice(len(episodes), 2, replace=False)))
        sides = {"episode_a": a.episode_id, "start_a": 0, "episode_b": b.episode_id, "start_b": 0, "length": STEPS}
        label = float((a.observations[:, 0].mean() > b.observations[:, 0].mean()) ^ (rng.random() < wrong))
        pairs[a.episode_id, b.episode_id] = Pair(
            task=a.task, instruction=a.task, annotator="rule", label=label, **sides
        )
    return list(pairs.values())


def written(folder, count=100, wrong=0.1, validation=300):
    episodes = {"train": episodes_of(60, 0), "validation": episodes_of(60, 1)}
    pairs = judged(episodes["train"], count, wrong) + judged(episodes["validation"], validation, wrong)
    return write_dataset(folder / "data", episodes, pairs).root


@pytest.mark.slow
def test_a_model_of_few_labels_is_small_calibrated_and_repeats_its_verdict(tmp_path, command, monkeypatch):
    monkeypatch.setattr("trainer.core.pretrained._language_model", None)
    run = trainer.train(trainer.BTSettings(data=written(tmp_path), device="cpu"), tmp_path / "run")
    held, calibration = run.metrics["held_out"], run.metrics["calibration"]["validation"]
    assert (run.metrics["verdict"], held["cross_validated"], held["pairs"]) == ("better than chance", True, 100)
    assert held["interval"][0] < run.metrics["accuracy"]["validation"]["reach"] < held["interval"][1]
    assert calibration["log_loss"] < 0.6
    assert calibration["ece"] < 0.1
    assert run.config["settings"]["steps"] < 500
    assert "better than chance" in command("pref-train", "eval", run.path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("matched", "given", "samples"), [(False, {}, 4), (True, {}, 1), (True, {"segment_samples": 3}, 3)]
)
def test_a_model_of_few_matched_pairs_sees_one_step_of_each(tmp_path, matched, given, samples):
    episodes, facts = episodes_of(20, 0), Facts(matched_pairs=matched)
    data = write_dataset(tmp_path / "data", {"train": episodes}, judged(episodes, 40, 0), facts=facts).root
    run = trainer.train(trainer.BTSettings(data=data, folds=0, hidden_size=16, **given), tmp_path / "run")
    assert run.config["settings"]["segment_samples"] == samples
    assert run.metrics["accuracy"]["train"]["reach"] > 0.8


@pytest.mark.slow
def test_a_model_of_coin_flips_says_so_and_is_unsure(tmp_path):
    settings = trainer.BTSettings(data=written(tmp_path, wrong=0.5), steps=100, hidden_size=32, folds=5, device="cpu")
    metrics = trainer.train(settings, tmp_path / "run").metrics
    assert metrics["accuracy"]["train"]["reach"] > 0.7
    assert metrics["verdict"] == "not shown to beat chance"
    assert metrics["calibration"]["validation"]["log_loss"] < 0.75


@pytest.mark.slow
def test_the_verdict_is_of_the_labels_trained_on_and_names_a_task_at_chance(tmp_path):
    episodes = {"train": [], "validation": []}
    pairs = []
    for seed, (split, task) in enumerate((split, task) for split in episodes for task in ("reach", "wave")):
        episodes[split] += (own := episodes_of(60, seed, task))
        pairs += judged(own, 200, 0.5 if task == "wave" else 0)
    data = write_dataset(tmp_path / "data", episodes, pairs).root
    metrics = trainer.train(trainer.BTSettings(data=data, steps=50, hidden_size=32), tmp_path / "run").metrics
    assert not metrics["held_out"]["cross_validated"]
    assert metrics["task_verdicts"] == {"reach": "better than chance", "wave": "not shown to beat chance"}


def test_a_handful_of_labels_is_too_few_to_tell(tmp_path):
    settings = trainer.BTSettings(data=written(tmp_path, count=12, validation=5), steps=2)
    assert trainer.train(settings, tmp_path / "run").metrics["verdict"] == "too few labels to tell"


@pytest.mark.parametrize("temperature", [0.5, 1, 6])
def test_the_temperature_is_the_one_that_made_the_labels(temperature):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=20_000) * 2 * temperature
    labels = rng.random(20_000) < expit(logits / temperature)
    assert fit_temperature(np.append(logits, np.nan), np.append(labels, 1)) == pytest.approx(temperature, rel=0.05)


def test_the_linear_model_gives_each_side_its_share_of_the_scores():
    losses = linear_preference(torch.tensor([[3.0, 1.0]] * 3), torch.tensor([1, 0, 0.5]))
    assert losses.tolist() == pytest.approx(-np.log([3 / 4, 1 / 4, (3 / 16) ** 0.5]))


@pytest.mark.slow
@pytest.mark.parametrize("method", [trainer.BTSettings, trainer.RFPSettings, trainer.ReCouPLeSettings])
def test_a_bounded_reward_stays_in_its_bounds_and_its_odds_are_the_ratio_of_sums(method, tmp_path):
    episodes = episodes_of(60, 0)
    pairs = [replace(pair, reason="it is further right") for pair in judged(episodes, 200, 0)]
    dataset = write_dataset(tmp_path / "data", {"train": episodes}, pairs)
    run = trainer.train(method(data=dataset.root, bounded=True, steps=100, hidden_size=32, folds=0), tmp_path / "run")
    model = trainer.load_reward(run)
    rewards = model.step_rewards(dataset, "reach")
    assert all(0 <= each.min() <= each.max() <= 1 for each in rewards.values())
    a, b = np.array([[rewards[pair.episode_a].sum(), rewards[pair.episode_b].sum()] for pair in pairs]).T
    assert expit(model.logits(dataset, pairs)) == pytest.approx(a / (a + b), abs=1e-4)
    assert run.metrics["accuracy"]["train"]["reach"] > 0.9


@pytest.mark.slow
def test_a_model_of_recorded_video_tells_an_episode_from_its_reverse(tmp_path):
    """No single step can, since both hold the same steps."""
    rng, episodes = np.random.default_rng(0), []
    for number in range(40):
        path = (rng.normal(size=2) + np.linspace(0, 1, 17)[:, None] + rng.normal(size=(17, 2)) / 50)[:: (-1) ** number]
        attributes = {"source_index": number}
        episodes.append(Episode(task="lift", policy="a", observations=path, actions=path[1:], attributes=attributes))
    video = encode_video(np.zeros((17, 32, 32, 3), np.uint8))
    videos = {episode.episode_id: video for episode in episodes}
    data = write_dataset(tmp_path / "data", {"train": episodes}, tasks={"lift": "lift"}, videos=videos).root
    (tmp_path / "grades.csv").write_text("source_index,grade\n" + "".join(f"{n},{5 - n % 2 * 4}\n" for n in range(30)))
    annotators.import_labels(data, "graded", tmp_path / "grades.csv")
    run = trainer.train(trainer.BTSettings(data=data, inputs="state,actions", steps=40, folds=0), tmp_path / "run")
    model = trainer.load_reward(run)
    scores = [model.rewards(episode.observations, episode.actions, "lift") for episode in episodes[30:]]
    assert min(map(sum, scores[::2])) > max(map(sum, scores[1::2]))
    stored = model.step_rewards(open_dataset(data), "lift")[episodes[30].episode_id]
    assert scores[0] == pytest.approx(stored, abs=1e-4)
    with pytest.raises(PrefkitError, match="in order"):
        model(torch.zeros(2), torch.zeros(2), "lift")
