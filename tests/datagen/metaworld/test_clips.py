from dataclasses import replace

import numpy as np
import pytest

from annotators import Segment
from data_cards import PrefkitError
from datagen import MetaWorldRenderer
from datagen.metaworld.tasks import GOAL, HAND, OBJECT


@pytest.fixture(scope="module")
def render():
    renderer = MetaWorldRenderer()
    yield renderer
    renderer.close()


def test_the_scene_is_the_stored_observation(render, metaworld_data):
    for episode in metaworld_data.episodes()[::3]:
        frames = render(Segment(episode, None, 62, 2))
        data, observation = render._stages[episode.task].env.sim.data, episode.observations[64]
        assert frames.shape == (3, 288, 384, 3)
        assert data.body("hand").xpos == pytest.approx(observation[HAND], abs=1e-4)
        assert data.body("obj").xpos == pytest.approx(observation[OBJECT], abs=1e-4)
        assert data.site("goal").xpos == pytest.approx(observation[GOAL], abs=1e-4)


def test_frames_are_upright_and_do_not_depend_on_earlier_clips(render, metaworld_data):
    first, *_, other = (Segment(episode, None, 0, 0) for episode in metaworld_data.episodes())
    before, between, after = render(first)[0], render(other)[0], render(first)[0]
    assert np.array_equal(before, after)
    assert not np.array_equal(before, between)
    assert before[0, -1].max() == 0  # The black sky,
    assert before[-1, 192, 0] > before[-1, 192, 2] > 0  # and the brown table.


def test_another_layout_is_refused(render, metaworld_data):
    episode = metaworld_data.episodes()[0]
    for changes, message in (({"seed": episode.seed + 1}, "differently"), ({"sim_states": None}, "no simulator")):
        with pytest.raises(PrefkitError, match=message):
            render(Segment(replace(episode, **changes), None, 0, 1))
