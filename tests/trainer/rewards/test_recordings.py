"""Rewards from recordings: unequal lengths, chosen cameras, a pretrained encoder, no actions, and ``explain``."""

import csv
import json

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from scipy.stats import spearmanr

import annotators
import data_cards
import trainer
from data_cards import Episode, Facts, Pair, PrefkitError, decode_video, encode_video
from trainer.core import pretrained as features
from trainer.core.pretrained import embed_sentences

ENCODER = "facebook/dinov2-small"


@pytest.fixture(autouse=True)
def short_card(monkeypatch):
    monkeypatch.setattr("data_cards.card.body.add_pictures", lambda draft, facts: {})


def whole(a, b, label):
    sides = {"episode_a": a.episode_id, "start_a": 0, "episode_b": b.episode_id, "start_b": 0}
    return Pair(task="t", instruction="t", **sides, length=len(a), length_b=len(b), label=float(label), annotator="x")


@pytest.mark.slow
def test_length_earns_nothing_unless_asked(tmp_path, capsys):
    """Steps are alike but for noise, and in training the longer episode always wins."""
    rng = np.random.default_rng(0)
    episodes = [
        Episode(task="t", policy="p", observations=rng.normal(size=(n, 2)), actions=np.zeros((n, 1)))
        for n in rng.integers(5, 60, 120)
    ]
    splits = {"train": episodes[:60], "validation": episodes[60:]}
    pairs = [whole(a, b, len(a) > len(b)) for part in splits.values() for a in part[:30] for b in part[30:36]]
    dataset, lengths = data_cards.write_dataset(tmp_path / "d", splits, pairs), {e.episode_id: len(e) for e in episodes}
    for given, least, most in ((None, -0.4, 0.4), ("sum", 0.9, 1)):
        settings = trainer.BTSettings(data=dataset.root, steps=100, hidden_size=16, lengths=given)
        run = trainer.train(settings, tmp_path / str(given))
        assert ("add --lengths sum" in capsys.readouterr().err) == (given is None)
        scored = [(e.score, lengths[e.episode_id]) for e in trainer.score_episodes(run) if e.split == "validation"]
        assert least < spearmanr(*zip(*scored, strict=True))[0] <= most
        assert (run.metrics["accuracy"]["validation"]["t"] > 0.9) == (given == "sum")


