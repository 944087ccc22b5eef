"""What a label set keeps of the sets that it came from, and what a second run or an overwrite leaves alone."""

import itertools
import json

import numpy as np
import pytest

import trainer
from annotators import AnnotateSettings, ProposeSettings, annotate, export_sheet, import_labels, merge_labels, propose
from data_cards import Episode, Pair, PrefkitError, TaskInfo, export_pairs, open_dataset, write_dataset
from data_cards.card.dataset import create_dataset, edit_dataset
from data_cards.format.manifest import LabelSetInfo, Manifest

TASK = TaskInfo(instruction="go", observation_fields=["x"], action_fields=["a"], reward_terms=["pace"])


@pytest.fixture
def root(tmp_path):
    """Episodes of 2 to 9 steps, and a panel's labels of some pairs of them."""
    episodes = [
        Episode(
            task="go",
            policy="p",
            observations=np.arange(steps + 1.0)[:, None],
            actions=np.full((steps, 1), 1 / steps),
            rewards=np.ones(steps),
            reward_terms=np.ones((steps, 1)),
        )
        for steps in range(2, 10)
    ]
    same = {"task": "go", "instruction": "go", "start_a": 0, "start_b": 0, "label": 1, "annotator": "panel"}
    pairs = [
        Pair(**same, episode_a=a.episode_id, episode_b=b.episode_id, length=len(a), length_b=len(b))
        for a, b in itertools.pairwise(episodes)
    ]
    return write_dataset(tmp_path / "data", {"train": episodes}, pairs, tasks={"go": TASK}).root


def teach(root, name, **settings):
    return annotate(root, name, AnnotateSettings(**settings), overwrite=True)


def edit_manifest(root, change):
    change(manifest := json.loads((root / "manifest.json").read_text()))
    (root / "manifest.json").write_text(json.dumps(manifest))


def compared(root, labels, capsys):
    """The rule that training takes by default."""
    capsys.readouterr()
    trainer.PairDataset(root, labels=labels)
    return "sum" if "--lengths mean" in capsys.readouterr().err else "mean"


@pytest.mark.parametrize("recorded", [True, False], ids=["today's", "as 0.1.0 stored them"])
def test_sets_made_from_judges_of_sums_train_on_sums(root, recorded, capsys):
    teach(root, "oracle", teacher="oracle")
    teach(root, "noisy", teacher="noisy")
    merge_labels(root, "both", "oracle,noisy")
    merge_labels(root, "again", "both,oracle")
    teach(root, "explained", labels="pairs_both", reasons_only=True, reasons="argmax")
    teach(root, "panel", reasons_only=True, reasons="argmax")
    teach(root, "kept", teacher="oracle", labels="panel", reasons="keep")
    if not recorded:
        edit_manifest(root, lambda m: [info["settings"].pop("lengths", None) for info in m["label_sets"].values()])
    found = {name: compared(root, name, capsys) for name in ("both", "again", "explained", "kept", "panel")}
    assert found == {"both": "sum", "again": "sum", "explained": "sum", "kept": "sum", "panel": "mean"}


def test_a_merge_remembers_voters_that_were_replaced_since(root, capsys):
    teach(root, "one", teacher="oracle")
    teach(root, "two", teacher="noisy")
    merge_labels(root, "both", "one,two")
    teach(root, "two", teacher="aspects", aspects="effort")
    assert compared(root, "both", capsys) == "sum"


def test_an_export_that_comes_back_keeps_its_rule(root, tmp_path, capsys):
    export_pairs(teach(root, "oracle", teacher="oracle"), tmp_path / "out.csv", labels="oracle")
    import_labels(root, "back", tmp_path / "out.csv")
    assert compared(root, "back", capsys) == "sum"


def test_judges_who_differ_about_length_need_the_flag(root):
    teach(root, "few", teacher="aspects", aspects="effort", budget=3)
    teach(root, "extended", teacher="oracle", extend="few")
    teach(root, "oracle", teacher="oracle")
    merge_labels(root, "people", "oracle,pairs")
    assert merge_labels(root, "taste", "oracle,few").manifest.label_sets["taste"].settings["aspects"] == ["effort"]
    for name in ("extended", "people", "taste"):
        with pytest.raises(PrefkitError, match="--lengths sum"):
            trainer.PairDataset(root, labels=name)
        assert len(trainer.PairDataset(root, labels=name, lengths="sum")) == 7


def kill_after_commit(monkeypatch, work):
    save = Manifest.save

    def killed(self, root):
        save(self, root)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Manifest, "save", killed)
        work()


def test_propose_adds_one_batch_when_it_is_killed_and_run_again(root, monkeypatch):
    settings = ProposeSettings(pairs=3)
    kill_after_commit(monkeypatch, lambda: propose(root, settings))
    first = open_dataset(root).queries()
    assert (len(first), propose(root, settings).queries()) == (3, first)
    assert len(propose(root, settings).queries()) == 6


def test_a_set_that_extends_itself_spends_one_budget_when_it_is_killed_and_run_again(root, monkeypatch):
    def extend():
        return len(teach(root, "few", teacher="oracle", budget=2, extend="few").pairs(labels="few"))

    teach(root, "few", teacher="oracle", budget=2)
    kill_after_commit(monkeypatch, extend)
    assert (extend(), extend()) == (4, 6)


@pytest.mark.parametrize("case", ["no sheet", "sheet", "0.1.0"])
def test_overwrite_keeps_a_dataset_whose_sheets_may_be_out(root, tmp_path, case):
    edit_manifest(root, lambda m: m["label_sets"]["pairs"].update(origin="teacher", annotator="oracle"))
    if case == "sheet":
        export_sheet(root, tmp_path / "out")
    elif case == "0.1.0":
        edit_manifest(root, lambda m: m["versions"].update(prefkit="0.1.0"))
    with create_dataset(root, open_dataset(root).manifest, overwrite=True):
        assert (tmp_path / "data.kept-1").exists() == (case != "no sheet")
    if case == "sheet":
        sheet = tmp_path / "out/sheet.csv"
        sheet.write_text(sheet.read_text().replace(",,,", ",b,,"))
        assert len(import_labels(tmp_path / "data.kept-1", "ann", sheet).pairs(labels="ann")) == 7


def test_a_set_is_not_replaced_while_sheets_are_out_with_pairs_that_only_it_holds(root, tmp_path):
    pairs = open_dataset(root).pairs()
    with edit_dataset(root) as draft:
        draft.add_labels("own", LabelSetInfo(origin="teacher", annotator="oracle"), [("train", pairs)])
        draft.add_labels("pairs", draft.manifest.label_sets["pairs"], [("train", pairs[:2])], replace=True)
    teach(root, "copy", teacher="oracle")
    export_sheet(root, tmp_path / "out", labels="own")
    teach(root, "copy", teacher="noisy")
    with pytest.raises(PrefkitError, match=r"(?i)sheets.*--name"):
        teach(root, "own", teacher="noisy")
