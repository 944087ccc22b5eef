from dataclasses import replace

import numpy as np
import pytest

import datagen
from annotators import Segment
from data_cards import PrefkitError, decode_video
from datagen.maniskill import vulkan
from datagen.registry import redrawing, redrawing_for_people

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def render(maniskill_data):
    renderer = redrawing_for_people(maniskill_data)
    yield renderer
    renderer.close()


def masks(frames):
    """Red, green and blue."""
    frames = frames.astype(int)
    return [2 * frames[..., channel] > frames.sum(axis=-1) + 60 for channel in range(3)]


def test_clips_show_the_goal_and_the_true_colours_and_stored_videos_no_goal(render, maniskill_data):
    assert redrawing(maniskill_data) is None
    assert list(render.views) == ["front", "side"]
    for split in ("validation", "test_swapped"):
        videos = dict(maniskill_data.iter_videos(split))
        for episode in maniskill_data.episodes(split)[::2]:
            segment = Segment(episode, None, 0, 2)
            front, side = (render.view(name)(segment) for name in render.views)
            assert front.shape == side.shape == (3, 320, 320, 3)
            assert np.array_equal(front, render(segment))
            assert not np.array_equal(front, side)
            red, green, blue = masks(front)
            assert min(green.sum(), masks(side)[1].sum()) > 300
            assert (red.sum() > blue.sum()) == (episode.attributes["large_color"] == "red")
            assert not masks(decode_video(videos[episode.episode_id]))[1].any()


def test_a_cube_ends_on_the_line_that_is_drawn(render, maniskill_data):
    for episode in maniskill_data.episodes(tasks=["push"]):
        color = episode.attributes["large_color"] == "red"
        frames = render.view("front")(Segment(episode, None, len(episode), 0))
        red, green, blue = (np.nonzero(mask[0])[0] for mask in masks(frames))
        moved, other = (red, blue) if color == (episode.attributes["target"] == "large") else (blue, red)
        assert moved.min() < green.mean() < moved.max() + 15
        assert other.max() < green.min()


def test_drawing_goes_on_after_a_refusal_and_after_the_worker_dies(maniskill_data):
    simulator, episode = datagen.load_simulator("maniskill"), maniskill_data.episodes()[0]
    segment = Segment(episode, None, 3, 0)
    with pytest.raises(PrefkitError, match="simulator states"):
        simulator(Segment(replace(episode, sim_states=None), None, 0, 0))
    with pytest.raises(PrefkitError, match=r"'top'.*front"):
        simulator.view("top")
    before = simulator(segment)
    (child,) = simulator._painter._children.values()
    child.kill()
    with pytest.raises(PrefkitError, match="SIGKILL"):
        simulator(segment)
    assert np.array_equal(simulator(segment), before)
    simulator.close()


def test_a_clip_without_a_driver_advises_no_flag_of_the_generator(maniskill_data, monkeypatch, tmp_path):
    monkeypatch.setattr(vulkan, "installed_driver", lambda: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PREFKIT_FETCH_DRIVER", "0")
    vulkan.find_driver.cache_clear()
    with pytest.raises(PrefkitError, match="PREFKIT_FETCH_DRIVER") as refusal:
        datagen.load_simulator("maniskill")(Segment(maniskill_data.episodes()[0], None, 0, 0))
    assert "--" not in str(refusal.value)


def test_without_a_driver_people_get_the_stored_videos_and_a_warning(maniskill_data, monkeypatch, capsys):
    monkeypatch.setattr("datagen.maniskill.simulator.installed_driver", lambda: None)
    assert redrawing_for_people(maniskill_data) is None
    assert "Vulkan" in capsys.readouterr().err
