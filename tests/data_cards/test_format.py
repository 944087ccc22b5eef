"""Writing and reading format 1, checked against the `datasets` library's own reader."""

import json
from dataclasses import replace

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from data_cards import Episode, Manifest, Pair, PrefkitError, TaskInfo, open_dataset, validate, write_dataset
from data_cards.card.dataset import create_dataset
from data_cards.format import schema
from data_cards.format.facts import GeneratorInfo
from data_cards.format.manifest import LabelSetInfo
from data_cards.format.records import ARRAY_COLUMNS
from data_cards.format.schema import Shard, encode_episodes


def episode(seed, steps=5, width=3, rewarded=True):
    rng = np.random.default_rng(seed)
    return Episode(
        task="toy",
        policy="p",
        observations=rng.normal(size=(steps + seed % 2, width)),
        actions=rng.normal(size=(steps, 2)),
        rewards=rng.normal(size=steps) if rewarded else None,
        sim_states=None if rewarded else rng.normal(size=(steps + seed % 2, 1)),
        attributes={"seed": seed},
    )


def write(root, seed=0, origin="teacher", overwrite=False, commit=True):
    manifest = Manifest(generator=GeneratorInfo(name="toy", settings={"seed": seed}))
    manifest.tasks["toy"] = TaskInfo(instruction="play", observation_fields=[*"xyz"], action_fields=[*"uv"])
    a, b = episode(2 * seed), episode(2 * seed + 1)
    ids = {"episode_a": a.episode_id, "episode_b": b.episode_id}
    pair = Pair(task="toy", instruction="play", **ids, start_a=0, start_b=1, length=4, label=1, annotator="rule")
    with create_dataset(root, manifest, overwrite=overwrite) as writer:
        if writer.complete:
            return writer.dataset
        writer.add_shard("first", Shard([encode_episodes("train", seed, [a, b])]))
        writer.add_labels("pairs", LabelSetInfo(origin=origin, annotator="rule"), [("train", [pair])])
        return writer.commit() if commit else None


def store(root, one):
    return write_dataset(root, {"train": [replace(one, episode_id="")]}, tasks={"toy": "play"})


def contents(root):
    return {p.relative_to(root): p.read_bytes() for p in root.rglob("*") if p.is_file() and ".prefkit" not in p.parts}


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(1, 6), st.integers(1, 4), st.booleans()), min_size=2))
def test_episodes_survive_a_table_and_a_slice_of_it(shapes):
    episodes = [episode(*shape) for shape in shapes]
    for before, after in zip(
        episodes[1:], schema.table_to_episodes(schema.episodes_to_table(episodes)[1:]), strict=True
    ):
        assert (after.content_id(), after.attributes) == (before.episode_id, before.attributes)
        for name in ARRAY_COLUMNS:
            expected = getattr(before, name)
            assert np.array_equal(getattr(after, name), None if expected is None else np.float32(expected))


@pytest.mark.slow
def test_plain_load_dataset_gives_the_same_rows(metaworld_data, tmp_path):
    def load(*config):
        return datasets.load_dataset(str(metaworld_data.root), *config, cache_dir=str(tmp_path))

    for labels, loaded in (("pairs", load()), ("regret", load("pairs_regret"))):
        assert list(loaded) == metaworld_data.splits
        for split, rows in loaded.items():
            assert [Pair(**row) for row in rows] == metaworld_data.pairs(split, labels)
    for row, ours in zip(load("episodes")["validation"], metaworld_data.episodes("validation"), strict=True):
        assert row["episode_id"] == ours.episode_id
        for name in ARRAY_COLUMNS:
            np.testing.assert_array_equal(row[name], getattr(ours, name))


@pytest.mark.slow
def test_reading_by_task_and_column(metaworld_data):
    episodes = metaworld_data.episodes(tasks=["Push_Wall"], arrays=["rewards"])
    assert [(e.task, e.rewards.shape, e.log_probs) for e in episodes] == [("push-wall", (96,), None)] * 6
    with pytest.raises(PrefkitError, match=r"'regert'.*'regret'"):
        metaworld_data.pairs(labels="regert")
    with pytest.raises(PrefkitError, match="test_swapped"):
        metaworld_data.pairs("test_swapped")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": np.full(5, np.nan)}, "NaN"),
        ({"rewards": np.zeros(4)}, r"rewards.*\(4,\)"),
        ({"observations": np.zeros((9, 3))}, "9 observations"),
        ({"reward_terms": np.ones((5, 2))}, "reward_terms"),
        (
            dict.fromkeys(["raw_actions", "policy_means", "policy_stds"], np.ones((5, 2))) | {"log_probs": np.ones(5)},
            "log_probs",
        ),
    ],
)
def test_a_broken_episode_is_never_written(tmp_path, change, message):
    with pytest.raises(PrefkitError, match=message):
        store(tmp_path, replace(episode(0), **change))


