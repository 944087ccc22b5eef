"""``pref-gen gym``, with plain Gymnasium as the oracle."""

import json
import re
import shlex
import shutil
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import datagen
from annotators import AnnotateSettings, Segment, annotate
from annotators.pairs import queries_by_episode, windows
from data_cards import Episode, PrefkitError, decode_video, open_dataset, validate
from data_cards.format.spaces import ActionColumns

SMALL = "--episodes 24 --eval-episodes 2 --pairs 30 --eval-pairs 1 --segment-length 4"


@pytest.mark.slow
def test_the_cards_command_makes_the_same_rows_with_other_workers(worlds, command):
    flags = f"""--policy worlds:by_lane --policy random --env-kwargs '{{"pace": 0.3}}' --reasons argmax {SMALL}"""
    command("pref-gen", "gym", "worlds:Walk-v0", *shlex.split(flags), "--workers", 1)
    dataset = open_dataset("data/gym")
    command(*shlex.split(dataset.manifest.generator.command), "--out", "again", "--workers", 2)
    assert open_dataset("again").manifest == dataset.manifest
    assert validate(dataset) == []
    assert {pair.reason_key for pair in dataset.pairs() if pair.label != 0.5} == {"reward_ctrl", "other_terms"}


def test_nested_spaces_become_named_columns_and_episodes_end_early(worlds, made):
    dataset = made("worlds:Walk-v0", "worlds:by_lane", episodes=12, instruction="Get there")
    info = dataset.manifest.tasks["walk"]
    assert (info.instruction, info.action_fields) == ("Get there", ["push_0"])
    assert info.observation_fields == ["where_0", "lane_0", "lane_1", "lane_2"]
    assert {episode.terminated for episode in dataset.episodes()} == {True, False}
    for episode in dataset.episodes():
        start, _ = gymnasium.make("Walk-v0").reset(seed=episode.seed)
        np.testing.assert_allclose(
            episode.observations[0], [start["where"].item(), *np.eye(3)[start["lane"]]], rtol=1e-6
        )
        np.testing.assert_allclose(np.diff(episode.observations[:, 0]), 0.2 * episode.actions[:, 0], atol=1e-6)
        assert set(episode.policy_means.flat) == {0.5 + start["lane"] / 2}
        assert episode.success == episode.terminated == (episode.observations[-1, 0] >= 1)
        assert episode.success_step == (len(episode) - 1 if episode.success else None)


def test_a_fall_shortens_a_segment_so_that_cartpole_has_winners(worlds, made):
    dataset = made("CartPole-v1", "random", "worlds:lean", pairs=40, segment_length=16, episode_length=50)
    episodes = {episode.episode_id: episode for episode in dataset.episodes()}
    for pair in dataset.pairs():
        assert pair.label == (np.sign(pair.lengths[0] - pair.lengths[1]) + 1) / 2
        for name, start, length in pair.spans:
            assert length == 16 or (episodes[name].terminated and start + length == len(episodes[name]))
    assert {pair.label for pair in dataset.pairs()} == {0, 0.5, 1}
    for episode in episodes.values():
        leaning = episode.observations[:-1, 2:].sum(1) > 0
        expected = 0.5 if episode.policy == "random" else np.where(leaning == episode.actions[:, 0], 0.9, 0.1)
        np.testing.assert_allclose(np.exp(episode.log_probs), expected, rtol=1e-6)
        assert episode.success is None


@given(st.lists(st.integers(1, 4), min_size=2, max_size=5), st.integers(0, 99))
def test_every_pair_of_two_episodes_can_be_drawn_once(sizes, seed):
    groups = [[(episode, n) for n in range(size)] for episode, size in enumerate(sizes)]
    every = {frozenset((a, b)) for first in groups for other in groups for a in first for b in other if a[0] != b[0]}
    for count in (len(every), len(every) + 1):
        drawn = queries_by_episode(groups, count, np.random.default_rng(seed))
        assert (set(map(frozenset, drawn)), len(drawn)) == (every, len(every))


