"""``pref-train curate``. ``make lerobot-check`` gives the same files to the real LeRobot."""

import json
import os
import re
import runpy
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

import annotators
import trainer
from data_cards import Episode, ImportSettings, PrefkitError, import_source, write_dataset
from trainer.rewards.curation import progress_signals, worst
from trainer.runs.verdict import BETTER, NOT_SHOWN, TOO_FEW

pytestmark = pytest.mark.slow
ROOT = Path(__file__).resolve().parents[3]


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def trained(source, folder, count=12, imported=None, **settings):
    """A barely trained run on an import of ``source``."""
    dataset = import_source(source, folder / "data", imported)
    (folder / "grades.csv").write_text("episode_index,grade\n" + "".join(f"{n},{1 + n % 5}\n" for n in range(count)))
    annotators.import_labels(dataset, "me", folder / "grades.csv")
    given = {
        "data": str(dataset.root),
        "labels": "me",
        "inputs": "state",
        "steps": 1,
        "folds": 0,
        "hidden_size": 8,
    } | settings
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainer.runs.curves.plot", lambda *arguments: None)
        return trainer.train(trainer.BTSettings(**given), folder / "run")


@pytest.fixture(scope="module")
def source(recordings, tmp_path_factory):
    """Even episodes are of one task, and odd ones of another."""
    return recordings.lerobot(tmp_path_factory.mktemp("source") / "my cups", "v3.0")


@pytest.fixture(scope="module")
def run(source, tmp_path_factory):
    return trained(source, tmp_path_factory.mktemp("run"))


def weights(signal, chunk, kappa):
    """LeRobot's rule, with the most that its soft weights can be."""
    steps = np.arange(len(signal))
    gains = signal[np.minimum(steps + chunk, steps[-1])] - signal
    return np.where(gains > kappa, 1, np.where(gains < 0, 0, 0.75))


def test_four_printed_commands_give_a_bad_stretch_under_a_third_of_the_weight(command, follow, tmp_path):
    planted = runpy.run_path(str(ROOT / "benchmarks/lerobot_check/reaching.py"))["write"](tmp_path / "reach", 40, 2)
    said = command("pref-gen", "import", "reach", "--out", "data/reach")
    assert said.endswith("Next: pref-gen label data/reach --name me --grade\n")
    rows = [f"{number},{1 if spoiled else 5}\n" for number, (spoiled, _) in planted.items()]
    (tmp_path / "grades.csv").write_text("episode_index,grade\n" + "".join(rows))
    said = command("pref-gen", "annotate", "data/reach", "--name", "me", "--from", "grades.csv")
    said = follow(follow(said, more="--inputs actions --steps 100 --hidden-size 32"))
    assert "better than chance" in said
    assert "sample_weighting" not in said
    flags = dict(word.split("=") for word in shlex.split(said.splitlines()[-1]) if "=" in word)
    flags |= dict(word.split("=") for word in trainer.curate("runs/bt").weight_flags)
    excluded = json.loads(flags["--dataset.exclude_episodes"])
    assert excluded == sorted(number for number, (spoiled, _) in planted.items() if spoiled)
    root, name = flags["--dataset.root"], flags["--sample_weighting.score_name"]
    signal = flags["--sample_weighting.signal_name"]
    table, bad, rest = pq.read_table(f"{root}/scores/{name}.parquet"), [], []
    for number, (spoiled, stretch) in planted.items():
        own = table[signal].to_numpy()[table["episode_index"].to_numpy() == number]
        found = weights(own, 50, float(flags["--sample_weighting.kappa"]))
        bad += [*found[stretch]] if spoiled else []
        rest += [*(np.delete(found, stretch) if spoiled else found)]
    assert np.mean(bad) < np.mean(rest) / 3 and np.mean(rest) > 0.6
    convert = re.search(r"python -m lerobot\S+ .*", said)[0]
    assert f"--root={root} --push-to-hub=false && cp -r {root}_old/scores" in convert


