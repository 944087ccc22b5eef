"""Writers that meet each other, are killed, or run out of space."""

import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pytest

import data_cards
from data_cards import ImportSettings, PrefkitError, export_pairs, open_dataset, update_card, validate
from data_cards.base.files import write_atomically
from data_cards.card.dataset import edit_dataset
from data_cards.format.manifest import LabelSetInfo

pytestmark = pytest.mark.usefixtures("no_plots")
INFO = LabelSetInfo(origin="teacher", annotator="rule")


def contents(root):
    files = (path for path in root.rglob("*") if path.is_file() and path.name not in ("lock", "figures"))
    return {str(path.relative_to(root)): path.read_bytes() for path in files}


def relabel(root, count):
    with edit_dataset(root) as draft:
        draft.add_labels("rule", INFO, [("train", draft.dataset.pairs()[:count])], replace=True)


def test_a_dataset_that_is_being_changed_is_not_moved_aside(toy):
    root = toy.write().root
    with edit_dataset(root) as draft:
        with pytest.raises(PrefkitError, match="Another prefkit command"):
            toy.write(seed=1, overwrite=True)
        draft.add_labels("rule", INFO, [("train", draft.dataset.pairs())])
    assert validate(root) == [] and [path.name for path in root.parent.iterdir()] == ["toy"]


def test_a_reader_that_is_overtaken_does_not_call_the_data_damaged(toy):
    stale = toy.write()
    toy.write(seed=1, overwrite=True)
    with pytest.raises(PrefkitError, match="changed"):
        stale.pairs()


def test_the_second_of_two_exports_to_one_file_is_refused(toy, tmp_path, monkeypatch):
    dataset, out, read = toy.write(), tmp_path / "pairs.csv", data_cards.Dataset.pairs

    def overtaken(*arguments, **options):
        monkeypatch.setattr(data_cards.Dataset, "pairs", read)
        export_pairs(dataset, out, split="validation")
        return read(*arguments, **options)

    monkeypatch.setattr(data_cards.Dataset, "pairs", overtaken)
    with pytest.raises(PrefkitError, match="exists"):
        export_pairs(dataset, out, split="train")
    assert out.read_text().count("validation") == 2 and not list(tmp_path.glob(".*"))


def test_writers_of_one_file_take_turns(tmp_path):
    def write(number):
        write_atomically(tmp_path / "out", bytes([number]) * 100_000)
        content = (tmp_path / "out").read_bytes()
        return len(content), len(set(content))

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(write, range(40))) == {(100_000, 1)}
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


@pytest.fixture
def kills(tmp_path, monkeypatch):
    """Copies of a folder as a kill would leave it, before each rename or deletion that ``change`` makes in it."""

    def run(root, change):
        copies, numbers = [], itertools.count()

        def watched(step):
            def copy_first(path, *arguments, **options):
                if path.is_relative_to(root) and ".prefkit" not in path.parts and path.exists():
                    copies.append(shutil.copytree(root, tmp_path / f"killed-{next(numbers)}"))
                return step(path, *arguments, **options)

            return copy_first

        with monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(Path, name, watched(getattr(Path, name)))
            change()
        return copies

    return run


def loaded_rows(root, config):
    return len(datasets.load_dataset(str(root), config, split="train", cache_dir=str(root.parent / "cache")))


def test_a_killed_edit_never_shows_and_the_next_writer_clears_up(toy, kills):
    relabel(root := toy.write().root, 2)
    seen = set()
    for killed in kills(root, lambda: relabel(root, 3)):
        assert validate(killed) == []
        seen.add((len(open_dataset(killed).pairs(labels="rule")), loaded_rows(killed, "pairs_rule")))
        with pytest.raises(PrefkitError), edit_dataset(killed) as draft:
            draft.add_labels("rule", INFO, [])
        assert set(contents(killed)) == {*draft.dataset.manifest.files, "manifest.json", "README.md"}
        assert all(path in (killed / "README.md").read_text() for path in draft.manifest.shards("pairs_rule"))
    assert seen == {(2, 2), (3, 2), (3, 3)}  # By the manifest, and by the card.


