import itertools
import json
import multiprocessing
import os
import shlex
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from data_cards import (
    ActionSpace,
    Episode,
    Facts,
    ImportSettings,
    PrefkitError,
    TaskInfo,
    encode_video,
    import_npz,
    import_source,
    open_dataset,
    update_card,
    validate,
)

pytestmark = pytest.mark.usefixtures("no_plots")
FIXTURES = Path(__file__).parents[1] / "fixtures"


def demos(path, numbers, width=3, side=None):
    with h5py.File(path, "w") as file:
        for place, number in enumerate(numbers):
            rng, group = np.random.default_rng(number), file.create_group(f"data/demo_{place}")
            group["obs/arm"], group["actions"] = rng.normal(size=(8, width)), rng.normal(size=(8, 2))
            group["rewards"] = rng.random(8)
            if side:
                group["obs/top"] = np.full((8, side, side, 3), 8 * number, np.uint8)
    return path


def homes(dataset):
    return {e.episode_id: split for split in dataset.splits for e in dataset.episodes(split)}


def labels(dataset):
    return {name: {p for split in dataset.splits for p in dataset.pairs(split, name)} for name in dataset.label_sets}


def files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file() and "lock" not in path.name}


def assert_loads(dataset, tmp_path):
    import datasets

    manifest = dataset.manifest
    for config in manifest.configs():
        loaded = datasets.load_dataset(str(dataset.root), config, cache_dir=str(tmp_path / "cache"))
        assert sum(map(len, loaded.values())) == sum(manifest.files[path].rows for path in manifest.shards(config))


@pytest.mark.slow
def test_a_source_that_grows_from_20_to_30_episodes_keeps_its_labels_splits_and_sheets(command, tmp_path):
    bring = ("pref-gen", "import", "demos.hdf5", "--out", "set")
    demos(tmp_path / "demos.hdf5", range(20))
    command(*bring)
    command("pref-gen", "propose", "set", "--pairs", 40)
    command("pref-gen", "annotate", "set", "--name", "first", "--teacher", "oracle")
    command("pref-gen", "export", "set", "--labels", "first", "--out", "sheet.csv")
    old = open_dataset(tmp_path / "set")
    places, judged = homes(old), labels(old)
    demos(tmp_path / "demos.hdf5", range(30))
    assert "--append" in command(*bring, fails=True)
    assert "--overwrite" in command(*bring, "--append", "--overwrite", fails=True)
    command(*bring, "--append")
    new = open_dataset(tmp_path / "set")
    assert len(homes(new)) == 30 and places.items() <= homes(new).items() and "validation" in places.values()
    assert labels(new) == judged and new.queries() == old.queries() and validate(new) == []
    assert homes(import_source(tmp_path / "demos.hdf5", tmp_path / "fresh")) == homes(new)
    assert (new.root / "README.md").read_text().count("pref-gen import demos.hdf5 --out DIR") == 2
    before = files(new.root)
    command(*bring, "--append")
    assert files(new.root) == before
    command("pref-gen", "annotate", "set", "--name", "back", "--from", "sheet.csv")
    assert len(labels(open_dataset(new.root))["back"]) == len(judged["first"])
    assert_loads(open_dataset(new.root), tmp_path)


def test_a_renamed_and_renumbered_source_adds_and_encodes_only_what_is_new(tmp_path, monkeypatch):
    old = import_source(demos(tmp_path / "monday.hdf5", range(4), side=32), tmp_path / "set", append=True)
    places, encoded = homes(old), []
    monkeypatch.setattr(
        "data_cards.exchange.conversion.encode_frames",
        lambda frames, fps: encoded.append(1) or encode_video(np.array(list(frames)), fps=fps),
    )
    new = import_source(demos(tmp_path / "tuesday.hdf5", [5, 3, 2, 1, 4], side=32), old.root, append=True)
    assert (len(encoded), len(homes(new)), new.tasks()) == (2, 6, ["monday"])
    assert places.items() <= homes(new).items() and validate(new) == []


