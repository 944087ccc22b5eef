"""A card counts only what has changed, and is the one that counting everything gives."""

import shutil
from collections import Counter
from dataclasses import replace

import pytest

from annotators import AnnotateSettings, annotate
from data_cards import Dataset, audit_dataset, open_dataset, summarize, update_card, validate
from data_cards.audit.measurements import audit_changes
from data_cards.card.dataset import edit_dataset
from data_cards.format.manifest import LabelSetInfo
from data_cards.format.schema import encode_episodes
from data_cards.store.task_reader import Memo, TaskReader

pytestmark = pytest.mark.usefixtures("no_plots")


def write(toy, tasks=2, name="toy"):
    """The tasks take turns in the shards."""
    splits = {}
    for seed, (split, count) in enumerate({"train": 24, "validation": 4}.items()):
        episodes = toy.episodes(count * tasks, seed)
        splits[split] = [toy.change(e, task=f"task-{n // 2 % tasks}") for n, e in enumerate(episodes)]
    return toy.write(splits, name=name).root


def add(root, name, pairs, origin="people", annotator="kim"):
    with edit_dataset(root) as draft:
        draft.add_labels(name, LabelSetInfo(origin=origin, annotator=annotator), [("train", pairs)], replace=True)


def assert_as_from_scratch(root):
    dataset, card = open_dataset(root), (root / "README.md").read_text()
    assert audit_changes(TaskReader(dataset, Memo.load(dataset))) == audit_dataset(root)
    shutil.rmtree(copy := root.with_name("copy"), ignore_errors=True)
    shutil.copytree(root, copy, ignore=shutil.ignore_patterns(".prefkit"))
    assert card == update_card(copy).read_text() and "Agreement between label sets" in card


@pytest.fixture
def reads(monkeypatch):
    """How often each shard is read."""
    counts, read_file = Counter(), Dataset.read_file
    monkeypatch.setattr(Dataset, "read_file", lambda self, path: counts.update([path]) or read_file(self, path))
    return counts


@pytest.mark.slow
def test_after_any_change_the_card_is_that_of_a_full_audit(toy):
    pairs = open_dataset(root := write(toy)).pairs()
    mirrored = [replace(p, episode_a=p.episode_b, episode_b=p.episode_a, pair_id="") for p in pairs]
    add(root, "kim", pairs[:9] + mirrored[9:15])
    assert_as_from_scratch(root)
    add(root, "kim", [replace(p, label=1 - p.label) for p in pairs[:9]] + mirrored[9:15])
    assert_as_from_scratch(root)
    add(root, "model", [replace(p, annotator="vlm/m", votes=(1.0, p.label)) for p in pairs[3:]], "model", "vlm/m")
    add(root, "kim", pairs[:20])
    assert_as_from_scratch(root)
    for sign in (1, -1):
        scored = [replace(p, annotator="regret", score_a=sign * 1.0, score_b=sign * 2.0) for p in pairs]
        add(root, "regret", scored, "teacher", "regret")
    assert_as_from_scratch(root)
    with edit_dataset(root) as draft:  # The same ids, as when values are added.
        episodes = draft.dataset.episodes("validation")
        draft.remove_file("episodes/validation-00000.parquet")
        moved = [replace(e, success=True, observations=draft.dataset.episodes()[0].observations) for e in episodes]
        draft.add_file(encode_episodes("validation", 1, moved))
    assert_as_from_scratch(root)
    with edit_dataset(root) as draft:
        draft.manifest.facts.reason_attributes = {"oak": {"table": "oak"}}
        draft.add_labels("why", draft.manifest.label_sets["kim"], [("train", [replace(pairs[0], reason_key="oak")])])
    with edit_dataset(root) as draft:
        draft.manifest.facts.reason_attributes = {}
    assert_as_from_scratch(root)


@pytest.mark.parametrize("damage", ["edited", "deleted", "other code"])
def test_damaged_figures_are_counted_again(toy, monkeypatch, damage):
    with monkeypatch.context() as other:
        if damage == "other code":
            other.setattr("data_cards.store.task_reader._CODE", "other")
            other.setattr("data_cards.audit.measurements.measure_cues", lambda *given: [])
        (path,) = (root := write(toy)).glob("assets/card-figures-*")
    edited = path.read_bytes().replace(b'"ties": 0', b'"ties": 7')
    assert edited != path.read_bytes()
    if damage == "edited":
        path.write_bytes(edited)
    elif damage == "deleted":
        path.unlink()
    add(root, "kim", open_dataset(root).pairs()[:5])
    assert_as_from_scratch(root)
    assert validate(root) == [] and len(list(root.glob("assets/card-figures-*"))) == 1


@pytest.mark.slow
def test_a_new_label_set_reads_only_its_own_episodes_even_after_a_download(toy, monkeypatch, reads):
    monkeypatch.setattr("data_cards.exchange.episodes.SHARD_BYTES", 1000)
    shutil.rmtree((root := write(toy)) / ".prefkit")  # It is never published.
    reads.clear()
    dataset = annotate(root, "one", AnnotateSettings(teacher="oracle", budget=1))
    read = {path for path in reads if path.startswith("episodes/")}
    (pair,) = dataset.pairs("train", "one")
    shards = dataset.manifest.shards("episodes")
    ids = {path: dataset.read_table(path)["episode_id"].to_pylist() for path in shards}
    assert len(shards) > 20 and read == {path for path in shards if {pair.episode_a, pair.episode_b} & {*ids[path]}}
    assert_as_from_scratch(root)


def test_shards_that_tasks_share_are_not_read_again_for_each(toy, reads):
    found = []
    for root in (write(toy, 2, "two"), write(toy, 6, "six")):
        reads.clear()
        update_card(root)
        summarize(root)
        found.append(dict(reads))
    assert found[0] == found[1] != {}


def test_shared_shards_past_the_budget_are_let_go(toy, monkeypatch, reads):
    monkeypatch.setattr("data_cards.exchange.episodes.SHARD_BYTES", 40_000)
    root = write(toy)
    reads.clear()
    report, held = audit_dataset(root), reads.total()
    monkeypatch.setattr("data_cards.store.task_reader._HELD_BYTES", 1)
    assert audit_dataset(root) == report and reads.total() > held