class Lamps(data_cards.EpisodeSource):
    """The brighter the wrist camera, the better. The first camera is lower, and shows nothing of that."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.light = rng.permutation(np.linspace(30, 220, 12)).astype(np.uint8)
        arrays = {"observations": np.zeros((4, 1)), "actions": np.zeros((4, 1))}
        self.episodes = [Episode(task="t", policy="p", seed=n, **arrays) for n in range(12)]

    def tasks(self):
        return {"t": "t"}

    def facts(self):
        return Facts(cameras=["top", "wrist_cam"])

    def recordings(self):
        for episode, light in zip(self.episodes, self.light, strict=True):
            frames = {"top": np.full((4, 32, 32, 3), 99, np.uint8), "wrist_cam": np.full((4, 40, 32, 3), light)}
            videos = {camera: encode_video(pixels) for camera, pixels in frames.items()}
            yield data_cards.Recording(episode, "train" if episode.seed < 8 else "validation", videos)

    def pairs(self):
        for group in (self.episodes[:8], self.episodes[8:]):
            yield from (
                whole(a, b, self.light[a.seed] > self.light[b.seed]) for a in group for b in group if a is not b
            )


@pytest.fixture
def lamps(tmp_path):
    return data_cards.import_episodes(Lamps, tmp_path / "lamps")


def views(dataset, episode):
    return {c: decode_video(dict(dataset.iter_videos("train", c))[episode.episode_id]) for c in dataset.cameras}


@pytest.mark.slow
def test_a_model_sees_the_cameras_that_it_is_given(lamps, tmp_path):
    found, small = {}, {"data": lamps.root, "steps": 40, "hidden_size": 16}
    for cameras in (None, "Wrist-Cam", "top, wrist_cam"):
        run = trainer.train(trainer.BTSettings(cameras=cameras, **small), tmp_path / str(cameras))
        found[cameras] = run.metrics["accuracy"]["validation"]["t"]
    assert found.pop(None) == 0.5
    assert min(found.values()) > 0.8
    assert "videos_wrist_cam/train-00000.parquet" in run.config["files"]
    model, episode = trainer.load_reward(run), lamps.episodes()[0]
    given = episode.observations, episode.actions, "t"
    stored = model.step_rewards(lamps, "t")[episode.episode_id]
    np.testing.assert_allclose(model.rewards(*given, frames=views(lamps, episode)), stored, rtol=1e-5)
    with pytest.raises(PrefkitError, match="top, wrist_cam"):
        model.rewards(*given, frames=views(lamps, episode)["top"])
    with pytest.raises(PrefkitError, match="wrist_cam"):
        trainer.train(trainer.BTSettings(cameras="wrist", **small), tmp_path / "refused")


@pytest.mark.slow
def test_a_pretrained_encoder_runs_once_for_each_video(lamps, tmp_path, monkeypatch):
    features.frame_features(np.zeros((1, 8, 8, 3), np.uint8), ENCODER)  # Fetched before the cache is moved.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    settings = trainer.BTSettings(data=lamps.root, cameras="wrist_cam", image_encoder=ENCODER, steps=60, hidden_size=16)
    run = trainer.train(settings, tmp_path / "run")
    assert run.metrics["accuracy"]["validation"]["t"] > 0.8
    assert len(list(tmp_path.glob("cache/prefkit/features/*.npy"))) == 12
    model, episode = trainer.load_reward(run), lamps.episodes()[0]
    fresh = model.rewards(episode.observations, episode.actions, "t", frames=views(lamps, episode))
    first = [torch.tensor(each[:1]) for each in (episode.observations, episode.actions)]
    seen = {camera: torch.tensor(frames[:1]) for camera, frames in views(lamps, episode).items()}
    assert model(*first, ["t"], frames=seen).item() == pytest.approx(fresh[0], rel=1e-4)
    monkeypatch.setattr(features, "frame_features", None)
    np.testing.assert_allclose(model.step_rewards(lamps, "t")[episode.episode_id], fresh, rtol=1e-4)
    model.spec.image_encoder_digest = "of other weights"
    with pytest.raises(PrefkitError, match="no longer the encoder"):
        model.step_rewards(lamps, "t")


def test_features_are_those_of_transformers_own_processing():
    import transformers

    frame = np.random.default_rng(0).integers(255, size=(1, 224, 224, 3), dtype=np.uint8)
    pixels = (frame / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(ENCODER)(torch.tensor(pixels).permute(0, 3, 1, 2).float())[0]
    top_right = states[0, 1:].view(16, 16, -1)[:8, 8:].mean((0, 1))
    np.testing.assert_allclose(features.frame_features(frame, ENCODER).reshape(-1, 2, 2)[:, 0, 1], top_right, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["robomimic", "lerobot"])
def test_recordings_without_actions_give_a_reward_and_no_policy(recordings, tmp_path, layout):
    if layout == "robomimic":
        with h5py.File(source := recordings.robomimic(tmp_path / "demos.hdf5"), "a") as file:
            for demo in file["data"].values():
                del demo["actions"]
    else:
        path = (source := recordings.lerobot(tmp_path / "demos", "v3.0")) / "meta/info.json"
        del (info := json.loads(path.read_text()))["features"]["action"]
        path.write_text(json.dumps(info))
        for table in source.glob("data/*/*.parquet"):
            pq.write_table(pq.read_table(table).drop_columns("action"), table)
    dataset = data_cards.import_source(source, tmp_path / "d", data_cards.ImportSettings(instruction="lift"))
    assert [len(e) for e in dataset.episodes()] == [
        recordings.length(e.attributes["source_index"]) for e in dataset.episodes()
    ]
    annotators.propose(dataset, annotators.ProposeSettings(pairs=30, segment_length=4))
    annotators.annotate(dataset.root, "oracle", annotators.AnnotateSettings(teacher="oracle"))
    given = {"data": dataset.root, "labels": "oracle", "steps": 100}
    run = trainer.train(trainer.BTSettings(inputs="state", hidden_size=16, **given), tmp_path / "run")
    assert run.metrics["accuracy"]["train"]["lift"] > 0.9
    assert trainer.load_reward(run).rewards(recordings.states(0), None, "lift").shape == (7,)
    acted = (
        recordings.robomimic(tmp_path / "a.hdf5")
        if layout == "robomimic"
        else recordings.lerobot(tmp_path / "a", "v3.0")
    )
    other = data_cards.import_source(acted, tmp_path / "acted", data_cards.ImportSettings(instruction="lift"))
    assert len(trainer.score_episodes(run, data=other)) == 12
    with pytest.raises(PrefkitError, match="has no actions, so no policy"):
        trainer.train(trainer.PPLSettings(**given), tmp_path / "refused")


@pytest.mark.slow
def test_explain_gives_the_reward_and_its_projection_on_each_reason(metaworld_data, command, tmp_path):
    run = trainer.train(trainer.ReCouPLeSettings(data=metaworld_data.root, steps=20, hidden_size=16), tmp_path / "run")
    model, episode = trainer.load_reward(run), metaworld_data.episodes("validation")[0]
    printed = json.loads(command("pref-train", "explain", run, "--episode", episode.episode_id.upper(), "--json"))
    rewards = model.step_rewards(metaworld_data, episode.task, split="validation")[episode.episode_id]
    np.testing.assert_allclose(printed["rewards"], rewards, rtol=1e-4, atol=1e-6)
    picture, table = printed["files"]
    assert Image.open(picture).height > 650, "a row of frames and two panels"
    with (tmp_path / table).open() as file:
        rows = list(csv.DictReader(file))
    sentence = metaworld_data.manifest.tasks[episode.task].instruction
    theta, language = embed_sentences([sentence], model.spec.language_model)[0], model.spec.language_model
    assert len(printed["shares"]) > 2
    for key, share in printed["shares"].items():
        psi = embed_sentences(model.spec.reasons[key].sentences, language).mean(0)
        q = model.along(psi).rewards(episode.observations, episode.actions, episode.task)
        part = q * float(psi @ theta / (psi @ psi))
        np.testing.assert_allclose([float(r["reward"]) for r in rows if r["along"] == key], part, rtol=1e-3, atol=1e-5)
        assert share == pytest.approx(np.polyfit(rewards, part, 1)[0], abs=1e-3)
    assert "has no episode '7'" in command("pref-train", "explain", run, "--episode", 7, fails=True)