@pytest.mark.parametrize("poor", [0, 4, 10, 40])
def test_by_default_as_many_episodes_go_as_are_poor(poor):
    noise = np.random.default_rng(poor).uniform(-0.1, 0.1, 50) * (poor > 0)
    scores = dict(enumerate(0.1 + (np.arange(50) >= poor) + noise))
    assert worst(scores, {}, None) == set(range(poor))
    assert worst({number: 1e6 * score - 3 for number, score in scores.items()}, {}, None) == set(range(poor))


def test_one_stray_low_score_keeps_no_failure():
    assert worst(dict(enumerate([-4] + [0] * 30 + [1] * 30)), {}, None) == set(range(31))


@pytest.mark.parametrize("spread", ["normal", "uniform"])
@pytest.mark.parametrize("count", [3, 30, 300])
def test_by_default_ungraded_episodes_that_are_about_equally_good_are_all_kept(spread, count):
    scores = dict(enumerate(getattr(np.random.default_rng(0), spread)(size=count)))
    assert worst(scores, {}, None) == set()
    assert worst(scores | {-1: 9}, {}, None) == set()
    fitted = {-1: 9, -2: 8, -3: -9}  # A model scores the episodes that it trained on further out.
    assert worst(scores | fitted, {-1: 5, -2: 4, -3: 1}, None) == {-3}


def test_by_default_the_best_of_three_clear_groups_is_kept():
    scores = np.repeat([0, 1, 2], 20) + np.random.default_rng(0).normal(0, 0.05, 60)
    assert worst(dict(enumerate(scores)), {}, None) == set(range(40))


def test_by_default_poor_grades_go_with_the_episodes_that_score_below_most_of_them():
    scores = dict(enumerate(range(21)))
    assert worst(scores, {2: 1, 4: 2, 9: 2, 12: 3, 15: 5, 99: 1}, None) == {0, 1, 2, 3, 4, 9}
    assert worst(scores, {1: 3, 4: 2}, None) == {0, 4}
    assert worst(scores, {3: 0, 12: 1}, None) == {0, 1, 2, 3}  # Success flags.
    assert worst(scores, {3: 2, 12: 2}, None) == set()


@pytest.mark.parametrize("seed", range(5))
def test_a_reward_that_grows_with_the_task_does_not_count_against_its_start(seed):
    rng = np.random.default_rng(seed)
    rewards = {
        n: np.linspace(0, 10, steps) + rng.normal(0, 0.5, steps) for n, steps in enumerate(rng.integers(200, 400, 20))
    }
    rewards[3][120:180] -= 2
    signals = progress_signals(rewards, ())
    found = {number: weights(signal, 50, 0.01) for number, signal in signals.items()}
    assert found[3][120:180].mean() < 0.2 and np.mean([each[:40] for each in found.values()]) > 0.9
    moved = progress_signals({number: 1000 * steps - 7 for number, steps in rewards.items()}, ())
    np.testing.assert_allclose(moved[3], signals[3], atol=1e-6)
    assert weights(progress_signals({0: np.full(30, 2.0)}, ())[0], 5, 0.01)[:-1].min() == 1


def test_the_copy_has_the_score_file_that_lerobot_reads_and_each_task_keeps_its_best(run, source, recordings, tmp_path):
    before = files(source)
    done = trainer.curate(run, out=tmp_path / "out", keep=0.5, repo_id="me/cups", anyway=True)
    assert {0, 10, 6, 5} < set(done.exclude_episodes)
    assert sorted(number % 2 for number in done.keep_episodes) == [0, 0, 0, 1, 1, 1]
    copied = files(done.path)
    assert json.loads(copied.pop(Path("prefkit.json")))["exclude_episodes"] == done.exclude_episodes
    assert copied.pop(Path("scores/prefkit.parquet")) and copied == before
    file, lengths = pq.ParquetFile(done.path / "scores/prefkit.parquet"), list(map(recordings.length, range(12)))
    table = file.read()
    kinds = {field.name: str(field.type) for field in table.schema}
    assert kinds == {"index": "int64", "episode_index": "int64", "frame_index": "int64", "advantage": "float"}
    assert table["index"].to_pylist() == list(range(sum(lengths))) and file.num_row_groups == 12
    assert table["episode_index"].to_pylist() == np.repeat(range(12), lengths).tolist()
    assert table["frame_index"].to_pylist() == [step for length in lengths for step in range(length)]
    stated = {key.decode().removeprefix("lerobot.scores."): value for key, value in table.schema.metadata.items()}
    assert (stated["format"], stated["schema_version"]) == (b"lerobot.scores", b"1")
    assert json.loads(stated["dataset"]) == {"repo_id": "me/cups", "total_episodes": 12, "total_frames": sum(lengths)}
    assert json.loads(stated["info"])["signals"]["advantage"]["greater_is_better"] is True
    assert "--dataset.repo_id=me/cups" in done.train_flags and done.convert_command is None
    for path in (path for path in copied if path.suffix != ".mp4"):
        (done.path / path).write_bytes(b"edited in place")
    assert files(source) == before


