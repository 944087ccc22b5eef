import io
import json
import zipfile

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from data_cards import ImportSettings, PrefkitError, audit_dataset, export_pairs, import_npz, open_dataset, validate

pytestmark = pytest.mark.usefixtures("no_plots")


def pair_arrays(count=6, seed=0, width=3):
    rng = np.random.default_rng(seed)
    arrays = {
        f"{key}_{side}": rng.normal(size=(count, 10, n)) for key, n in (("obs", width), ("action", 2)) for side in "12"
    }
    return arrays | {"label": np.resize([1, 1, 0, 0.5, 1, 0.25], count)}


@pytest.fixture
def bring(tmp_path):
    def run(arrays, out="set", overwrite=False, **flags):
        np.savez_compressed(tmp_path / "in.npz", **arrays)
        chosen = ImportSettings(**{"task": "walk"} | flags)
        return import_npz(tmp_path / "in.npz", tmp_path / out, chosen, overwrite=overwrite)

    return run


def assert_exports_as(dataset, arrays, **options):
    path = dataset.root.parent / "out.npz"
    export_pairs(dataset, path, overwrite=True, **options)
    with np.load(path) as back:
        assert set(back) == set(arrays)
        for key, array in arrays.items():
            np.testing.assert_array_equal(back[key], array.astype(np.float32))


def test_labels_are_reversed_and_nothing_is_invented(bring):
    arrays = pair_arrays()
    dataset = bring(arrays)
    episodes, pairs = {e.episode_id: e for e in dataset.episodes()}, dataset.pairs()
    assert [pair.label for pair in pairs] == [0, 0, 1, 0.5, 0, 0.75]
    np.testing.assert_allclose(episodes[pairs[0].episode_b].observations, arrays["obs_2"][0], rtol=1e-6)
    assert {(e.rewards, e.success, e.terminated, e.seed, e.log_probs) for e in episodes.values()} == {(None,) * 5}


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 2), st.sampled_from([0, 0.5, 1])), min_size=1, max_size=9))
def test_repeated_segments_and_pairs_come_back_exactly(bring, rows):
    pool, (first, second, labels) = pair_arrays(), map(np.array, zip(*rows, strict=True))
    pool["reward_1"] = pool["obs_1"][..., 0]
    sides = {"1": first, "2": second}
    arrays = {f"{key}_{n}": pool[f"{key}_1"][at] for key in ("obs", "action", "reward") for n, at in sides.items()}
    dataset = bring(arrays | {"label": labels}, overwrite=True)
    assert validate(dataset) == []
    assert_exports_as(dataset, arrays | {"label": labels})


def test_later_calls_add_splits_and_replace_nothing(bring, tmp_path):
    train, validation = pair_arrays(), pair_arrays(3, seed=1)
    bring(train, instruction="walk forward")
    bring(validation, split="validation")
    dataset = bring(train, instruction="walk forward")
    assert [len(dataset.pairs(split)) for split in dataset.splits] == [6, 3] and validate(dataset) == []
    assert dataset.pairs("validation")[0].instruction == "walk forward"
    assert_exports_as(dataset, validation, split="validation")
    with pytest.raises(PrefkitError, match="already has train pairs of walk"):
        bring(pair_arrays(seed=2))
    with pytest.raises(PrefkitError, match="are 4 and 2 wide"):
        bring(pair_arrays(width=4), split="test_swapped")
    assert bring(pair_arrays(seed=2), overwrite=True).splits == ["train"]
    assert_exports_as(open_dataset(tmp_path / "set.kept-1"), train)


def test_a_file_that_repeats_train_is_imported_with_a_warning(bring, capsys):
    train = pair_arrays()
    bring(train)
    dataset = bring(tail := {key: array[-2:] for key, array in train.items()}, split="validation")
    assert "2 of the 2 pairs" in capsys.readouterr().err
    assert validate(dataset) == [] and audit_dataset(dataset).overlap[0].shared_steps == 4
    assert_exports_as(dataset, tail, split="validation")


@pytest.mark.parametrize(
    ("label", "flags"),
    [([[0], [1], [0.5]], {}), ([[1, 0], [0, 1], [0.5, 0.5]], {}), ([0, 1, -1], {"tie_label": -1})],
)
def test_other_spellings_of_the_label(bring, label, flags):
    assert [pair.label for pair in bring(pair_arrays(3) | {"label": label}, **flags).pairs()] == [1, 0, 0.5]