def test_numpy_facts_are_stored_as_plain_values():
    plain = replace(episode(0), seed=1, attributes={"goal": [0.5]}, episode_id="")
    assert (
        replace(plain, seed=np.int64(1), attributes={"goal": np.array([0.5])}, episode_id="").episode_id
        == plain.episode_id
    )


def test_a_newer_format_is_refused_by_name(tmp_path):
    write(tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 3}))
    for attempt in (lambda: open_dataset(tmp_path), lambda: write(tmp_path, overwrite=True)):
        with pytest.raises(PrefkitError, match=r"format_version 3"):
            attempt()


def test_nothing_finished_is_replaced_without_overwrite(tmp_path):
    write(tmp_path)
    before = contents(tmp_path)
    write(tmp_path)
    with pytest.raises(PrefkitError, match=r"seed 0.*1.*--overwrite"):
        write(tmp_path, seed=1)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("finished", [True, False])
def test_overwrite_removes_our_files_and_no_others(tmp_path, finished):
    write(tmp_path, commit=finished)
    (tmp_path / "episodes/notes.txt").write_text("mine")
    with pytest.raises(PrefkitError, match=r"seed.*--overwrite"):
        write(tmp_path, seed=1)
    assert validate(write(tmp_path, seed=1, overwrite=True)) == []
    assert sorted(path.name for path in (tmp_path / "episodes").iterdir()) == ["notes.txt", "train-00001.parquet"]


def test_overwrite_moves_peoples_labels_aside_whole(tmp_path):
    write(tmp_path / "data", origin="people")
    before = contents(tmp_path / "data")
    write(tmp_path / "data", seed=1, overwrite=True)
    assert contents(tmp_path / "data.kept-1") == before


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_a_folder_that_holds_something_else_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(PrefkitError, match="folder"):
        write(tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.slow
def test_the_quick_readers_give_what_arrow_gives_row_by_row(metaworld_data):
    def rows(config):
        paths = metaworld_data.manifest.shards(config, "train")
        return [row for path in paths for row in pq.read_table(metaworld_data.root / path).to_pylist()]

    assert metaworld_data.pairs() == [Pair(**row) for row in rows("pairs")]
    for episode, row in zip(metaworld_data.episodes(), rows("episodes"), strict=True):
        assert (episode.episode_id, episode.observations.tolist()) == (row["episode_id"], row["observations"])
    unscored = [replace(pair, score_a=None, reason=None) for pair in metaworld_data.pairs()[:2]]
    assert schema.table_to_pairs(schema.pairs_to_table(unscored + metaworld_data.pairs()))[:2] == unscored


@pytest.mark.slow
def test_validate_and_inspect_commands(cli, metaworld_copy):
    assert "is valid" in cli("pref-gen", "validate", metaworld_copy).stdout
    summary = json.loads(cli("pref-gen", "inspect", metaworld_copy, "--json").stdout)
    assert sum(row["episodes"] for row in summary["episodes"]) == 24
    assert sum(row["a_wins"] + row["b_wins"] + row["ties"] for row in summary["pairs"]) == 3 * 168
    shard = metaworld_copy / "episodes/train-00001.parquet"
    shard.write_bytes(shard.read_bytes()[:100])
    assert "train-00001.parquet" in cli("pref-gen", "validate", metaworld_copy, fails=True).stderr


def test_sound_columns_are_accepted_in_any_units(tmp_path, no_plots):
    rng = np.random.default_rng(0)
    terms = rng.normal(size=(5, 1)) * [1e6, -1e6] + rng.normal(size=(5, 2))
    means, stds = 5000 + rng.normal(size=(5, 2)), np.full((5, 2), 0.01)
    raw = rng.normal(means, stds)
    columns = {"reward_terms": terms, "rewards": terms.sum(1), "raw_actions": raw, "policy_means": means}
    columns |= {"policy_stds": stds, "log_probs": stats.norm.logpdf(raw, means, stds).sum(1)}
    sound = replace(episode(0), **{name: np.float32(array) for name, array in columns.items()})
    assert validate(store(tmp_path / "sound", sound)) == []
    with pytest.raises(PrefkitError, match="log_probs"):
        store(tmp_path / "unsound", replace(sound, log_probs=sound.log_probs + 1))


@pytest.mark.parametrize("damage", ["[" * 5000, "{", "[]", '"../thesis.tex"'], ids=["deep", "cut", "list", "outside"])
def test_damaged_progress_is_refused_or_made_again(tmp_path, damage):
    (tmp_path / "thesis.tex").write_text("mine")
    write(root := tmp_path / "set", commit=False)
    for record in root.glob(".prefkit/progress/*/*.json"):
        record.write_text(damage)
    with create_dataset(root, Manifest(generator=GeneratorInfo(name="toy", settings={"seed": 0}))) as writer:
        assert not writer.reuse_shard("first")
    (root / ".prefkit/plan.json").write_text(damage)
    with pytest.raises(PrefkitError, match=r"plan\.json.*--overwrite"):
        write(root)
    assert validate(write(root, overwrite=True)) == [] and (tmp_path / "thesis.tex").exists()
