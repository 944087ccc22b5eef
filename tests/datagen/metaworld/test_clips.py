from dataclasses import replace

import numpy as np
import pytest

from annotators import Segment
from data_cards import PrefkitError
from datagen import MetaWorldEnv, MetaWorldRenderer
from datagen.metaworld import rendering, tasks
from datagen.metaworld.behavior import expert
from datagen.metaworld.rendering import HEIGHT, WIDTH
from datagen.metaworld.rollout import MetaWorldRecorder
from datagen.metaworld.tasks import GOAL, HAND, INSTRUCTIONS, OBJECT
from datagen.registry import redrawing


@pytest.fixture(scope="module")
def render():
    renderer = MetaWorldRenderer()
    yield renderer
    renderer.close()


def ball(render, task):
    shapes = render._scene(task, WIDTH, HEIGHT).shapes
    return shapes.geoms[shapes.ngeom - 1].pos


def expert_episode(task):
    return MetaWorldRecorder(MetaWorldEnv(task), 0).play(expert(task), 250, until_success=True).episode("expert")


@pytest.mark.slow
def test_the_scene_is_the_stored_observation(render, metaworld_data):
    for episode in metaworld_data.episodes()[::3]:
        frames = render(Segment(episode, None, 62, 2))
        data, observation = render._scene(episode.task, WIDTH, HEIGHT).env.sim.data, episode.observations[64]
        assert frames.shape == (3, 288, 384, 3)
        assert data.body("hand").xpos == pytest.approx(observation[HAND], abs=1e-4)
        assert data.body("obj").xpos == pytest.approx(observation[OBJECT], abs=1e-4)
        assert ball(render, episode.task) == pytest.approx(observation[GOAL], abs=1e-4)


@pytest.mark.slow
def test_frames_are_upright_and_do_not_depend_on_earlier_clips(render, metaworld_data):
    first, *_, other = (Segment(episode, None, 0, 0) for episode in metaworld_data.episodes())
    before, between, after = render(first)[0], render(other)[0], render(first)[0]
    assert np.array_equal(before, after)
    assert not np.array_equal(before, between)
    assert before[0, -1].max() == 0  # The black sky,
    assert before[-1, 192, 0] > before[-1, 192, 2] > 0  # and the brown table.


@pytest.mark.slow
def test_another_layout_is_refused(render, metaworld_data):
    episode = metaworld_data.episodes()[0]
    for changes, message in (({"seed": episode.seed + 1}, "manifest.json"), ({"sim_states": None}, "simulator states")):
        with pytest.raises(PrefkitError, match=message):
            render(Segment(replace(episode, **changes), None, 0, 1))


@pytest.mark.slow
def test_each_way_to_draw_has_the_same_two_views(render, metaworld_data):
    segment, drawing = Segment(metaworld_data.episodes()[0], None, 5, 1), redrawing(metaworld_data)
    side, corner = (render.view(name)(segment) for name in ("side", "corner"))
    assert np.array_equal(side, render(segment))
    assert not np.array_equal(side, corner)
    for renderer in (render, drawing, drawing.simulator):
        assert list(renderer.views) == ["side", "corner"]
        assert np.array_equal(renderer.view("corner")(segment), corner)
        with pytest.raises(PrefkitError, match=r"'top'.*corner"):
            renderer.view("top")
    drawing.close()
    assert np.array_equal(render(segment), side)  # Closing one renderer leaves another whole.


def test_the_goal_of_pick_out_of_hole_is_above_the_table(render):
    episode = expert_episode("pick-out-of-hole")
    frame = render(Segment(episode, None, 0, 0))[0].astype(int)
    assert ball(render, episode.task) == pytest.approx(episode.observations[0, GOAL], abs=1e-4)
    assert ball(render, episode.task)[2] > 0.1
    assert (frame[..., 1] > frame[..., 0] + frame[..., 2] + 30).sum() > 50


@pytest.mark.slow
@pytest.mark.parametrize("task", ["hand-insert", "sweep-into", "push-back", "button-press-wall"])
def test_objects_walls_and_holes_stand_out_from_the_table(render, task):
    frame = render(Segment(expert_episode(task), None, 0, 0))[0, 100:].astype(int)
    red, green, blue = frame.transpose(2, 0, 1)
    assert ((red > 150) & (green > 120) & (blue < 60)).sum() > 100
    if task.endswith("wall"):
        assert (frame.min(axis=2) > 150).sum() > 1000
    elif task != "push-back":
        assert (frame.max(axis=2) < 40).sum() > 200


def test_a_pressed_button_shows_through_the_coffee_machine(render):
    episode = MetaWorldRecorder(MetaWorldEnv("coffee-button"), 0).play(expert("coffee-button"), 120).episode("expert")
    assert episode.sim_states[-1, -1] > 0.05
    red, green, blue = render(Segment(episode, None, 120, 0))[0].astype(int).transpose(2, 0, 1)
    assert ((red > blue + 50) & (green > blue + 50)).sum() > 200


def test_the_tables_name_real_tasks():
    named = {*tasks._CAMERAS, *rendering.UNMARKED, *rendering._RAISED, *rendering._WITH_HOLE}
    assert named | {task for task, _ in rendering._BY_TASK_AND_BODY} <= set(INSTRUCTIONS)
