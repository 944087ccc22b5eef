"""A pixel model scales frames to a size of its own, wherever they come from."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

import data_cards
import trainer
from data_cards import Episode, Facts, Pair, PrefkitError, decode_video, encode_video
from trainer.core.inputs import FrameLayout

SMALL = {"steps": 30, "batch_size": 4, "hidden_size": 16}


class Stripes(data_cards.EpisodeSource):
    """The wider the white stripe, the better. ``sizes`` are the cameras' heights and widths."""

    def __init__(self, steps=4, **sizes):
        self.sizes, arrays = sizes, {"observations": np.zeros((steps, 1)), "actions": np.zeros((steps, 1))}
        self.episodes = [Episode(task="t", policy="p", seed=n, **arrays) for n in range(3)]

    def tasks(self):
        return {"t": "t"}

    def facts(self):
        return Facts(cameras=list(self.sizes))

    def recordings(self):
        for episode in self.episodes:
            videos = {}
            for camera, (height, width) in self.sizes.items():
                frame = np.zeros((height, width, 3), np.uint8)
                frame[:, : episode.seed * width // 2] = 255
                videos[camera] = encode_video(np.broadcast_to(frame, (len(episode), *frame.shape)))
            yield data_cards.Recording(episode, "train", videos)

    def pairs(self):
        for a, b in zip(self.episodes[1:], self.episodes, strict=False):
            sides = {"episode_a": a.episode_id, "start_a": 0, "episode_b": b.episode_id, "start_b": 0}
            yield Pair(task="t", instruction="t", **sides, length=len(a), label=1, annotator="t")


@pytest.fixture
def filmed(tmp_path, monkeypatch):
    monkeypatch.setattr("data_cards.card.body.add_pictures", lambda draft, facts: {})
    return lambda name, **sizes: data_cards.import_episodes(Stripes(**sizes), tmp_path / name)


def test_a_scaled_frame_is_pillows():
    frame = np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype=np.uint8)
    theirs = np.asarray(Image.fromarray(frame).resize((96, 72), Image.Resampling.BILINEAR))
    np.testing.assert_allclose(FrameLayout((None,), (72, 96)).frames([torch.from_numpy(frame)]).int(), theirs, atol=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "given", "seen"),
    [
        ((128, 128), None, (128, 128)),
        ((361, 203), None, (96, 54)),
        ((480, 640), 200, (150, 200)),
        ((40, 60), 99, (40, 60)),
    ],
)
def test_only_large_frames_are_scaled_and_they_keep_their_shape(filmed, tmp_path, source, given, seen):
    settings = trainer.BTSettings(data=filmed("d", top=source).root, image_size=given, **SMALL | {"steps": 1})
    assert trainer.load_reward(trainer.train(settings, tmp_path / "run")).spec.frame_size == seen


@pytest.mark.slow
def test_every_use_of_a_model_scales_each_camera_alike(filmed, tmp_path):
    dataset = filmed("large", top=(480, 640), wrist=(64, 48))
    run = trainer.train(trainer.BTSettings(data=dataset.root, cameras="top,wrist", **SMALL), tmp_path / "run")
    model, episode = trainer.load_reward(run), dataset.episodes()[1]
    assert (model.spec.view_sizes, run.metrics["accuracy"]["train"]) == ([(72, 96), (64, 48)], {"t": 1})
    frames = {c: decode_video(dict(dataset.iter_videos("train", c))[episode.episode_id]) for c in dataset.cameras}
    arrays, tensors = (episode.observations, episode.actions), {c: torch.tensor(view) for c, view in frames.items()}
    for rewards in (
        model.rewards(*arrays, "t", frames=frames),
        model(*map(torch.tensor, arrays), "t", frames=tensors).detach(),
        trainer.explain_episode(run, episode.episode_id, tmp_path).rewards,
    ):
        np.testing.assert_allclose(rewards, model.step_rewards(dataset, "t")[episode.episode_id], atol=1e-5)
    other = filmed("other", top=(240, 320), wrist=(256, 192))
    ours, theirs = ([each.score for each in trainer.score_episodes(run, data=data)] for data in (dataset, other))
    np.testing.assert_allclose(theirs, ours, atol=0.1 * np.ptp(ours))
    with pytest.raises(PrefkitError, match="96x72, not of 48x64"):
        trainer.score_episodes(run, data=filmed("swapped", top=(64, 48), wrist=(480, 640)))


@pytest.mark.slow
def test_an_episode_is_never_held_at_its_sources_size(filmed, tmp_path):
    dataset = filmed("d", steps=40, top=(480, 640))
    run = trainer.train(trainer.BTSettings(data=dataset.root, **SMALL | {"steps": 1}), tmp_path / "run")
    tracemalloc.start()
    try:
        trainer.explain_episode(run, dataset.episodes()[0].episode_id)
        trainer.score_episodes(run)
        assert tracemalloc.get_traced_memory()[1] < 40 * 480 * 640 * 3 / 4
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_a_run_of_the_first_releases_sees_the_sizes_that_it_was_trained_on(filmed, tmp_path):
    dataset = filmed("d", top=(120, 160), wrist=(64, 48))
    settings = trainer.BTSettings(data=dataset.root, cameras="top,wrist", image_size=160, **SMALL | {"steps": 1})
    scores = trainer.score_episodes(run := trainer.train(settings, tmp_path / "run"))
    del run.config["model"]["view_sizes"]
    (run.path / "config.json").write_text(json.dumps(run.config))
    assert trainer.score_episodes(run.path) == scores
    with pytest.raises(PrefkitError, match=r"\(120, 208\)"):
        trainer.score_episodes(run.path, data=filmed("other", top=(240, 320), wrist=(64, 48)))
