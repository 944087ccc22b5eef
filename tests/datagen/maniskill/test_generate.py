import json
from dataclasses import replace

import numpy as np
import pytest
from filelock import FileLock

import data_cards
from data_cards import PrefkitError, decode_video
from datagen import ManiSkillSettings, generate_maniskill
from datagen.maniskill import planner, shards
from datagen.maniskill.planner import PlanFailedError
from datagen.maniskill.scenes import Variant
from datagen.maniskill.shards import plan_shards
from datagen.maniskill.tasks import TASKS

SETTINGS = ManiSkillSettings(tasks="pick,push", swap_colors=True, pairs=2, eval_pairs=2, confound=0.5, image_size=64)


@pytest.fixture(scope="module")
def dataset(shared_folder):
    with FileLock(shared_folder / "maniskill.lock"):
        return generate_maniskill(SETTINGS, shared_folder / "maniskill", workers=1)


def columns(dataset, suffix):
    return [i for i, name in enumerate(dataset.manifest.tasks["pick"].observation_fields) if name.endswith(suffix)]


def area(frame, channel):
    return int((frame[..., channel].astype(int) - frame[..., 1] > 70).sum())


@pytest.mark.slow
def test_it_is_valid_and_says_how_it_was_made(dataset, driver):
    assert data_cards.validate(dataset.root) == []
    generator = json.loads((dataset.root / "manifest.json").read_text())["generator"]
    assert generator["settings"]["robot_mesh"] == ("simplified" if driver.software else "full")
    assert generator["counts"]["pick_layouts_drawn"] >= 4
    assert dataset.read_file("assets/pairs.png").startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_winner_moves_the_larger_cube_from_the_same_layout(dataset):
    sizes, xs = columns(dataset, "half_size"), [i - 7 for i in columns(dataset, "half_size")]
    for split in dataset.splits:
        episodes = {episode.episode_id: episode for episode in dataset.episodes(split)}
        for pair in dataset.pairs(split):
            a, b = episodes[pair.episode_a], episodes[pair.episode_b]
            np.testing.assert_array_equal(a.sim_states[0], b.sim_states[0])
            moved = []
            for seen in (a.observations, b.observations):
                travel = [np.linalg.norm(seen[-1, x : x + 3] - seen[0, x : x + 3]) for x in xs]
                moved.append(seen[0, sizes[np.argmax(travel)]])
            assert moved[0] != moved[1]
            assert pair.label == (moved[0] > moved[1])
            assert (pair.length, pair.reason) == (64, "the cube is larger")


@pytest.mark.slow
def test_twins_differ_in_colour_and_nothing_else(dataset):
    red, blue = columns(dataset, "_red"), columns(dataset, "_blue")
    for usual, twin in zip(dataset.episodes("validation"), dataset.episodes("test_swapped"), strict=True):
        assert usual.attributes["large_color"] == {"pick": "red", "push": "blue"}[usual.task]
        restored = twin.observations.copy()
        restored[:, red + blue] = twin.observations[:, blue + red]
        np.testing.assert_array_equal(restored, usual.observations)
        np.testing.assert_array_equal(twin.actions, usual.actions)
        assert twin.episode_id != usual.episode_id
    for usual, twin in zip(dataset.pairs("validation"), dataset.pairs("test_swapped"), strict=True):
        assert replace(twin, episode_a=usual.episode_a, episode_b=usual.episode_b, pair_id=usual.pair_id) == usual


@pytest.mark.slow
def test_videos_show_each_observation_in_the_stated_colours(dataset):
    for split in dataset.splits:
        videos = dict(dataset.iter_videos(split))
        for episode in dataset.episodes(split):
            frames = decode_video(videos[episode.episode_id])
            assert frames.shape == (len(episode.observations), 64, 64, 3)
            larger = "red" if area(frames[0], 0) > area(frames[0], 2) else "blue"
            assert larger == episode.attributes["large_color"]
    assert sorted(e.attributes["large_color"] for e in dataset.episodes(tasks=["pick"])) == ["blue"] * 2 + ["red"] * 2


@pytest.mark.slow
def test_frame_t_shows_state_t_in_an_episode_and_in_its_twin(dataset, drawn_elsewhere):
    mesh = dataset.manifest.generator.settings["robot_mesh"]
    usual, twin = (dataset.episodes(split)[0] for split in ("validation", "test_swapped"))
    np.testing.assert_array_equal(usual.sim_states, twin.sim_states)
    for split, episode in (("validation", usual), ("test_swapped", twin)):
        stored = decode_video(dict(dataset.iter_videos(split))[episode.episode_id]).astype(float)
        drawn = drawn_elsewhere(64, mesh, usual.sim_states, episode.attributes["large_color"])
        errors = [np.square(stored[1:-1] - drawn[shift : len(drawn) - 2 + shift]).mean() for shift in range(3)]
        assert errors[1] < min(errors[0], errors[2])


@pytest.mark.slow
def test_two_workers_give_the_same_files_as_one(dataset, tmp_path):
    assert generate_maniskill(SETTINGS, tmp_path / "two", workers=2).manifest.files == dataset.manifest.files


@pytest.mark.slow
def test_a_tasks_rows_depend_neither_on_other_tasks_nor_on_rendering(dataset):
    alone = plan_shards(SETTINGS.model_copy(update={"tasks": ("push",)}), camera=None)[-1]
    (file,) = shards.make_shard(alone).files
    assert file.content == dataset.read_file("episodes/train-00001.parquet")


def test_confound_is_an_exact_share_and_lowering_it_only_recolours_more():
    usual = [np.array(Variant().values(TASKS["push"], 40, share, 0)) == "blue" for share in (0, 0.5, 0.9, 1)]
    assert [mask.sum() for mask in usual] == [0, 20, 36, 40]
    assert (usual[1] <= usual[2]).all()


@pytest.mark.parametrize("failures", [1, 1000])
def test_failed_plans_are_redrawn_counted_and_bounded(monkeypatch, failures):
    real, calls = planner.plan_actions, []

    def unreliable(*arguments):
        calls.append(arguments)
        if len(calls) <= failures:
            raise PlanFailedError
        return real(*arguments)

    monkeypatch.setattr(planner, "plan_actions", unreliable)
    plan = plan_shards(ManiSkillSettings(tasks="pull", pairs=1), camera=None)[-1]
    if failures == 1:
        counts = shards.make_shard(plan).counts
        assert counts == {"pull_layouts_drawn": 2, "pull_large_cube_failures": 1, "pull_small_cube_failures": 0}
    else:
        with pytest.raises(PrefkitError, match=r"10 .*pull"):
            shards.make_shard(plan)
        assert len(calls) == 20


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tasks": "pick,psuh"}, "'psuh'.*'push'"),
        ({"confound": 1.5}, "--confound"),
        ({"confound": -0.1}, "--confound"),
        ({"confound": float("nan")}, "--confound"),
        ({"image_size": 85}, "--image-size"),
        ({"pairs": 0}, "--pairs"),
    ],
)
def test_bad_settings_are_named(given, message):
    with pytest.raises(PrefkitError, match=message):
        ManiSkillSettings(**given)