def with_value(value):
    array = np.zeros((6, 10, 3))
    array[4, 2, 1] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": None}, "lacks label"),
        ({"label": np.array([{}] * 6)}, "'label' holds pickled objects"),
        ({"label": np.array(list("ababab"))}, "label holds <U1"),
        ({"label": [0, 1, 2, 0, 0, 0]}, r"label\[2\] is 2, outside 0-1"),
        ({"label": [0, -1, 1, 0, 0, 0]}, "--tie-label -1"),
        ({"label": np.ones((6, 2))}, "should sum to 1"),
        ({"label": [0, 1]}, r"label has shape \(2,\)"),
        ({"obs_2": with_value(np.nan)}, r"obs_2\[4, 2, 1\] is nan"),
        ({"obs_1": with_value(1e300)}, "not a finite float32"),
        ({"action_2": np.zeros((6, 9, 2))}, r"action_2 has shape \(6, 9, 2\)"),
        ({"obs_1": np.zeros((6, 10))}, "pairs, steps, width"),
    ],
)
def test_bad_arrays_are_named_and_nothing_is_written(bring, tmp_path, change, message):
    with pytest.raises(PrefkitError, match=message):
        bring({key: array for key, array in (pair_arrays() | change).items() if array is not None})
    assert not (tmp_path / "set").exists()


def test_damaged_and_oversized_archives_are_refused(bring, tmp_path):
    with pytest.raises(PrefkitError, match=r"past the limit of 0.001 GB"):
        bring(pair_arrays() | {"padding": np.zeros(200_000)}, max_gb=0.001)
    whole, header, lying = (tmp_path / "in.npz").read_bytes(), io.BytesIO(), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**6,) * 3})
    with zipfile.ZipFile(lying, "w") as archive:
        archive.writestr("obs_1.npy", header.getvalue())
    for content in (whole[:-40], whole[:300] + b"\0" * 50 + whole[350:], b"", b"obs_1,obs_2", lying.getvalue()):
        (tmp_path / "bad.npz").write_bytes(content)
        with pytest.raises(PrefkitError, match=r"is damaged, or is not an \.npz"):
            import_npz(tmp_path / "bad.npz", tmp_path / "set", ImportSettings(task="walk"))


def test_generated_data_takes_no_import_and_exports_its_segments(metaworld_copy, bring, tmp_path):
    with pytest.raises(PrefkitError, match="holds a metaworld dataset"):
        bring(pair_arrays(), out=metaworld_copy)
    with pytest.raises(PrefkitError, match="Choose one with --tasks"):
        export_pairs(metaworld_copy, tmp_path / "out.npz")
    assert export_pairs(metaworld_copy, tmp_path / "out.npz", tasks=["push-wall"]) == 60
    with np.load(tmp_path / "out.npz") as back:
        gap = back["reward_2"].sum(axis=1, dtype=float) - back["reward_1"].sum(axis=1, dtype=float)
        assert back["obs_1"].shape == (60, 32, 39) and (np.sign(gap) == 2 * back["label"] - 1).all()


def test_the_commands_import_and_export(cli, tmp_path):
    np.savez(tmp_path / "in.npz", **pair_arrays())
    counts = json.loads(cli("pref-gen", "import", "in.npz", "--out", "set", "--task", "Walk", "--json").stdout)["pairs"]
    assert [(row["task"], row["a_wins"], row["b_wins"], row["ties"]) for row in counts] == [("walk", 2, 3, 1)]
    assert "Wrote 6 pairs" in cli("pref-gen", "export", "set", "--out", "back.npz").stdout
    assert "exists" in cli("pref-gen", "export", "set", "--out", "in.npz", fails=True).stderr


def test_imported_data_trains_the_methods_whose_inputs_it_has(bring, tmp_path):
    import trainer

    arrays = pair_arrays(40)
    arrays["label"] = arrays["obs_2"][..., 0].sum(axis=1) > arrays["obs_1"][..., 0].sum(axis=1)
    data = bring(arrays).root
    run = trainer.train(trainer.BTSettings(data=data, steps=60, hidden_size=32, batch_size=32), tmp_path / "bt")
    dataset = open_dataset(data)
    assert np.mean((trainer.load_reward(run.path).logits(dataset, dataset.pairs()) < 0) == arrays["label"]) > 0.9
    run = trainer.train(trainer.CPLSettings(data=data, steps=2, cloning_steps=2), tmp_path / "cpl")
    assert trainer.load_policy(run.path)(arrays["obs_1"][0, 0]).shape == (2,)
