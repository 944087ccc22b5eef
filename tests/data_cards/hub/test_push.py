import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import HfApi, constants

from annotators import import_labels
from data_cards import PrefkitError, open_dataset, push_dataset, validate
from data_cards.base.hub_client import parse_hub_id
from data_cards.card.dataset import edit_dataset
from data_cards.card.user_text import END
from data_cards.format.manifest import LabelSetInfo
from data_cards.store.writer import journal_marks, journal_path

pytestmark = pytest.mark.usefixtures("no_plots")
NAME = "alice/toy"


def add_labels(root, name, count=4, origin="people", reason=None, entries=(), **settings):
    if entries:
        (path := journal_path(root, name)).parent.mkdir(exist_ok=True)
        path.write_text("\n".join(["header", *entries]))
        settings |= {"journal_entries": len(entries), "last_entry": journal_marks(path)[-1]}
    with edit_dataset(root) as draft:
        pairs = [replace(pair, label=0.5, reason=reason) for pair in draft.dataset.pairs()[:count]]
        info = LabelSetInfo(origin=origin, annotator=name, settings=settings)
        draft.add_labels(name, info, [("train", pairs)], replace=True)


@pytest.mark.parametrize("labelled_on_the_hub", [False, True])
def test_what_prefkit_does_not_know_is_pushed_as_it_is(hub, foreign, tmp_path, labelled_on_the_hub):
    root, written = foreign.root, json.loads((foreign.root / "manifest.json").read_text())
    if labelled_on_the_hub:
        add_labels(other := shutil.copytree(root, tmp_path / "other"), "bob")
        push_dataset(other, NAME)
    push_dataset(root, NAME)
    files = hub.repo(NAME).files
    pushed = json.loads(files["manifest.json"])
    assert foreign.unknown(pushed) == foreign.unknown(written)
    assert ("bob" in pushed["label_sets"]) == labelled_on_the_hub
    assert all(files[path] == (root / path).read_bytes() for path in written["files"])
    assert b"config_name: depth" in files["README.md"]


def test_episodes_alone_are_pushed(hub, toy):
    dataset = toy.write(pairs=[], tasks={"reach": "reach"})
    push_dataset(dataset.root, NAME)
    assert set(hub.repo(NAME).files) == {*dataset.manifest.files, "manifest.json", "README.md", ".gitattributes"}


def test_only_the_manifests_files_go_up_and_privately(hub, toy):
    dataset = toy.write()
    for stray in (".env", "journals/bob.jsonl", "pairs/train-00099.parquet"):
        (dataset.root / stray).parent.mkdir(exist_ok=True)
        (dataset.root / stray).write_text("private")
    result = push_dataset(dataset.root, NAME)
    repo = hub.repo(NAME)
    assert repo.private
    assert set(repo.files) == {*dataset.manifest.files, "manifest.json", "README.md", ".gitattributes"}
    assert all(repo.files[path] == (dataset.root / path).read_bytes() for path in result.uploaded)
    again = push_dataset(dataset.root, NAME)
    assert (again.uploaded, again.commit, len(repo.commits)) == ([], result.commit, 2)


def test_going_public_takes_the_flag_every_time(hub, toy, capsys):
    root = toy.write().root
    push_dataset(root, NAME)
    push_dataset(root, NAME, public=True)
    assert not hub.repo(NAME).private
    assert "names no licence" in capsys.readouterr().err
    with pytest.raises(PrefkitError, match="--public"):
        push_dataset(root, NAME)


def test_a_dry_run_foretells_the_push_and_changes_nothing(hub, toy):
    root = toy.write().root
    assert push_dataset(root, NAME, dry_run=True).uploaded and not hub.repos
    push_dataset(root, NAME)
    other = toy.write({"train": toy.episodes(6, seed=5)}, name="other").root
    planned = push_dataset(other, NAME, dry_run=True)
    assert len(hub.repo(NAME).commits) == 2
    done = push_dataset(other, NAME)
    assert (planned.uploaded, planned.deleted) == (done.uploaded, done.deleted)


def test_stale_shards_go_and_other_peoples_files_stay(hub, toy):
    first = push_dataset(toy.write().root, NAME)
    repo = hub.repo(NAME)
    repo.commit(repo.files | {"pairs_bob/train-00000.parquet": b"uploaded by hand"})
    other = toy.write({"train": toy.episodes(6, seed=5)}, name="other")
    result = push_dataset(other.root, NAME)
    figures, *shards = result.deleted
    assert "card-figures" in figures and shards == [
        "episodes/validation-00000.parquet",
        "pairs/validation-00000.parquet",
    ]
    assert "pairs_bob/train-00000.parquet" in repo.files
    assert open_dataset(NAME).pairs() == other.pairs()
    assert open_dataset(f"{NAME}@{first.commit}").splits == ["train", "validation"]


