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


@pytest.mark.slow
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
    with pytest.raises(PrefkitError, match=r"train.*walk.*--append"):
        bring(pair_arrays(seed=2))
    with pytest.raises(PrefkitError, match="observation columns of walk"):
        bring(pair_arrays(width=4), split="test_swapped")
    assert bring(pair_arrays(seed=2), overwrite=True).splits == ["train"]
    assert_exports_as(open_dataset(tmp_path / "set.kept-1"), train)


@pytest.mark.parametrize("splits", [("train", "validation"), ("validation", "train")])
def test_a_segment_is_never_both_in_train_and_outside_it(bring, capsys, splits):
    first, later = pair_arrays(), pair_arrays(4, seed=1)
    bring(first, split=splits[0])
    assert bring({key: array[-2:] for key, array in first.items()}, split=splits[1]).splits == [splits[0]]
    assert "2 of the 2 pairs" in capsys.readouterr().err
    later["obs_2"][0], later["action_2"][0] = first["obs_1"][3], first["action_1"][3]
    later |= {"reward_1": np.ones((4, 10)), "reward_2": np.ones((4, 10))}  # They give the copy another id.
    dataset = bring(later, split=splits[1])
    assert "1 of the 4 pairs" in capsys.readouterr().err
    assert validate(dataset) == [] and audit_dataset(dataset).overlap[0].shared_steps == 0
    assert_exports_as(dataset, {key: array[1:] for key, array in later.items()}, split=splits[1])
    assert "has 3 of the 9 pairs" in capsys.readouterr().err


def test_arrays_that_are_not_needed_are_not_read(bring, capsys):
    dataset = bring(pair_arrays() | {"infos": np.array([{}] * 6), "images": np.zeros(200_000)}, max_gb=0.001)
    assert len(dataset.pairs()) == 6 and "'images', 'infos'" in capsys.readouterr().err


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
        ({"label": np.array([{}] * 6)}, "label.*pickled"),
        ({"label": np.array(list("ababab"))}, "label.*<U1"),
        ({"label": [0, 1, 2, 0, 0, 0]}, r"label\[2\] is 2"),
        ({"label": [0, -1, 1, 0, 0, 0]}, "--tie-label -1"),
        ({"label": np.ones((6, 2))}, r"label\[0\].*sum"),
        ({"label": [0, 1]}, r"label.*\(2,\)"),
        ({"obs_2": with_value(np.nan)}, r"obs_2\[4, 2, 1\] is nan"),
        ({"obs_1": with_value(1e300)}, r"obs_1\[4, 2, 1\].*float32"),
        ({"action_2": np.zeros((6, 9, 2))}, r"action_2.*\(6, 9, 2\)"),
        ({"obs_1": np.zeros((6, 10))}, r"obs_1.*\(6, 10\)"),
    ],
)
def test_bad_arrays_are_named_and_nothing_is_written(bring, tmp_path, change, message):
    with pytest.raises(PrefkitError, match=message):
        bring({key: array for key, array in (pair_arrays() | change).items() if array is not None})
    assert not (tmp_path / "set").exists()


def test_damaged_and_oversized_archives_are_refused(bring, tmp_path):
    with pytest.raises(PrefkitError, match=r"0.001 GB.*--max-gb"):
        bring(pair_arrays(width=2000), max_gb=0.001)
    whole, header, lying = (tmp_path / "in.npz").read_bytes(), io.BytesIO(), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**6,) * 3})
    with zipfile.ZipFile(lying, "w") as archive:
        archive.writestr("obs_1.npy", header.getvalue())
    for content in (whole[:-40], whole[:300] + b"\0" * 50 + whole[350:], b"", b"obs_1,obs_2", lying.getvalue()):
        (tmp_path / "bad.npz").write_bytes(content)
        with pytest.raises(PrefkitError, match=r"bad\.npz"):
            import_npz(tmp_path / "bad.npz", tmp_path / "set", ImportSettings(task="walk"))


@pytest.mark.slow
def test_generated_data_takes_no_import_and_exports_its_segments(metaworld_copy, bring, tmp_path):
    with pytest.raises(PrefkitError, match="generator metaworld"):
        bring(pair_arrays(), out=metaworld_copy)
    with pytest.raises(PrefkitError, match="--tasks"):
        export_pairs(metaworld_copy, tmp_path / "out.npz")
    assert export_pairs(metaworld_copy, tmp_path / "out.npz", tasks=["push-wall"]) == 60
    with np.load(tmp_path / "out.npz") as back:
        gap = back["reward_2"].sum(axis=1, dtype=float) - back["reward_1"].sum(axis=1, dtype=float)
        assert back["obs_1"].shape == (60, 32, 39) and (np.sign(gap) == 2 * back["label"] - 1).all()


@pytest.mark.slow
def test_the_commands_import_and_export(cli, tmp_path):
    np.savez(tmp_path / "in.npz", **pair_arrays())
    counts = json.loads(cli("pref-gen", "import", "in.npz", "--out", "set", "--task", "Walk", "--json").stdout)["pairs"]
    assert [(row["task"], row["a_wins"], row["b_wins"], row["ties"]) for row in counts] == [("walk", 2, 3, 1)]
    assert "Wrote 6 pairs" in cli("pref-gen", "export", "set", "--out", "back.npz").stdout
    assert "exists" in cli("pref-gen", "export", "set", "--out", "in.npz", fails=True).stderr


@pytest.mark.slow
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


IMPORT = ("pref-gen", "import", "in.npz", "--task", "walk", "--out", "set")