def test_the_first_command_changes_nothing_after_an_append_and_overwrite_keeps_all(toy):
    root = toy.write().root
    grown = homes(toy.write(seed=1, append=True))
    assert len(grown) == 32 and homes(toy.write()) == grown
    assert len(homes(toy.write(overwrite=True))) == 16
    assert homes(open_dataset(root.with_name("toy.kept-1"))) == grown


@pytest.mark.parametrize(
    ("source", "flags", "cause"),
    [
        ({"width": 4, "side": 32}, {}, "observation columns"),
        ({"width": 4, "side": 32}, {"task": "other"}, "observation columns"),
        ({}, {}, "cameras"),
        ({"side": 48}, {}, "32x32.*48x48"),
        ({"side": 32}, {"fps": 5}, "frame rate"),
        ({"side": 32}, {"absolute_actions": True}, "absolute_actions"),
        ({"side": 32}, {"task": "lift", "instruction": "drop it"}, "instruction of lift"),
    ],
)
def test_other_recordings_are_refused_by_name(tmp_path, source, flags, cause):
    root = import_source(demos(tmp_path / "lift.hdf5", range(2), side=32), tmp_path / "set").root
    before = files(root)
    with pytest.raises(PrefkitError, match=cause):
        import_source(demos(tmp_path / "lift.hdf5", range(2, 4), **source), root, ImportSettings(**flags), append=True)
    assert files(root) == before


def test_other_episodes_are_refused_by_name(toy):
    before, more = files(toy.write().root), toy.episodes(2, seed=5)
    space = ActionSpace(kind="box", low=[-9, -9], high=[9, 9])
    named = TaskInfo(
        instruction="reach the goal",
        observation_fields=list("abcde"),
        action_fields=["x", "y"],
        reward_terms=["s", "t"],
    )
    for cause, episodes, options in (
        ("action space", more, {"facts": Facts(action_space=space)}),
        ("observation columns", more, {"tasks": {"reach": named}}),
        ("rewards", [toy.change(e, rewards=None, reward_terms=None) for e in more], {}),
    ):
        with pytest.raises(PrefkitError, match=cause):
            toy.write({"train": episodes}, [], append=True, **options)
    assert files(toy.folder / "toy") == before


def test_equal_episodes_stay_in_one_split_and_labels_follow_them(toy, capsys):
    a, b, c, d, e = toy.episodes(5)
    toy.write({"train": [a, b]})
    same, repaid = toy.change(a, seed=7), toy.change(b, rewards=b.rewards * 2, reward_terms=b.reward_terms * 2)
    pairs = [toy.pair(same, c), toy.pair(repaid, d), toy.pair(d, e)]
    new = toy.write({"train": [same, c], "validation": [repaid, d, e]}, pairs, append=True)
    trained = dict.fromkeys((x.episode_id for x in (a, b, c, repaid)), "train")
    assert homes(new) == trained | {d.episode_id: "validation", e.episode_id: "validation"}
    assert labels(new) == {"pairs": {toy.pair(a, b), toy.pair(a, c), toy.pair(d, e)}} and validate(new) == []
    assert "1 of the 2 pairs" in capsys.readouterr().err


def test_no_label_is_replaced_and_none_joins_a_persons_set(toy, command):
    a, b, c, d = toy.episodes(4)
    root = toy.write({"train": [a, b]}, [toy.pair(a, b, label=1.0)]).root
    for _ in range(2):
        new = toy.write({"train": [a, b]}, [toy.pair(a, b, label=0.0)], append=True)
        assert labels(new) == {"pairs": {toy.pair(a, b, label=1.0)}, "pairs-2": {toy.pair(a, b, label=0.0)}}
    manifest = json.loads((root / "manifest.json").read_text())
    manifest["label_sets"]["pairs"]["origin"] = "people"
    (root / "manifest.json").write_text(json.dumps(manifest))
    new = toy.write({"train": [c, d]}, append=True)
    assert [len(pairs) for pairs in labels(new).values()] == [1, 2]