def test_only_videos_are_linked_and_across_file_systems_they_are_copied(run, source, tmp_path, monkeypatch):
    def linked(name):
        out = trainer.curate(run, out=tmp_path / name, anyway=True).path
        assert files(source).items() <= files(out).items()
        return [path.suffix for path in files(source) if (out / path).samefile(source / path)]

    def refuse(*arguments):
        raise OSError(18, "Invalid cross-device link")

    assert linked("near") == [".mp4", ".mp4"]
    monkeypatch.setattr(Path, "hardlink_to", refuse)
    assert linked("far") == []


def test_the_output_is_whole_or_absent_and_replaces_nothing(run, source, command, tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(28, os.strerror(28))

    with monkeypatch.context() as patch:
        patch.setattr(pq, "ParquetWriter", full)
        assert "free some space" in command("pref-train", "curate", run, "--anyway", fails=True)
    assert list(tmp_path.iterdir()) == []
    (tmp_path / ".curated.partial/folder/left by a kill").mkdir(parents=True)
    for _ in range(2):
        command("pref-train", "curate", run, "--anyway")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["curated", "curated-2"]
    assert not (tmp_path / "curated/left by a kill").exists()
    before = files(tmp_path)
    for out, cause in (("curated", "exists"), (source / "new", "inside the source"), (source, "exists")):
        assert cause in command("pref-train", "curate", run, "--anyway", "--out", out, fails=True)
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "add --anyway"),
        ("--anyway --keep 70", "--keep 0.7"),
        ("--anyway --keep nan", "--keep 0.7"),
        ("--anyway --keep 0.5 --drop 1", "one of them"),
        ("--anyway --drop 3,12", "'12'"),
        ("--anyway --drop 0,1,2,3,4,5,6,7,8,9,10,11", "every episode"),
        ("--anyway --source ./nowhere", "does not exist"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(flags, cause, run, command, tmp_path):
    assert cause in command("pref-train", "curate", run, *flags.split(), fails=True)
    assert list(tmp_path.iterdir()) == []


def test_grades_overrule_the_model_which_places_the_ungraded(source, tmp_path):
    run = trained(source, tmp_path, count=8)
    ranks = {each.source_index: each.rank for each in trainer.score_episodes(run)}
    for kept in range(1, 6):
        dropped = trainer.curate(run, out=tmp_path / str(kept), keep=kept / 6, anyway=True).exclude_episodes
        assert [n for n in dropped if n >= 8] == [n for n in range(8, 12) if ranks[n] > kept]
        for worst_first in ([0, 6, 2, 4], [5, 1, 7, 3]):
            flags = [number in dropped for number in worst_first]
            assert flags == sorted(flags, reverse=True)


def test_every_command_repeats_the_verdict_and_names_episodes_by_number(run, command):
    for words in ("score", "explain --episode 3", "curate --anyway"):
        assert run.metrics["verdict"] in command("pref-train", *words.split(), run)
    said = command("pref-train", "score", run)
    assert not re.search("[0-9a-f]{20}", said) and re.search(r"lift-the-cup: the best of 6 episodes is \d+ ", said)


def test_a_source_is_told_by_its_content(run, source, recordings, command, follow, tmp_path):
    usual = trainer.curate(run, out=tmp_path / "usual", anyway=True).exclude_episodes
    older = recordings.lerobot(tmp_path / "older", "v2.1")
    assert trainer.curate(run, older, tmp_path / "same", anyway=True).exclude_episodes == usual
    (tmp_path / "out_v30").mkdir()
    assert "converter" in command(
        "pref-train", "curate", run, "--anyway", "--source", older, "--out", "out", fails=True
    )
    next(older.glob("videos/*/*3.mp4")).unlink()
    assert "lerobot-train" not in command("pref-train", "curate", run, "--anyway", "--source", older)
    assert "3.mp4 is missing" in command.notices and [*files(tmp_path / "curated")] == [Path("prefkit.json")]
    table = pq.read_table(edited := older / "data/episode_000004.parquet")
    pq.write_table(table.set_column(table.column_names.index("action"), "action", table["action"][::-1]), edited)
    for other, cause in ((older, "episode 4 "), (recordings.lerobot(tmp_path / "fewer", "v3.0", 9), "episode 9 ")):
        assert cause in command("pref-train", "curate", run, "--anyway", "--source", other, fails=True)

    shutil.copytree(run.config["settings"]["data"], "data")
    shutil.rmtree("data/.prefkit")  # As 0.1.0 left it, with no note of the source.
    assert trainer.curate(run, data="data", anyway=True).exclude_episodes == usual
    grown = ["pref-train", "curate", run, "--anyway", "--data", "data", "--source", "grown"]
    recordings.lerobot(tmp_path / "grown", "v3.0", 14)
    follow(command(*grown, fails=True))
    assert "Kept 10 of 14" in command(*grown, "--keep", 0.7)


def test_recordings_with_no_numbers_are_told_by_their_frames(recordings, tmp_path):
    for name, order in (("mine", range(6)), ("other", range(6, 12))):
        with h5py.File(tmp_path / f"{name}.hdf5", "w") as file:
            for number, shown in enumerate(order):
                file[f"data/demo_{number}/obs/top"] = recordings.frames(shown)[:6]
    settings = ImportSettings(upside_down=True, validation_fraction=0)
    run = trained(tmp_path / "mine.hdf5", tmp_path, 6, settings, inputs="pixels")
    assert len(trainer.curate(run, out=tmp_path / "out", keep=0.7, anyway=True).keep_episodes) == 4
    with pytest.raises(PrefkitError, match="share no episode"):
        trainer.curate(run, tmp_path / "other.hdf5", tmp_path / "wrong", anyway=True)


def test_each_source_of_a_dataset_is_curated_by_its_own_numbers(recordings, command, tmp_path):
    first, second = recordings.robomimic(tmp_path / "a.hdf5"), recordings.robomimic(tmp_path / "b.hdf5", 16)
    with h5py.File(second, "r+") as file:
        for number in range(12):
            del file[f"data/demo_{number}"]
        for number in range(4):
            file.move(f"data/demo_{12 + number}", f"data/demo_{number}")
    run, before = trained(first, tmp_path), first.read_bytes()
    dataset = import_source(second, tmp_path / "data", append=True)
    assert f"--source {first} or --source {second}" in command("pref-train", "curate", run, "--anyway", fails=True)
    assert "source 2" in command("pref-train", "explain", run, "--episode", 1, fails=True)
    for _ in range(2):
        trainer.score_episodes(run, out="scores.csv")
    named = sorted(row.split(",")[-2:] for row in Path("scores.csv").read_text().splitlines()[1:])
    assert named == sorted([str(n), source] for source, count in (("1", 12), ("2", 4)) for n in range(count))
    episodes = [episode for split in dataset.splits for episode in dataset.episodes(split)]
    ids = [episode.episode_id for episode in episodes if episode.observations[0, 0] in (200, 1300)]
    assert trainer.curate(run, second, drop=ids, anyway=True).exclude_episodes == [1]
    done = trainer.curate(run, first, drop=f"[5, {', '.join(ids)}]", anyway=True)
    with h5py.File(done.path / "a.hdf5") as file:
        masks = {name: [demo.decode() for demo in file[f"mask/{name}"][:]] for name in done.masks}
        assert len(file["data"]) == 12
    kept = [f"demo_{number}" for number in range(12) if number not in (2, 5)]
    assert masks == {"prefkit": kept, "prefkit_valid": ["demo_3", "demo_10"]} and first.read_bytes() == before


def test_a_task_without_a_model_is_kept_whole_and_unweighted(source, command, tmp_path):
    run = trained(source, tmp_path, tasks="lift-the-cup")
    done = json.loads(command("pref-train", "curate", run, "--anyway", "--keep", 0.7, "--json"))
    assert [number % 2 for number in done["exclude_episodes"]] == [0, 0]
    assert "6 episodes have no score" in command.notices
    assert set(pq.read_table("curated/scores/prefkit.parquet")["episode_index"].to_pylist()) == set(range(0, 12, 2))


@pytest.mark.parametrize(
    ("first", "second", "tasks"),
    [(NOT_SHOWN, BETTER, [1, 1]), (TOO_FEW, BETTER, [1, 1]), (TOO_FEW, NOT_SHOWN, [0, 0, 1, 1])],
)
def test_a_task_is_kept_whole_where_the_verdict_rests_on_another(first, second, tasks, run, tmp_path):
    copy, names = shutil.copytree(run.path, tmp_path / "run"), run.config["settings"]["tasks"]
    verdicts = {"verdict": BETTER, "task_verdicts": dict.fromkeys(names, second) | {"lift-the-cup": first}}
    (copy / "metrics.json").write_text(json.dumps(run.metrics | verdicts))
    for anyway, expected in ((False, tasks), (True, [0, 0, 1, 1])):
        done = trainer.curate(copy, out=tmp_path / str(anyway), keep=0.7, anyway=anyway)
        assert sorted(number % 2 for number in done.exclude_episodes) == expected


def test_episodes_from_the_users_own_code_get_the_list_by_the_printed_command(command, follow, tmp_path):
    states = np.arange(30)[:, None, None] + np.zeros((3, 1))
    episodes = [
        Episode(task="t", policy="p", observations=rows, actions=np.zeros((2, 1)), attributes={"source_index": 100 + n})
        for n, rows in enumerate(states)
    ]
    write_dataset("own", {"train": episodes}, tasks={"t": "Go."})
    (tmp_path / "grades.csv").write_text("episode,grade\n" + "".join(f"{100 + n},{1 + n // 6}\n" for n in range(30)))
    said = command("pref-gen", "annotate", "own", "--name", "me", "--from", "grades.csv")
    follow(follow(said, more="--steps 20 --hidden-size 8 --folds 5 --out run"), more="--keep 0.7")
    assert json.loads(Path("curated/prefkit.json").read_text())["exclude_episodes"] == list(range(100, 109))
    write_dataset("own", {"train": [replace(episodes[0], observations=states[0] - 1, episode_id="")]}, append=True)
    assert "number of their own" in command("pref-train", "curate", "run", fails=True)


def test_another_format_gets_the_list_alone(recordings, tmp_path):
    run = trained(recordings.minari(tmp_path / "minari"), tmp_path)
    done = trainer.curate(run, out=tmp_path / "out", keep=0.7, anyway=True)
    assert (*files(done.path), len(done.exclude_episodes), done.train_flags) == (Path("prefkit.json"), 4, ())


@pytest.mark.parametrize(("flags", "way"), [(True, "--teacher success"), (False, "--from grades.csv")])
def test_an_import_without_video_names_a_way_to_labels_that_works(flags, way, recordings, command, follow, tmp_path):
    with h5py.File(recordings.minari(tmp_path / "minari") / "data/main_data.hdf5", "r+") as file:
        for episode in file.values():
            del episode["observations/top"]
            episode["infos/success"][:] &= flags
    (tmp_path / "grades.csv").write_text("episode_index,grade\n" + "".join(f"{n},{1 + n % 5}\n" for n in range(12)))
    assert way in (said := command("pref-gen", "import", "minari"))
    assert "Next: pref-train bt" in follow(said)