@given(st.integers(1, 40), st.integers(1, 40), st.booleans())
def test_windows_reach_every_step(steps, length, terminated):
    arrays = {"observations": np.zeros((steps, 1)), "actions": np.zeros((steps, 1))}
    found = windows(Episode(task="t", policy="p", terminated=terminated, **arrays), None, length, max(length // 2, 1))
    reached = {step for window in found for step in range(window.start, window.stop)}
    assert reached == set(range(steps if terminated or length <= steps else 0))


@pytest.mark.slow
def test_hoppers_reasons_name_its_own_terms_and_a_single_step_is_never_called_smooth(made):
    dataset = made("Hopper-v5", episodes=30, pairs=300, segment_length=8, reasons="softmax")
    assert {p.reason_key for p in dataset.pairs()} == {"reward_forward", "reward_ctrl", "reward_survive"}
    annotate(dataset, "smooth", AnnotateSettings(teacher="aspects", aspects="smooth"))
    outcomes = {(min(p.lengths) == 1, p.label == 0.5) for p in open_dataset(dataset.root).pairs("train", "smooth")}
    assert outcomes == {(True, True), (False, False)}


@pytest.mark.slow
def test_an_environment_that_workers_lack_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Mine-v0", replace(gymnasium.spec("CartPole-v1"), id="Mine-v0"))
    with pytest.raises(PrefkitError, match="MODULE:Mine-v0"):
        datagen.generate_gym(datagen.GymSettings(env_id="Mine-v0"), tmp_path / "data", workers=1)
    assert not (tmp_path / "data").exists()


@pytest.mark.slow
def test_videos_and_clips_show_each_observation(made):
    dataset = made("Pendulum-v1", obs="rgb", image_size=64, episode_length=12)
    episode, env = dataset.episodes()[0], gymnasium.make("Pendulum-v1", render_mode="rgb_array")
    env.reset(seed=episode.seed)
    frames = [env.render(), *((env.step(action), env.render())[1] for action in episode.actions)]
    simulator = datagen.load_simulator("gym", dataset.manifest.facts.simulator.arguments)
    drawn = simulator(Segment(episode, dataset.manifest.tasks["pendulum"], 0, 12))
    for shown in (decode_video(dict(dataset.iter_videos())[episode.episode_id]), drawn):
        theirs = np.array([Image.fromarray(frame).resize(shown.shape[1:3]) for frame in frames], dtype=float)
        nearest = [np.abs(theirs - frame).mean((1, 2, 3)).argmin() for frame in shown]
        assert nearest[4:] == list(range(4, 13))  # It starts too slowly for the first to be told apart.
    assert (dataset.manifest.facts.fps, validate(dataset)) == (30, [])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("Pendulm-v1", "Did you mean: `Pendulum`"),
        ("Walk-v0", "say MODULE:Walk-v0"),
        ("nowhere:Walk-v0", "No module named 'nowhere'"),
        ("""worlds:Walk-v0 --env-kwargs '{"observations": "text"}'""", "is a Text"),
        ("""worlds:Walk-v0 --env-kwargs '{"observations": "image"}'""", "columns, past the limit.*uint8"),
        ("""worlds:Walk-v0 --env-kwargs '{"actions": "text"}'""", "Text.* has no columns"),
        ("""worlds:Walk-v0 --env-kwargs '{"actions": "wide"}'""", "8,000 choices.*Box of floats"),
        ("worlds:Echo-v0 --policy worlds:by_part", "should return 3 probabilities"),
        ("CartPole-v1 --policy ./worlds.py:lean", "in the current folder"),
        ("""worlds:Walk-v0 --env-kwargs '{"seeded": false}' --segment-length 2""", "does not follow from reset"),
        ("worlds:Walk-v0 --env-kwargs pace=1", "should be a JSON object"),
        ("worlds:Walk-v0 --obs rgb", "no render mode rgb_array"),
        ("worlds:Walk-v0", "at most 12 steps"),
        ("CartPole-v1 --policy ppo.zip", "sb3:FILE.zip"),
        ("Pendulum-v1 --policy worlds:lean", "worlds:lean raised IndexError"),
        ("Acrobot-v1 --policy worlds:lean", "should return 3 probabilities"),
        ("CartPole-v1 --reasons softmax", "reports no terms"),
        ("CartPole-v1 --image-size 64", "no effect without --obs rgb"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*WARN")
def test_a_mistake_is_named_before_anything_is_written(worlds, command, tmp_path, words, message):
    assert re.search(message, command("pref-gen", "gym", *shlex.split(words), fails=True))
    assert not (tmp_path / "data").exists()


def test_an_edited_environment_is_not_passed_off_as_the_old_one(worlds, made):
    made("worlds:Walk-v0")
    worlds.write_text(worlds.read_text().replace("pace=0.2", "pace=0.25"))
    with pytest.raises(PrefkitError, match=r"worlds:Walk-v0.*--overwrite"):
        made("worlds:Walk-v0")


@pytest.mark.parametrize(
    ("actions", "sizes", "first"),
    [
        ("multi", [3, 2], 0),
        ("binary", [2, 2, 2], 0),
        ("shifted", [3], -1),
        ("parts", [3, 2, 2], [5, -1, 0]),
        ("counts", [3, 3], -1),
    ],
)
def test_choices_are_stored_from_zero_and_reach_the_environment_as_its_own(worlds, made, actions, sizes, first):
    dataset = made("worlds:Echo-v0", env_kwargs=json.dumps({"actions": actions}))
    assert (dataset.manifest.facts.action_sizes, validate(dataset)) == (sizes, [])
    for episode in dataset.episodes():
        np.testing.assert_array_equal(episode.actions + first, episode.observations[1:, :-1])
        np.testing.assert_allclose(episode.log_probs, -np.log(np.prod(sizes)), rtol=1e-6)
    assert [len(set(column)) for column in np.concatenate([e.actions for e in dataset.episodes()]).T] == sizes
    assert f"discrete, from 0 to {sizes[0] - 1}" in (dataset.root / "README.md").read_text()


def test_a_users_policy_gives_probabilities_for_each_part(worlds, made):
    for episode in made("worlds:Echo-v0", "worlds:by_part", env_kwargs='{"actions": "multi"}').episodes():
        one, other = episode.actions.astype(int).T
        expected = np.array([0.2, 0.3, 0.5])[one] * np.array([0.9, 0.1])[other]
        np.testing.assert_allclose(np.exp(episode.log_probs), expected, rtol=1e-5)


def test_a_choice_among_continuous_actions_is_rounded(worlds, made):
    dataset = made("worlds:Echo-v0", env_kwargs='{"actions": "mixed"}')
    assert (dataset.manifest.tasks["echo"].action_fields, validate(dataset)) == (["move_0", "move_1", "grip_0"], [])
    for episode in dataset.episodes():
        np.testing.assert_array_equal(episode.actions + np.array([0, 0, 1]), episode.observations[1:, :-1])
        np.testing.assert_array_equal(episode.actions[:, 2], episode.raw_actions[:, 2].round().clip(0, 2))


def test_every_action_comes_back_from_its_columns(worlds, monkeypatch):
    monkeypatch.syspath_prepend(worlds.parent)
    from worlds import ACTIONS

    for space in ACTIONS.values():
        columns, _ = ActionColumns(space), space.seed(0)
        for action in (space.sample() for _ in range(20)):
            np.testing.assert_equal(columns.action(columns.columns(action)), action)


def courses(dataset, split):
    return {(e.observations.tobytes(), e.actions.tobytes()) for e in dataset.episodes(split)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [{}, {"obs": "rgb", "image_size": 16, "episodes": 30, "episode_length": 2, "segment_length": 2}]
)
def test_no_validation_episode_repeats_a_training_one(made, more):
    settings = {"episodes": 100, "eval_episodes": 30, "eval_pairs": 20} | more
    dataset = made("FrozenLake-v1", **settings)
    assert not courses(dataset, "train") & courses(dataset, "validation")
    assert 1 < len(dataset.episodes("validation")) < 30
    assert (len(dataset.pairs("validation")), validate(dataset)) == (20, [])


@pytest.mark.slow
def test_where_every_episode_is_a_copy_no_accuracy_is_measured(worlds, made, command, monkeypatch):
    worlds.write_text("up = lambda seen: [1, 0, 0, 0]\nright = lambda seen: [0, 1, 0, 0]")
    arguments = "CliffWalking-v1", "worlds:up", "worlds:right"
    with monkeypatch.context() as patch:  # Stopped after the copies were taken out, it can still be finished.
        patch.setattr("data_cards.store.writer.DatasetWriter.commit", lambda self: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            made(*arguments, episode_length=8)
    dataset = made(*arguments, episode_length=8)
    assert (dataset.splits, validate(dataset)) == (["train"], [])
    result = json.loads(command("pref-train", "bt", "--data", dataset.root, "--steps", 2, "--json"))
    assert "validation" not in result["accuracy"]


def test_a_path_among_the_arguments_is_stored_as_a_name_and_found_again(worlds, made, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (file := tmp_path / "alice/pay.txt").parent.mkdir()
    file.write_text("7")
    for _ in range(2):
        dataset = made("worlds:Echo-v0", env_kwargs=json.dumps({"file": str(file)}))
    assert not [path for path in dataset.root.rglob("*") if path.is_file() and b"alice" in path.read_bytes()]
    assert validate(dataset) == []

    def pay():
        return datagen.load_simulator("gym", dataset.manifest.facts.simulator.arguments).env("echo").unwrapped.pay

    assert pay() == 7
    again = datagen.generate_gym(datagen.GymSettings.from_file(dataset.root), tmp_path / "again")
    assert again.manifest == dataset.manifest
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(PrefkitError, match=r"pay\.txt"):
        pay()
    file.rename("pay.txt")
    assert pay() == 7
