import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_cards import PrefkitError, encode_video, export_pairs, open_dataset, validate
from data_cards.base.text import escape_cell, unescape_cell
from data_cards.card.dataset import edit_dataset
from data_cards.format.schema import encode_videos

pytestmark = pytest.mark.usefixtures("no_plots")


def test_own_episodes_come_back_and_pairs_find_their_split(toy, monkeypatch):
    monkeypatch.setattr("data_cards.exchange.episodes.SHARD_BYTES", 12_000)
    train, validation = toy.episodes(8), toy.episodes(2, seed=1, steps=20)
    pairs = [*toy.pairs(validation), *toy.pairs(train)]
    as_lists = [replace(episode, observations=episode.observations.tolist(), success=1) for episode in train]
    dataset = toy.write({"train": iter(as_lists), "validation": validation}, pairs)
    assert validate(dataset) == [] and len(dataset.manifest.shards("episodes", "train")) == 3
    assert dataset.pairs("validation") + dataset.pairs("train") == pairs
    np.testing.assert_array_equal([e.observations for e in dataset.episodes()], [e.observations for e in train])


def test_the_same_call_is_harmless_and_other_data_is_refused(toy):
    assert toy.write().manifest == toy.write().manifest
    with pytest.raises(PrefkitError, match="--overwrite"):
        toy.write(seed=1)


@pytest.mark.parametrize(
    ("episode", "pair", "message"),
    [
        ({"actions": np.full((12, 2), np.nan)}, {}, "episode 1 of train.*actions.*NaN"),
        ({"observations": np.zeros((5, 5))}, {}, "5 observations"),
        ({"observations": np.zeros((13, 4))}, {}, "observations.*4"),
        ({}, {"start_b": 1}, "pair 0.*step 13"),
        ({}, {"start_a": 0.0}, "integers"),
        ({}, {"label": 2}, "label 2"),
    ],
)
def test_a_fault_is_named_before_anything_is_written(toy, tmp_path, episode, pair, message):
    a, b = toy.episodes(2)
    b = toy.change(b, **episode)
    with pytest.raises(PrefkitError, match=message):
        toy.write({"train": [a, b]}, [toy.pair(a, b, **pair)])
    assert not (tmp_path / "toy").exists()


def test_splits_share_no_episode_and_no_pair(toy):
    a, b = toy.episodes(2)
    with pytest.raises(PrefkitError, match=r"0 of validation.*train"):
        toy.write({"train": [a, b], "validation": [a]}, [], tasks={"reach": "reach"})
    with pytest.raises(PrefkitError, match=b.episode_id):
        toy.write({"train": [a], "validation": [b]}, [toy.pair(a, b)])


def test_an_episode_that_equals_one_of_train_joins_it(toy):
    a, b, c, d = toy.episodes(4)
    copy = toy.change(a, seed=99, policy="other", attributes={"take": 2})
    splits = {"validation": [copy, c, d], "train": [a, b]}
    with pytest.raises(PrefkitError, match=f"{copy.episode_id}.*train"):
        toy.write(splits, [toy.pair(copy, c)])
    dataset = toy.write(splits, [toy.pair(a, b), toy.pair(c, d)])
    assert [episode.episode_id for episode in dataset.episodes()] == [a.episode_id, b.episode_id, copy.episode_id]
    assert len(dataset.episodes("validation")) == 2 and validate(dataset) == []


def test_a_swapped_twin_with_frames_of_its_own_keeps_its_split(toy):
    a, b = toy.episodes(2)
    twin = toy.change(a, attributes={"color": "blue"})
    videos = {
        e.episode_id: encode_video(np.full((13, 16, 16, 3), 90 * n, np.uint8)) for n, e in enumerate((a, b, twin))
    }
    dataset = toy.write({"train": [a, b], "test_swapped": [twin]}, [toy.pair(a, b)], videos=videos)
    assert len(dataset.episodes("test_swapped")) == 1


def test_csv_has_every_pair_and_no_formula(toy, tmp_path):
    episodes = toy.episodes(6)
    reasons = ['=HYPERLINK("x")', "it is smoother,\nnaïvely", None]
    changes = zip(toy.pairs(episodes), reasons, (1, 0, 0.5), strict=True)
    pairs = [replace(pair, reason=reason, label=label, score_a=-1.5) for pair, reason, label in changes]
    assert export_pairs(toy.write({"train": episodes[:4], "validation": episodes[4:]}, pairs), tmp_path / "x.csv") == 3
    with (tmp_path / "x.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [(r["pair_id"], r["split"], r["choice"], r["reason"], r["score_a"]) for r in csv.DictReader(file)]
    assert rows == [
        (pairs[0].pair_id, "train", "a", '\'=HYPERLINK("x")', "-1.5"),
        (pairs[1].pair_id, "train", "b", reasons[1], "-1.5"),
        (pairs[2].pair_id, "validation", "tie", "", "-1.5"),
    ]


@given(st.text("=+-@\t\r' a"))
def test_an_escaped_cell_is_no_formula_and_comes_back(text):
    assert not escape_cell(text).startswith(tuple("=+-@\t\r")) and unescape_cell(escape_cell(text)) == text


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "importing.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(page.split("```python\n")[1].split("```")[0], {})
    assert validate("data/wipe") == []


def test_a_task_has_one_instruction_and_a_policy_must_exist(toy):
    with pytest.raises(PrefkitError, match=r"'reach the goal'.*'go left'"):
        toy.write(tasks={"reach": "go left"})
    with pytest.raises(PrefkitError, match=r"'lfet'.*'left'"):
        toy.write(policies={"lfet": "It leans."})


@pytest.mark.parametrize(("frames", "message"), [(5, "5 frames"), (0, "MP4")])
def test_a_video_must_show_its_whole_episode(toy, frames, message):
    episodes = toy.episodes(2)
    whole = dict.fromkeys((e.episode_id for e in episodes), encode_video(np.zeros((13, 16, 16, 3), np.uint8)))
    bad = whole | {episodes[1].episode_id: encode_video(np.zeros((frames, 16, 16, 3), np.uint8)) if frames else b"junk"}
    with pytest.raises(PrefkitError, match=message):
        toy.write({"train": episodes}, videos=bad)
    root = toy.write({"train": episodes}, videos=whole).root
    assert validate(root) == []
    with edit_dataset(root) as draft:
        draft.add_file(encode_videos("train", 0, bad))
    (problem,) = validate(root)
    assert message in problem


def test_a_reader_that_another_command_overtakes_is_told_so(toy):
    early = toy.write()
    with edit_dataset(early.root) as draft:
        draft.add_labels("pairs", early.manifest.label_sets["pairs"], [("train", early.pairs()[:1])], replace=True)
    with pytest.raises(PrefkitError, match="changed"):
        early.pairs()
    assert len(open_dataset(early.root).pairs()) == 1
