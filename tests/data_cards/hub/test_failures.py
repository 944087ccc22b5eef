"""A Hub that refuses, drops or is cut off, under ``pref-gen push`` and ``pref-train push`` alike."""

import copy
import itertools
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from huggingface_hub import HfApi, constants

from data_cards import PrefkitError, open_dataset, push_dataset, validate
from data_cards.base.hub_client import warn_unless_newest
from data_cards.hub.repository import check_counts

pytestmark = pytest.mark.usefixtures("no_plots")
NAME = "alice/toy"
LIMITED = (429, "Slow down", None, {"RateLimit": '"api";r=0;t=55'})


class Pushed:
    """Two versions of a dataset or of a run, and the function that pushes them."""

    def __init__(self, hub, kind, push, old, new):
        self.hub, self.kind, self.old, self.new = hub, kind, old, new
        self.push = partial(push, repo_id=NAME)

    @property
    def repo(self):
        return self.hub.repo(NAME, self.kind)

    def add_yaml(self, line):
        self.push(self.new, dry_run=True)  # A run has no card before.
        (card := self.new / "README.md").write_text(card.read_text().replace("---\n", f"---\n{line}\n", 1))


@pytest.fixture(scope="module")
def runs(tmp_path_factory, metaworld_data):
    import trainer

    settings = partial(trainer.BTSettings, data=metaworld_data.root, steps=1, hidden_size=8, tasks="pick-place")
    return [trainer.train(settings(seed=seed), tmp_path_factory.mktemp("runs") / "run").path for seed in (0, 1)]


@pytest.fixture(params=["datasets", "models"])
def pushed(request, toy, tmp_path):
    if request.param == "datasets":
        push, versions = push_dataset, [toy.write().root, toy.write({"train": toy.episodes(6, 5)}, name="new").root]
    else:
        from trainer import push_run as push

        versions = [shutil.copytree(run, tmp_path / str(i)) for i, run in enumerate(request.getfixturevalue("runs"))]
    return Pushed(request.getfixturevalue("hub"), request.param, push, *versions)


@pytest.mark.slow
def test_a_push_cut_at_any_request_leaves_a_whole_version_and_finishes_when_run_again(pushed, hub):
    pushed.push(pushed.old)
    before, start = copy.deepcopy(hub.repos), len(hub.requests)
    old = pushed.repo.files
    pushed.push(pushed.new, public=True)
    new, requests, seen = pushed.repo.files, hub.requests[start:], []
    assert any("xet-write-token" in path for path in requests) and not any("/lfs/" in path for path in requests)
    for late, count in itertools.product((False, True), range(len(requests))):
        if late and not requests[count].endswith(("commit/main", "settings")):
            continue  # The others change nothing, so the moment of the cut makes no difference.
        shutil.rmtree(constants.HF_HUB_CACHE)
        hub.repos, hub.cut_from, hub.cut_late = copy.deepcopy(before), len(hub.requests) + count, late
        with pytest.raises(PrefkitError, match=r"alice/toy.*same command"):
            pushed.push(pushed.new, public=True)
        seen.append([old, new].index(pushed.repo.files))
        assert pushed.repo.private or pushed.repo.files == new
        hub.cut_from = None
        pushed.push(pushed.new, public=True)
        assert (pushed.repo.files, pushed.repo.private, len(pushed.repo.commits)) == (new, False, 3)
    assert set(seen) == {0, 1}


def test_a_first_push_of_several_batches_is_one_commit_and_sends_nothing_twice(hub, toy, monkeypatch):
    monkeypatch.setattr("data_cards.hub.repository._BATCH", 3)
    dataset = toy.write()
    hub.refusals["commit/main"] = (503, "Down")
    with pytest.raises(PrefkitError, match=r"503.*same command"):
        push_dataset(dataset.root, NAME)
    assert list(hub.repo(NAME).files) == [".gitattributes"]
    chunks = set(hub.storage.glob("xet/xorbs/xorbs/*"))
    assert set(hub.stored()) == {file.sha256 for path, file in dataset.manifest.files.items() if ".json" not in path}
    hub.refusals.clear()
    push_dataset(dataset.root, NAME)
    assert (set(hub.storage.glob("xet/xorbs/xorbs/*")), len(hub.repo(NAME).commits)) == (chunks, 2)
    assert validate(NAME) == [] and any("xet-read-token" in path for path in hub.requests)