def test_a_killed_upgrade_leaves_the_old_manifest_or_the_new_one(kills, tmp_path):
    root = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/dataset", tmp_path / "old")
    old = (root / "manifest.json").read_bytes()
    copies = kills(root, lambda: relabel(root, 2))
    new = (root / "manifest.json").read_bytes()
    assert {(killed / "manifest.json").read_bytes() for killed in copies} == {old, new}
    assert not [problem for killed in copies for problem in validate(killed)]
    before, after = json.loads(old), json.loads(new)
    assert (before["format_version"], after["format_version"], "facts" in before) == (1, 2, False)
    assert (after["facts"]["fps"], after["facts"]["action_space"]["high"]) == (80, [1, 1, 1, 1])
    assert all(after["files"][path] == file for path, file in before["files"].items() if path.endswith(".parquet"))


def test_a_killed_overwrite_never_loads_half_made_and_is_finished_by_a_second_run(toy, kills):
    def write(name, count):
        splits = {"train": toy.episodes(count), "validation": toy.episodes(2, seed=9)}
        return toy.write(splits, [], name, tasks={"reach": "reach"}, overwrite=True).root

    root = write("toy", 2)
    copies = kills(root, lambda: write("toy", 4))
    assert len(copies) > 5
    for killed in copies:
        if (killed / "manifest.json").exists():
            assert validate(killed) == []
        else:
            with pytest.raises(FileNotFoundError, match="unfinished"):
                loaded_rows(killed, None)
        assert contents(write(killed.name, 4)) == contents(root)


def test_running_a_finished_command_again_brings_its_card_level(toy, kills):
    killed = kills(toy.folder / "toy", toy.write)[-1]
    assert (killed / "manifest.json").exists() and "Unfinished" in (killed / "README.md").read_text()
    assert contents(toy.write(name=killed.name).root) == contents(toy.folder / "toy")


def test_a_failed_edit_leaves_no_file(toy):
    before = contents(root := toy.write().root)
    with pytest.raises(PrefkitError, match="label"), edit_dataset(root) as draft:
        a, b = toy.episodes(2)
        draft.add_labels("rule", INFO, [("train", draft.dataset.pairs()), ("train", [toy.pair(a, b, label=2)])])
    assert contents(root) == before and not (root / "pairs_rule").exists()


def test_nothing_is_spent_on_a_folder_that_cannot_be_written(toy, full_disk):
    episodes = iter(toy.episodes(4))
    with pytest.raises(PrefkitError, match="Cannot write"), full_disk():
        data_cards.write_dataset(toy.folder / "new", {"train": episodes}, tasks={"reach": "reach"})
    assert len(list(episodes)) == 4 and not (toy.folder / "new").exists()
    root, asked = toy.write().root, []
    with pytest.raises(PrefkitError, match="Cannot write"), full_disk(), edit_dataset(root):
        asked.append("a teacher")
    assert not asked


@pytest.mark.parametrize("room", [0, 4100])
def test_a_full_disk_is_named_and_changes_nothing(toy, tmp_path, full_disk, room):
    source, file = toy.write({"train": toy.episodes(100)}).root, tmp_path / "in.npz"
    export_pairs(source, file)
    root = data_cards.import_npz(file, tmp_path / "set", ImportSettings(task="walk")).root
    before = contents(tmp_path)
    for attempt in (
        lambda: update_card(root, license="mit"),
        lambda: export_pairs(root, tmp_path / "out.csv"),
        lambda: export_pairs(root, file, overwrite=True),
        lambda: data_cards.import_npz(file, root, ImportSettings(task="run")),
    ):
        with pytest.raises(PrefkitError, match="Cannot write"), full_disk(room):
            attempt()
        assert contents(tmp_path) == before
    with pytest.raises(PrefkitError, match="Cannot write"), full_disk(room):
        toy.write(name="new")
    assert validate(toy.write(name="new")) == []
    with full_disk(room):
        found = validate(root), data_cards.summarize(root), data_cards.audit_dataset(root)
        video = data_cards.decode_video(data_cards.encode_video(np.zeros((2, 16, 16, 3), np.uint8)))
    assert found[0] == [] and len(video) == 2


def test_each_batch_is_written_before_the_next_is_made(toy, no_plots):
    pairs = (dataset := toy.write()).pairs()
    merged = [replace(pair, votes=(0.0, 1.0)) for pair in pairs[4:]]

    def batches():
        for number, batch in enumerate((pairs[:2], pairs[2:4], merged)):
            assert len(list(dataset.root.glob("pairs_rule/*"))) == number
            yield "train", batch

    with edit_dataset(dataset.root) as draft:
        draft.add_labels("rule", INFO, batches())
    assert draft.dataset.pairs("train", "rule") == pairs[:4] + merged and validate(dataset.root) == []