def test_grades_that_only_the_hub_has_survive(hub, toy, tmp_path):
    ours = toy.write().root
    theirs = Path(shutil.copytree(ours, tmp_path / "theirs"))
    a, b, *_ = (episode.episode_id for episode in open_dataset(ours).episodes())
    (sheet := tmp_path / "grades.csv").write_text(f"episode_id,grade\n{a},5\n{b},1\n")
    grades = import_labels(theirs, "bob", sheet).grades("bob")
    push_dataset(theirs, NAME)
    assert push_dataset(ours, NAME).deleted == []
    assert open_dataset(NAME).grades("bob") == grades
    sheet.write_text(f"episode_id,grade\n{a},4\n{b},1\n")
    with pytest.raises(PrefkitError, match="1 answers"):
        push_dataset(import_labels(ours, "bob", sheet).root, NAME)


def test_a_label_set_and_text_that_only_the_hub_has_survive(hub, toy, tmp_path):
    ours = toy.write().root
    theirs = Path(shutil.copytree(ours, tmp_path / "theirs"))
    add_labels(theirs, "bob")
    (theirs / "README.md").write_text((theirs / "README.md").read_text().replace(END, f"Bob was here.\n{END}"))
    push_dataset(theirs, NAME)
    add_labels(ours, "carol")
    assert all("card-figures" in path for path in push_dataset(ours, NAME).deleted)
    merged = open_dataset(NAME)
    assert sorted(merged.label_sets) == ["bob", "carol", "pairs"] and validate(merged) == []
    card = hub.repo(NAME).files["README.md"].decode()
    assert "config_name: pairs_bob" in card and "Bob was here." in card
    assert open_dataset(ours).label_sets == ["pairs", "carol"]
    assert push_dataset(ours, NAME).uploaded == []


def test_labels_on_the_hub_are_neither_orphaned_nor_overwritten(hub, toy):
    root = toy.write().root
    add_labels(root, "bob", entries="abcd")
    push_dataset(root, NAME)
    with pytest.raises(PrefkitError, match=r"'bob'.*episodes"):
        push_dataset(toy.write(name="other", seed=1).root, NAME)
    add_labels(root, "bob", count=1, entries="abcXYZ")  # A copy that went its own way, and further.
    with pytest.raises(PrefkitError, match=r"'bob'.* 3 answers"):
        push_dataset(root, NAME)
    assert len(hub.repo(NAME).commits) == 2
    add_labels(root, "bob", count=3, entries="abcde")  # Bob undid an answer.
    push_dataset(root, NAME)
    assert len(open_dataset(NAME).pairs(labels="bob")) == 3


def test_reasons_on_the_hub_are_not_overwritten(hub, toy):
    root = toy.write().root
    for journal, reason in (("one", None), ("two", "it is faster")):
        add_labels(root, "bob", reason=reason, journal=journal)
        push_dataset(root, NAME)
    add_labels(root, "bob", origin="teacher")
    with pytest.raises(PrefkitError, match=r"'bob'.* 4 answers"):
        push_dataset(root, NAME)


def test_edits_on_the_hub_that_cannot_be_kept_are_announced(hub, toy, capsys):
    root = toy.write().root
    for _ in range(2):
        push_dataset(root, NAME)
    assert "has edits" not in capsys.readouterr().err
    repo = hub.repo(NAME)
    repo.commit(repo.files | {"README.md": repo.files["README.md"] + b"Thanks to the lab."})
    push_dataset(root, NAME, dry_run=True)
    assert "has edits outside its marked section" in capsys.readouterr().err


@pytest.mark.parametrize("first", [True, False])
def test_a_push_that_races_another_is_refused(hub, toy, first):
    if not first:
        push_dataset(toy.write().root, NAME)
    hub.before_commit = lambda: hub.repo(NAME).commit(hub.repo(NAME).files)
    with pytest.raises(PrefkitError, match=r"412.*same command again"):
        push_dataset(toy.write(name="other", seed=1).root, NAME)


@pytest.mark.parametrize(
    ("token", "name", "message"),
    [
        ("", NAME, "HF_TOKEN"),
        ("hf_expired_secret", NAME, "token has expired"),
        ("hf_alice_may_read", NAME, "403"),
        ("hf_alice_may_write", "bob/toy", "403"),
        ("hf_pasted secret", NAME, "holds a space"),
    ],
)
def test_a_refusal_is_explained_without_the_token(hub, toy, monkeypatch, capfd, caplog, token, name, message):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(PrefkitError, match=message) as error:
        push_dataset(toy.write().root, name)
    assert not token or token not in str(error.value) + "".join(capfd.readouterr()) + caplog.text
    assert not hub.repos


