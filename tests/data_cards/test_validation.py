import hashlib
import json
import re
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_cards import PrefkitError, audit_dataset, open_dataset, validate

pytestmark = pytest.mark.usefixtures("no_plots")
PAIRS, EPISODES = "pairs/train-00000.parquet", "episodes/train-00000.parquet"


def rewrite(dataset, path, column, value):
    """Change a shard's first row as another tool might, with a checksum to match."""
    table = dataset.read_table(path)
    rows = table.to_pylist()
    rows[0][column] = value
    pq.write_table(pa.Table.from_pylist(rows, table.schema), dataset.root / path)
    entry, content = dataset.manifest.files[path], (dataset.root / path).read_bytes()
    entry.sha256, entry.size = hashlib.sha256(content).hexdigest(), len(content)
    dataset.manifest.save(dataset.root)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "truncated"),
        (lambda file: file.write_bytes(file.read_bytes()[::-1]), "checksum"),
    ],
)
def test_a_damaged_shard_is_named(toy, damage, message):
    root = toy.write().root
    damage(root / EPISODES)
    (problem,) = validate(root)
    assert EPISODES in problem and message in problem


@pytest.mark.parametrize(
    ("path", "column", "value", "message"),
    [
        (PAIRS, "start_a", 5, "step 17"),
        (PAIRS, "episode_b", "gone", "gone"),
        (PAIRS, "label", 1.5, "label 1.5"),
        (PAIRS, "label", float("nan"), "label nan"),
        (PAIRS, "label", None, "no label"),
        (EPISODES, "actions", [[0, float("nan")]] * 12, "NaN"),
    ],
)
def test_a_bad_row_is_named_and_stops_the_audit(toy, command, path, column, value, message):
    dataset = toy.write(name="my toy")
    rewrite(dataset, path, column, value)
    problem = validate(dataset.root)[0]
    assert problem.startswith(path) and message in problem
    with pytest.raises(PrefkitError, match="pref-gen validate") as refusal:
        audit_dataset(dataset.root)
    command(*shlex.split(str(refusal.value).split("`")[1]), fails=True)
    assert problem in command.notices


@pytest.mark.parametrize("text", ['{"a":' * 5000, "[1]"], ids=["deep", "list"])
def test_stored_attributes_that_cannot_be_read_are_named(toy, text):
    rewrite(dataset := toy.write(), EPISODES, "attributes", text)
    assert "attributes" in validate(dataset.root)[0]
    with pytest.raises(PrefkitError, match="attributes"):
        open_dataset(dataset.root).episodes()


@pytest.mark.parametrize("path", ["../secret", "/etc/hostname", "pairs/../../secret", "pairs/..", r"pairs\..\x"])
def test_a_manifest_path_that_leaves_the_folder_is_refused(toy, path):
    file = toy.write().root / "manifest.json"
    manifest = json.loads(file.read_text())
    manifest["files"][path] = {"sha256": "0", "size": 1}
    file.write_text(json.dumps(manifest))
    with pytest.raises(PrefkitError, match=re.escape(repr(path))):
        open_dataset(file.parent)