def test_a_policy_of_the_same_name_and_another_meaning_is_kept_apart(toy):
    def write(seed, description):
        episodes = [toy.change(episode, policy="me") for episode in toy.episodes(2, seed)]
        return toy.write({"train": episodes}, policies={"me": description}, append=True)

    for seed, description in enumerate(["By hand.", "A script.", "By hand.", "A script."]):
        new = write(seed, description)
    assert [episode.policy for episode in new.episodes()] == ["me", "me", "me (2)", "me (2)"] * 2
    assert new.manifest.policies["me (2)"].description == "A script."
    assert len(new.pairs()) == 4 and validate(new) == []


def test_episodes_that_have_only_frames_are_told_apart_by_them(toy):
    blank = Episode(task="wave", policy="me", observations=np.zeros((3, 1)), actions=np.zeros((3, 1)))
    for call, grey in enumerate((0, 200, 0, 200)):
        video = encode_video(np.full((3, 32, 32, 3), grey, np.uint8))
        options = {"tasks": {"wave": "wave"}, "videos": {blank.episode_id: video}, "notes": [f"Call {call}."]}
        new = toy.write({"train": [blank]}, [], append=True, **options)
    assert len(homes(new)) == len({video for _, video in new.iter_videos()}) == 2 and validate(new) == []


@pytest.mark.slow
def test_a_format_1_dataset_grows_and_its_shards_agree_on_their_columns(toy, tmp_path):
    root = shutil.copytree(FIXTURES / "format-1" / "imported", toy.folder / "toy")
    old = open_dataset(root)
    judged, task = labels(old), old.manifest.tasks["walker"]
    with np.load(FIXTURES / "format-1" / "pairs.npz") as file:
        arrays = {key: array if key == "label" else array + 1 for key, array in file.items()}
    np.savez(tmp_path / "more.npz", **arrays)
    before = files(root)
    import_npz(FIXTURES / "format-1" / "pairs.npz", root, ImportSettings(task="walker"), append=True)
    assert {path: content for path, content in files(root).items() if path in before} == before
    new = import_npz(tmp_path / "more.npz", root, ImportSettings(task="walker"), append=True)
    assert all(new.manifest.files[path] == info for path, info in old.manifest.files.items() if "parquet" in path)
    assert len(new.pairs()) == 2 * len(old.pairs())
    a, b = old.episodes()[:2]
    voted = toy.pair(b, a, instruction=task.instruction, length=1, votes=(0.0, 1.0))
    new = toy.write({"train": [a, b]}, [voted], append=True)
    assert voted in new.pairs() and validate(new) == []
    assert all(pairs <= labels(new)[name] for name, pairs in judged.items())
    assert_loads(new, tmp_path)


@pytest.mark.slow
def test_another_tools_dataset_grows(foreign, toy, tmp_path):
    update_card(foreign.root)
    old = open_dataset(foreign.root)
    more = [toy.change(e, observations=e.observations + 1, rewards=None) for e in old.episodes()]
    facts = Facts(fps=10, action_space=old.manifest.facts.action_space)
    new = toy.write({"train": more}, [], name="foreign", facts=facts, append=True)
    assert len(homes(new)) == 6 and validate(new) == []
    assert_loads(new, tmp_path)


@pytest.mark.parametrize("step", ["data_cards.format.manifest.Manifest.save", "data_cards.store.writer.clear_up"])
def test_an_interrupted_append_leaves_the_old_dataset_or_the_new_and_is_finished(toy, monkeypatch, step):
    old = homes(toy.write())

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(step, interrupt)
        toy.write(seed=1, append=True)
    left = open_dataset(toy.folder / "toy")
    assert len(homes(left)) == (16 if "save" in step else 32) and validate(left) == []
    new = toy.write(seed=1, append=True)
    assert len(homes(new)) == 32 and old.items() <= homes(new).items() and len(new.manifest.appended) == 1
    assert not (new.root / ".prefkit" / "append").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["format-1/jumping", "format-2/cartpole"])