@pytest.mark.slow
def test_a_refused_write_token_gets_its_own_cause(pushed, hub):
    for refusal, message in [
        ((401, "Revoked"), "Revoked.*HF_TOKEN"),
        ((403, "No scope"), "No scope.*permissions"),
        ((403, "Private repository storage limit reached"), "storage limit reached"),
        (LIMITED, "rate limit.*55 seconds"),
    ]:
        hub.refusals["xet-write-token"] = refusal
        with pytest.raises(PrefkitError, match=message) as error:
            pushed.push(pushed.new)
        assert ("same command" in str(error.value)) == (refusal is LIMITED)


def test_where_xets_storage_fails_the_advice_works(hub, toy, monkeypatch):
    root, hub.cas_url = toy.write().root, f"{hub.url}/cas"
    for status, message in ((429, "429"), (403, "403 Forbidden.*HF_HUB_DISABLE_XET=1")):
        hub.refusals["^/cas/"] = (status, "Blocked")
        with pytest.raises(PrefkitError, match=message):
            push_dataset(root, NAME)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    push_dataset(root, NAME)
    assert validate(NAME) == []


def test_a_stored_token_is_replaced_by_logging_in(hub, toy, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    (path := Path(constants.HF_TOKEN_PATH)).parent.mkdir(exist_ok=True)
    path.write_text("hf_expired")
    with pytest.raises(PrefkitError, match=r"token has expired.*hf auth login --force"):
        push_dataset(toy.write().root, NAME, dry_run=True)


@pytest.mark.parametrize(
    "name", ["toy", "a/b/c", "a/a--b", "a/a.", "a/a..b", "a/b.git", "a-/b", "a/é", f"a/{'b' * 97}"]
)
def test_a_bad_name_is_refused_before_any_request(hub, name):
    with pytest.raises(PrefkitError, match="user/name"):
        push_dataset("absent", name, dry_run=True)
    assert not hub.requests


@pytest.mark.slow
def test_the_cards_yaml_is_judged_before_a_repository_is_made(pushed, hub, monkeypatch, capsys):
    pushed.add_yaml("language: no")
    for dry_run, token in ((True, ""), (True, "hf_alice_may_write"), (False, "hf_alice_may_write")):
        monkeypatch.setenv("HF_TOKEN", token)
        with pytest.raises(PrefkitError, match=r'"language" must be a string\n.*README'):
            pushed.push(pushed.new, public=True, dry_run=dry_run)
    assert not hub.repos
    (card := pushed.new / "README.md").write_text(card.read_text().replace("language: no", "task_ids: [ours]"))
    capsys.readouterr()
    pushed.push(pushed.new)
    assert capsys.readouterr().err.count("an unofficial task_ids") == 1


def test_a_card_that_is_not_utf8_is_refused(hub, toy):
    (card := toy.write().root / "README.md").write_text(card.read_text(), encoding="utf-16")
    with pytest.raises(PrefkitError, match=r"README\.md.*UTF-8"):
        push_dataset(card.parent, NAME)
    assert not hub.repos


def test_a_dry_run_needs_no_network_without_a_token(hub, toy, monkeypatch, capsys):
    monkeypatch.delenv("HF_TOKEN")
    hub.cut_from = 0
    assert push_dataset(toy.write().root, NAME, dry_run=True).uploaded
    assert "YAML was not checked" in capsys.readouterr().err


def test_a_dry_run_knows_who_may_write(hub, toy, monkeypatch):
    push_dataset(toy.write(name="old", seed=1).root, NAME)
    root = toy.write().root
    for token, name, message in [
        ("hf_alice_may_write", "bob/toy", " alice\\."),
        ("hf_alice_may_read", "alice/new", "write access"),
        ("hf_alice_may_read", NAME, "403"),
    ]:
        monkeypatch.setenv("HF_TOKEN", token)
        with pytest.raises(PrefkitError, match=message):
            push_dataset(root, name, dry_run=True)


@pytest.mark.slow
def test_files_that_the_hub_would_ignore_stop_the_push(pushed, hub):
    pushed.push(pushed.old)
    pushed.repo.commit(files := pushed.repo.files | {".gitignore": b"episodes/*\n*.safetensors\n"})
    stored = hub.stored()
    for dry_run in (True, False):
        with pytest.raises(PrefkitError, match=r"gitignore.*(episodes/train-00000.parquet|model.safetensors)"):
            pushed.push(pushed.new, dry_run=dry_run)
    assert (pushed.repo.files, hub.stored()) == (files, stored)


@pytest.mark.slow
def test_a_file_that_did_not_arrive_is_not_reported_as_uploaded(pushed, hub):
    pushed.push(pushed.old)
    hub.lost = {"episodes/train-00000.parquet", "model.safetensors"}
    with pytest.raises(PrefkitError, match=r"(episodes/\S+|model.safetensors).*same command"):
        pushed.push(pushed.new, public=True)
    assert pushed.repo.private
    lost, hub.lost = hub.lost, set()
    (path,) = pushed.push(pushed.new).uploaded
    assert path in lost and pushed.repo.files[path] == (pushed.new / path).read_bytes()


def test_the_hubs_limits_on_files():
    paths = [f"{folder}/{number}" for folder in "abc" for number in range(10_000)]
    check_counts(paths, paths[:25_000])
    with pytest.raises(PrefkitError, match=r"b/ .*10,001"):
        check_counts([*paths, "b/more"], [])
    with pytest.raises(PrefkitError, match="25,001 files"):
        check_counts(paths, paths[:25_001])


def test_a_cached_dataset_that_stands_in_for_the_hub_is_announced(hub, toy, capsys):
    old = toy.write()
    commit = push_dataset(old.root, NAME).commit
    open_dataset(NAME)
    newest = push_dataset(toy.write(name="new", seed=1).root, NAME).commit
    assert "cached" not in capsys.readouterr().err
    for refusal, cause in (((401, "Revoked"), "Revoked"), (LIMITED, "rate limit"), ((503, "Down"), "503")):
        hub.refusals["/"] = refusal
        assert open_dataset(NAME).pairs() == old.pairs()
        assert f"cached {NAME}@{commit}" in (said := capsys.readouterr().err)
        assert cause in said
    open_dataset(f"{NAME}@{commit}")
    assert "cached" not in capsys.readouterr().err
    hub.refusals.clear()
    warn_unless_newest(NAME, "dataset", None, commit)  # As when the Hub is back a moment later.
    assert newest in capsys.readouterr().err


@pytest.mark.slow
def test_a_cached_run_that_stands_in_for_the_hub_is_announced_once(runs, hub, tmp_path, capsys):
    from trainer import load_reward, push_run

    old, new = (shutil.copytree(run, tmp_path / str(i)) for i, run in enumerate(runs))
    commit, download = push_run(old, NAME).commit, partial(HfApi(hub.url).snapshot_download, NAME)
    download()
    push_run(new, NAME)
    hub.refusals["/"] = (503, "Down")
    for _ in range(2):
        load_reward(download())
    assert capsys.readouterr().err.count(f"cached {NAME}@{commit}") == 1
    hub.refusals.clear()
    for revision in (None, commit):
        load_reward(download(revision=revision))
    assert f"cached {NAME}" not in capsys.readouterr().err


def test_a_vision_language_model_names_its_cached_commit(hub, capsys):
    from annotators.teachers.vlm.local import LocalChat

    HfApi(hub.url).create_repo(NAME, repo_type="model")
    (repo := hub.repo(NAME, "models")).commit({"config.json": b"{}"})
    for name, said in ((NAME, False), (NAME, True), (f"{NAME}@{repo.head}", False)):
        assert LocalChat(name, "cpu", 1).revision == repo.head
        assert (f"cached {NAME} ({repo.head[:7]})" in capsys.readouterr().err) == said


def test_a_pretrained_model_names_its_cached_commit_or_the_hubs_refusal(hub, capsys, monkeypatch):
    from trainer.core.pretrained import load_pretrained

    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # One made earlier remembers the real Hub.

    def load(name="alice/encoder"):
        def config(transformers, cached):
            return transformers.AutoConfig.from_pretrained(name, local_files_only=cached).d_model

        return load_pretrained(config, f"language model {name}", "--language-model")

    HfApi(hub.url).create_repo("alice/encoder", repo_type="model")
    (repo := hub.repo("alice/encoder", "models")).commit({"config.json": b'{"model_type": "t5", "d_model": 1}'})
    hub.refusals["/"] = (401, "Revoked")
    with pytest.raises(PrefkitError, match="Revoked"):
        load()
    hub.refusals.clear()
    assert load() == 1 and "cached" not in capsys.readouterr().err
    commit, asked = repo.head, len(hub.requests)
    repo.commit({"config.json": b'{"model_type": "t5", "d_model": 2}'})
    assert (load(), len(hub.requests)) == (1, asked)
    said = capsys.readouterr().err
    assert f"cached alice/encoder ({commit[:7]})" in said
    subprocess.run([Path(sys.executable).with_name("hf"), *said.partition(": hf ")[2].split()], check=True)
    assert load() == 2
    shutil.copytree(HfApi(hub.url).snapshot_download("alice/encoder"), "my models/encoder")
    capsys.readouterr()
    assert load("my models/encoder") == 2 and "cached" not in capsys.readouterr().err