def test_a_damaged_dataset_and_a_foreign_repository_are_refused(hub, toy):
    root = toy.write().root
    push_dataset(root, NAME)
    hub.repo(NAME).commit({"train.csv": b"1"})
    with pytest.raises(PrefkitError, match=f"{NAME} .*prefkit dataset"):
        push_dataset(root, NAME)
    with pytest.raises(PrefkitError, match=r"manifest\.json"):
        open_dataset(NAME)
    (root / "pairs/train-00000.parquet").write_bytes(b"PAR1")
    with pytest.raises(PrefkitError, match=r"train-00000.parquet.*truncated"):
        push_dataset(root, "alice/new")


def test_reading_from_the_hub(hub, toy, monkeypatch):
    dataset = toy.write()
    push_dataset(dataset.root, NAME)
    for source, message in (("alice/absent", "Repository Not Found"), (f"{NAME}@v9", "Revision Not Found")):
        with pytest.raises(PrefkitError, match=message):
            open_dataset(source)
    with pytest.raises(PrefkitError, match="hf download"):
        add_labels(open_dataset(NAME).root, "bob")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_dataset(NAME).pairs() == dataset.pairs()


def test_a_hub_manifest_cannot_name_a_path_outside(hub, toy):
    push_dataset(toy.write().root, NAME)
    repo = hub.repo(NAME)
    manifest = json.loads(repo.files["manifest.json"])
    manifest["files"]["../outside.parquet"] = {"sha256": "0", "size": 1}
    repo.commit(repo.files | {"manifest.json": json.dumps(manifest).encode()})
    with pytest.raises(PrefkitError, match=r"\.\./outside.parquet"):
        open_dataset(NAME)


def test_a_mistyped_folder_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sets").mkdir()
    for text in ("data/metaworld", "sets/typo", "./a/b", "/a/b", "a/b/c", "../b", "~/b", "name"):
        assert parse_hub_id(text) is None
    assert parse_hub_id("alice/toy.v2") == ("alice/toy.v2", None)
    assert parse_hub_id("sets/typo@refs/pr/1") == ("sets/typo", "refs/pr/1")


def test_no_writer_changes_a_dataset_during_its_push(hub, toy):
    root, outcomes = toy.write().root, []

    def overwrite():
        try:
            outcomes.append(toy.write(seed=1, overwrite=True))
        except PrefkitError as error:
            outcomes.append(str(error))

    hub.before_commit = overwrite
    push_dataset(root, NAME)
    assert "Another prefkit command" in str(outcomes[0]) and validate(NAME) == []


def test_yaml_typed_on_the_hub_is_kept_as_typed_or_named(hub, toy, capsys):
    push_dataset(root := toy.write().root, NAME)
    repo, typed = hub.repo(NAME), b"# Ours.\nversion: 1.10\n"
    repo.commit(repo.files | {"README.md": repo.files["README.md"].replace(b"tags:\n", typed + b"tags:\n- hub\n")})
    push_dataset(root, NAME)
    assert typed in repo.files["README.md"] and "YAML ('tags')" in capsys.readouterr().err


def test_a_full_disk_is_named_in_a_push_and_a_download(hub, toy, full_disk):
    push_dataset(root := toy.write().root, NAME)
    for attempt in (lambda: open_dataset(NAME), lambda: push_dataset(root, NAME)):
        with pytest.raises(PrefkitError, match="Free some space"), full_disk():
            attempt()
    open_dataset(NAME)
    (root / "README.md").unlink()
    with pytest.raises(PrefkitError, match="Cannot write"), full_disk():
        push_dataset(root, "alice/other")


@pytest.mark.slow
def test_the_advice_about_the_hub_works(hub, toy, follow, capsys):
    def hf(message):
        words = shlex.split(message.partition(": hf ")[2])
        subprocess.run([Path(sys.executable).with_name("hf"), *words], check=True, capture_output=True)

    push_dataset(root := toy.write(name="my toy").root, NAME, public=True)
    follow(capsys.readouterr().err)
    assert open_dataset(root).manifest.license == "cc-by-4.0"
    cached = open_dataset(NAME).root
    (cached / "pairs/train-00000.parquet").write_bytes(b"PAR1")
    hf(validate(cached)[0])
    assert validate(cached) == []
    with pytest.raises(PrefkitError) as refusal:
        add_labels(cached, "bob")
    hf(str(refusal.value))
    add_labels(Path("data/toy"), "bob")
    assert validate("data/toy") == []


def test_a_download_asks_for_folders_and_not_for_each_file(hub, toy, monkeypatch):
    """The client matches every pattern against every file."""
    monkeypatch.setattr("data_cards.exchange.episodes.SHARD_BYTES", 1)
    dataset, asked, download = toy.write(), [], HfApi.snapshot_download
    push_dataset(dataset.root, NAME)
    monkeypatch.setattr(
        HfApi, "snapshot_download", lambda *a, **k: asked.extend(k["allow_patterns"]) or download(*a, **k)
    )
    assert validate(open_dataset(NAME)) == []
    assert len(asked) < len(dataset.manifest.shards("episodes"))