def test_a_released_dataset_grows_and_keeps_its_labels_and_its_known_faults(command, tmp_path, name):
    old = open_dataset(shutil.copytree(FIXTURES / name, tmp_path / "set"))
    places, judged, (fault,) = homes(old), labels(old), validate(old)
    again = [*shlex.split(old.manifest.generator.command), "--seed", 1, "--workers", 1, "--out", "set", "--append"]
    if name == "format-1/jumping":  # Its own task is wrong, so it takes only another.
        assert "window-open" in command(*again, fails=True)
        again += ["--tasks", "reach", "--value-retries", 0]
    command(*again)
    new = open_dataset(old.root)
    assert len(homes(new)) == 2 * len(places) and places.items() <= homes(new).items()
    for labeller, pairs in labels(new).items():
        made_with_episodes = labeller in ("pairs", "regret", "policy-regret")
        assert pairs > judged[labeller] if made_with_episodes else pairs == judged[labeller]
    assert [finding[:60] for finding in validate(new)] == [fault[:60]]
    assert_loads(new, tmp_path)


@pytest.mark.slow
def test_a_process_that_dies_during_an_append_leaves_the_old_dataset_or_the_new(toy):
    old = homes(toy.write(name="start"))
    grown = old | homes(toy.write(name="more", seed=1))

    def append(fatal):
        steps = itertools.count()
        sys.addaudithook(lambda event, _: event == "os.rename" and next(steps) == fatal and os._exit(9))
        toy.write(seed=1, append=True)

    for fatal in itertools.count(step=2):
        shutil.rmtree(toy.folder / "toy", ignore_errors=True)
        root = shutil.copytree(toy.folder / "start", toy.folder / "toy")
        (victim := multiprocessing.get_context("fork").Process(target=append, args=[fatal])).start()
        victim.join()
        assert homes(open_dataset(root)) in (old, grown) and validate(root) == []
        assert homes(finished := toy.write(seed=1, append=True)) == grown and len(finished.pairs()) == 12
        if victim.exitcode != 9:
            break
    assert fatal > 10 and victim.exitcode == 0


def test_equal_actions_in_another_scene_are_another_episode_of_the_same_split(tmp_path):
    def scenes(name, greys):
        with h5py.File(tmp_path / name, "w") as file:
            for place, grey in enumerate(greys):
                file[f"data/demo_{place}/obs/top"] = np.full((8, 32, 32, 3), grey, np.uint8)
                file[f"data/demo_{place}/actions"] = np.linspace(0, 1, 16).reshape(8, 2)
        return tmp_path / name

    root = import_source(scenes("monday.hdf5", [40]), tmp_path / "set").root
    for greys in ([120, 40, 200], [200, 120]):
        new = import_source(scenes("tuesday.hdf5", greys), root, ImportSettings(split="validation"), append=True)
        assert len({video for _, video in new.iter_videos()}) == len(homes(new)) == 3
    assert new.tasks() == ["monday"] and validate(new) == []


def test_frames_that_were_turned_are_not_joined_by_unturned_ones_unasked(command, tmp_path):
    bring = ("pref-gen", "import", "demos.hdf5", "--out", "set", "--append")
    demos(tmp_path / "demos.hdf5", range(2), side=32)
    command(*bring, "--upside-down")
    demos(tmp_path / "demos.hdf5", range(3), side=32)
    assert "--upside-down" in command(*bring, fails=True)
    command(*bring, "--upside-down")
    assert len(homes(open_dataset(tmp_path / "set"))) == 3


def test_a_new_sentence_that_begins_like_a_stored_one_is_a_task_of_its_own(tmp_path):
    start = "pick up the black bowl between the plate and the ramekin and place it on the"
    for number, place in enumerate(["plate", "stove"]):
        with h5py.File(source := demos(tmp_path / f"{place}.hdf5", [number]), "a") as file:
            file["data/demo_0"].attrs["ep_meta"] = json.dumps({"lang": f"{start} {place}"})
        new = import_source(source, tmp_path / "set", append=True)
    assert [new.manifest.tasks[e.task].instruction for e in new.episodes()] == [f"{start} plate", f"{start} stove"]