@pytest.mark.parametrize(
    ("label", "flag", "meant"),
    [
        ([1, 2, 3], "--label-codes", [1, 0.5, 0]),
        ([1, 2, 2], "--label-codes", [1, 0, 0]),
        ([-1, 1, 1], "--label-codes", [1, 0, 0]),
        ([-1, 0, 1], "--label-codes", [1, 0.5, 0]),
        ([-1, 0, 1], "--tie-label", [0.5, 1, 0]),
    ],
)
def test_the_advice_for_other_codes_gives_the_meant_labels(command, follow, tmp_path, label, flag, meant):
    np.savez(tmp_path / "in.npz", **pair_arrays(3) | {"label": label})
    message = command(*IMPORT, fails=True)
    assert ("--tie-label" in message) == (0 in label)
    for _ in range(2):
        follow(message, flag, *IMPORT)
    assert [pair.label for pair in open_dataset(tmp_path / "set").pairs()] == meant


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tie_label": 3}, "--label-codes 1,2,3"),
        ({"label_codes": "1,2"}, r"label\[2\].*--label-codes"),
        ({"label_codes": "1,1,3"}, "--label-codes.*1,1,3"),
        ({"label_codes": "1,2,3", "tie_label": 2}, "--label-codes.*--tie-label"),
    ],
)
def test_codes_that_do_not_fit_are_refused(bring, flags, message):
    with pytest.raises(PrefkitError, match=message):
        bring(pair_arrays(3) | {"label": [1, 2, 3]}, **flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "limit"),
    [((100, 100, 80_000), "--max-gb 6.5"), ((2_000_000, 1, 1), "--max-gb 6.1"), ((1, 1, 2_000_000), "1,000,000")],
)
def test_a_small_file_that_would_grow_is_refused_cheaply(capped, tmp_path, shape, limit):
    shapes = {"obs_1": shape, "obs_2": shape, "action_1": (*shape[:2], 1), "action_2": (*shape[:2], 1)}
    with zipfile.ZipFile(tmp_path / "in.npz", "w") as archive:
        for key, size in (shapes | {"label": shape[:1]}).items():
            with archive.open(f"{key}.npy", "w") as file:
                np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": size})
            archive.getinfo(f"{key}.npy").file_size += int(np.prod(size))  # Only the headers may be read.
    assert limit in capped(*IMPORT)


def test_the_advised_limit_lets_the_file_in(command, follow, tmp_path):
    np.savez(tmp_path / "in.npz", **pair_arrays())
    follow(command(*IMPORT, "--max-gb", 1e-5, fails=True), "--max-gb", *IMPORT)
    assert len(open_dataset(tmp_path / "set").pairs()) == 6


def test_cpls_released_form_becomes_episodes_with_no_pairs(command, tmp_path):
    arrays = pair_arrays()
    rewards = arrays["obs_1"][..., :1]
    np.savez(tmp_path / "in.npz", obs=arrays["obs_1"], action=arrays["action_1"], reward=rewards, rl_sum=rewards.sum(1))
    command(*IMPORT, "--validation-fraction", 0)
    assert "rl_sum" in command.notices
    episodes = open_dataset(tmp_path / "set").episodes()
    np.testing.assert_allclose([episode.rewards for episode in episodes], rewards[..., 0], rtol=1e-6)
    np.testing.assert_allclose([episode.actions for episode in episodes], arrays["action_1"], rtol=1e-6)
    assert "--annotator" in command(*IMPORT, "--annotator", "x", fails=True)


@pytest.mark.parametrize("length", [1, 5])
def test_whatever_is_exported_imports_again(toy, command, follow, tmp_path, length):
    a, b, c = toy.episodes(3)
    other = [toy.change(episode, task="lift it") for episode in toy.episodes(2, seed=1)]
    rows = [(a, b, 0.3), (b, a, 0.5 + 1e-9), (c, c, 0.5), (a, c, 1), (*other, 0)]
    pairs = [toy.pair(x, y, label=label, length=length) for x, y, label in rows]
    export = ("pref-gen", "export", toy.write({"train": [a, b, c, *other]}, pairs).root, "--out", "in.npz")
    follow(command(*export, fails=True), "--tasks", *export)
    follow(command(*export, fails=True), "--overwrite", *export, more="--tasks reach")
    command(*IMPORT)
    back = open_dataset(tmp_path / "set")
    assert validate(back) == [] and [pair.choice for pair in back.pairs()] == ["b", "a", "tie", "a"]
    assert [pair.label for pair in back.pairs()] == pytest.approx([0.3, 0.5, 0.5, 1], abs=1e-8)
    np.testing.assert_array_equal(back.episodes()[1].rewards, b.rewards[:length])


CLOCK = 1.7e18 + 5e7 * np.arange(10)


@pytest.mark.parametrize(
    ("column", "lost"),
    [
        (CLOCK, True),
        (CLOCK / 1e9, True),
        (CLOCK + 864e11 * np.arange(6)[:, None], True),
        (1e-60 * np.arange(10), True),
        (CLOCK - CLOCK[0], False),
        (1.7e18, False),
        (0.02 + 1e-17 * np.arange(10), False),
        (np.where(np.arange(10) == 3, 1e20, np.arange(10) / 7), False),
    ],
)
def test_changes_that_float32_loses_draw_a_warning(bring, toy, capsys, column, lost):
    arrays = pair_arrays()
    arrays["obs_1"][..., 1] = column
    bring(arrays)
    assert ("column 1 of obs_1" in capsys.readouterr().err) == lost
    rows = zip(toy.episodes(6, steps=10), arrays["obs_1"], strict=True)
    toy.write({"train": [toy.change(e, observations=o) for e, o in rows]}, [], tasks={"reach": "reach"})
    assert ("column 1 of the observations of reach" in capsys.readouterr().err) == lost
