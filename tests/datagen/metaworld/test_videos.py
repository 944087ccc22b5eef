import io
import json

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from annotators import Segment
from data_cards import PrefkitError, decode_video, open_dataset, validate
from data_cards.store.writer import DatasetWriter
from datagen import MetaWorldRenderer, MetaWorldSettings, generate_metaworld
from datagen.metaworld.rendering import find_device, video_files
from datagen.registry import redrawing, redrawing_for_people
from datagen.workers import Job, WorkerPool

STATE = {"tasks": "pick-place,drawer-open", "episodes": 3, "eval_episodes": 2, "pairs": 6, "eval_pairs": 2}
STATE |= {"segment_length": 16, "episode_length": 32, "values": False}
RGB = STATE | {"obs": "rgb", "image_size": 96}


def checksums(dataset):
    return {path: file.sha256 for path, file in dataset.manifest.files.items() if path.endswith(".parquet")}


@pytest.fixture(scope="module")
def filmed(tmp_path_factory):
    return generate_metaworld(MetaWorldSettings(**RGB), tmp_path_factory.mktemp("rgb") / "data", workers=1)


@pytest.mark.slow
def test_each_frame_shows_its_own_step_from_its_own_camera(filmed):
    assert validate(filmed) == []
    assert (filmed.manifest.facts.cameras, filmed.manifest.facts.fps) == (["side", "corner"], 80)
    render = MetaWorldRenderer()
    for camera in render.views:
        videos = dict(filmed.iter_videos("train", camera))
        for episode in filmed.episodes()[::3]:
            with av.open(io.BytesIO(videos[episode.episode_id])) as container:
                assert container.streams.video[0].average_rate == 80
            stored = decode_video(videos[episode.episode_id])
            assert stored.shape == (33, 96, 96, 3)
            keys = [(view, step) for view in render.views for step in (0, 16, 32)]
            clips = [render.view(view)(Segment(episode, None, step, 0))[0] for view, step in keys]
            small = np.array([Image.fromarray(clip).reduce(4) for clip in clips], dtype=float)
            for step in (0, 16, 32):
                errors = np.abs(small - stored[step, 12:84]).mean(axis=(1, 2, 3))
                assert keys[errors.argmin()] == (camera, step)
    render.close()


@pytest.mark.slow
def test_with_a_stride_each_frame_that_is_drawn_is_held(filmed):
    episode = filmed.episodes()[0]
    with WorkerPool(1) as pool:
        job = ["corner"], 96, *pool.map([Job("device", find_device, ())])
        ((file,),) = pool.map([Job("videos", video_files, (*job, "train", 0, [episode], 16))])
    held = decode_video(pq.read_table(io.BytesIO(file.content))["video"][0]["bytes"].as_py()).astype(float)
    every = decode_video(dict(filmed.iter_videos("train", "corner"))[episode.episode_id])[::16]
    assert [np.abs(every - frame).mean((1, 2, 3)).argmin() for frame in held] == [0] * 16 + [1] * 16 + [2]


@pytest.mark.slow
def test_videos_change_no_episode_and_no_pair(filmed, tmp_path):
    plain = generate_metaworld(MetaWorldSettings(**STATE), tmp_path / "data", workers=1)
    assert checksums(plain) == {path: sha for path, sha in checksums(filmed).items() if not path.startswith("videos")}
    assert (plain.manifest.facts.cameras, "av" in plain.manifest.versions) == ([], False)
    for settings, folder in ((RGB, plain.root), (STATE, filmed.root), (RGB | {"cameras": "side"}, filmed.root)):
        with pytest.raises(PrefkitError, match="--overwrite"):
            generate_metaworld(MetaWorldSettings(**settings), folder, workers=1)


@pytest.mark.slow
def test_two_workers_finish_an_interrupted_dataset_with_the_same_bytes(filmed, tmp_path, monkeypatch, capsys):
    add_shard = DatasetWriter.add_shard

    def interrupt(writer, name, shard):
        add_shard(writer, name, shard)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DatasetWriter, "add_shard", interrupt)
        generate_metaworld(MetaWorldSettings(**RGB), tmp_path / "data", workers=1)
    with pytest.raises(PrefkitError, match="unfinished"):
        generate_metaworld(MetaWorldSettings(**STATE), tmp_path / "data", workers=1)
    assert checksums(generate_metaworld(MetaWorldSettings(**RGB), tmp_path / "data", workers=2)) == checksums(filmed)
    assert "1 of 4" in capsys.readouterr().err


@pytest.mark.slow
def test_one_camera_alone_is_the_default_one(filmed, command, tmp_path):
    command(*MetaWorldSettings(**RGB, cameras="corner").command("pref-gen metaworld").split(), "--workers", 1)
    dataset = open_dataset(tmp_path / "data/metaworld")
    assert dataset.manifest.camera_configs() == {"corner": "videos"}
    assert dict(dataset.iter_videos("train")) == dict(filmed.iter_videos("train", "corner"))


@pytest.mark.slow
def test_a_pixel_reward_trains_on_both_cameras(filmed, command, tmp_path):
    command("pref-train", "bt", "--data", filmed.root, "--cameras", "side,corner", "--steps", 2, "--out", "run")
    assert json.loads((tmp_path / "run/config.json").read_text())["settings"]["cameras"] == ["side", "corner"]


@pytest.mark.slow
def test_people_get_full_size_clips_and_teachers_the_videos(filmed):
    assert redrawing(filmed) is None
    render = redrawing_for_people(filmed)
    assert render(Segment(filmed.episodes()[0], None, 0, 1)).shape == (2, 288, 384, 3)
    render.close()


@pytest.mark.slow
def test_a_node_that_draws_differently_is_refused(filmed):
    job = Job("videos", video_files, (["side"], 32, "another card", "train", 0, filmed.episodes()[:1]))
    with WorkerPool(1) as pool, pytest.raises(PrefkitError, match="another card"):
        pool.map([job])


def test_a_machine_that_cannot_draw_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    with pytest.raises(PrefkitError, match="MUJOCO_GL"):
        generate_metaworld(MetaWorldSettings(**RGB), tmp_path / "data", workers=1)
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image_size": 64}, "--image-size.*--obs rgb"),
        ({"cameras": "side"}, "--cameras.*--obs rgb"),
        ({"obs": "rgb", "cameras": "top"}, "--cameras.*side.*corner.*top"),
        ({"obs": "rgb", "cameras": "side,side"}, "--cameras.*side,side"),
        ({"obs": "rgb", "image_size": 2048}, "--image-size.*2048"),
    ],
)
def test_mistaken_flags_are_refused(settings, message):
    with pytest.raises(PrefkitError, match=message):
        MetaWorldSettings(**settings)
