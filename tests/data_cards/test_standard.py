"""A dataset that another tool wrote from docs/format.md."""

import json
from dataclasses import replace
from pathlib import Path

import datasets
import pytest

from annotators import import_labels
from data_cards import ActionSpace, Facts, Manifest, PrefkitError, open_dataset, validate
from data_cards.format import facts, manifest, schema


def edit_manifest(root, change):
    change(raw := json.loads((root / "manifest.json").read_text()))
    (root / "manifest.json").write_text(json.dumps(raw))


def test_a_dataset_written_with_pyarrow_and_json_alone_is_valid(foreign):
    dataset = open_dataset(foreign.root)
    assert validate(dataset) == []
    for episode, row in zip(dataset.episodes(), foreign.episodes, strict=True):
        assert (episode.observations.tolist(), episode.actions.tolist()) == (row["observations"], row["actions"])
        assert (episode.rewards, episode.log_probs, episode.seed, episode.success) == (None,) * 4
    found = [(p.lengths, p.length_b, p.label, p.votes, p.reason, p.score_a) for p in dataset.pairs()]
    assert found == [((3, 5), 5, 0.25, (0, 0.5), None, None), ((2, 2), None, 1, None, None, None)]
    assert [(q.pair_id, q.lengths) for q in dataset.queries()] == [(foreign.queries[0]["pair_id"], (4, 3))]
    assert all(replace(row, pair_id="") == row for row in [*dataset.pairs(), *dataset.queries()])


def test_what_prefkit_does_not_know_survives_a_new_label_set(foreign, tmp_path):
    root, written = foreign.root, json.loads((foreign.root / "manifest.json").read_text())
    (tmp_path / "sheet.csv").write_text(f"pair_id,choice\n{foreign.pairs[0]['pair_id']},a\n")
    dataset = import_labels(root, "ann", tmp_path / "sheet.csv")
    assert [(pair.lengths, pair.label, pair.votes) for pair in dataset.pairs(labels="ann")] == [((3, 5), 1, None)]
    assert foreign.unknown(json.loads((root / "manifest.json").read_text())) == foreign.unknown(written)
    assert validate(root) == [] and not dataset.manifest.label_sets["pairs"].remakeable
    card = (root / "README.md").read_text()
    assert "panel (&lt;b&gt;jury&lt;/b&gt;)" in card and "continuous, from -inf to 9" in card
    for config, column, values in (
        ("pairs", "seconds", [1.5] * 2),
        ("episodes", "operator", ["kim"] * 3),
        ("depth", "metres", [2]),
    ):
        loaded = datasets.load_dataset(str(root), config, cache_dir=str(tmp_path / "cache"))
        assert list(loaded["train"][column]) == list(dataset.to_datasets(config)["train"][column]) == values
    assert list(dataset.to_datasets()["train"]["reason"]) == [None, None]


@pytest.mark.parametrize("tasks", [None, ["other"]])
def test_a_file_whose_entry_hides_its_task_is_a_problem(foreign, tasks):
    edit_manifest(foreign.root, lambda raw: raw["files"]["episodes/train-00000.parquet"].update(tasks=tasks))
    (problem,) = validate(foreign.root)
    assert "episodes/train-00000.parquet" in problem and "wipe" in problem


def test_a_missing_required_column_or_camera_and_a_bad_fact_are_named(foreign):
    (foreign.root / "pairs/train-00000.parquet").unlink()
    (foreign.root / "pairs").rmdir()
    foreign.write("pairs", [{"pair_id": "p1"}], {})
    edit_manifest(foreign.root, lambda raw: raw.update(files=foreign.files, facts={"cameras": ["top"]}))
    column, camera = validate(foreign.root)
    assert "column task" in column and "videos/" in camera
    edit_manifest(foreign.root, lambda raw: raw["facts"].update(cameras=["../top"]))
    with pytest.raises(PrefkitError, match=r"manifest.json.*cameras.*'../top'"):
        open_dataset(foreign.root)


def test_the_standard_names_every_column_and_field():
    page = (Path(__file__).parents[2] / "docs/format.md").read_text()
    records = [Manifest, Facts, ActionSpace, facts.GeneratorInfo, facts.SimulatorInfo, facts.ConfoundInfo]
    records += [manifest.TaskInfo, manifest.PolicyInfo, manifest.LabelSetInfo, manifest.FileInfo]
    names = {*schema.PAIRS.names, *schema.EPISODES.names, *schema.VIDEOS.names}
    assert not [name for name in names.union(*(r.model_fields for r in records)) if f"`{name}`" not in page]
    assert all(f"**`{name}`**" in page for name in schema.REQUIRED)
