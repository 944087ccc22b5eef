"""Looking through labels, and which stored pairs the page shows."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from annotators import AnnotateSettings, LabelSettings, annotate, labelling_page
from data_cards import PrefkitError, open_dataset
from data_cards.card.dataset import edit_dataset
from data_cards.format.manifest import LabelSetInfo
from tests.annotators.page.labeller import write


@pytest.mark.slow
def test_browsing_follows_the_labels_and_claims_no_empty_success(ann, tab, tmp_path):
    ann.root = write(tmp_path / "redrawn", failures_redrawn=True, causes=["target"])
    ann.browse()
    expect(tab.locator("#facts")).to_contain_text("targetcube")
    expect(tab.locator("#facts")).not_to_contain_text("succeeds")
    expect(tab.locator("#judgments tr")).to_have_count(2)
    annotate(ann.root, "later", AnnotateSettings(teacher="oracle"))
    tab.reload()
    expect(tab.locator("#judgments tr:last-child")).to_contain_text("laterB")


@pytest.mark.slow
def test_a_soft_label_names_the_side_that_is_outlined(ann, tab):
    rows = [replace(pair, label=1 / 3) for pair in open_dataset(ann.root).pairs()]
    with edit_dataset(ann.root) as draft:
        draft.add_labels("soft", LabelSetInfo(origin="import", annotator="soft"), [("train", rows)])
    ann.browse(labels="soft")
    expect(tab.locator("#judgments")).to_contain_text("softB 67%")
    expect(tab.locator("figure.preferred")).to_have_text("B")


def test_pairs_that_list_the_winner_first_are_named_and_proposed_ones_are_fair(tmp_path, capsys, command):
    root = write(tmp_path / "d", length=4)
    with labelling_page(root, "ann", LabelSettings(port=0)):
        assert "10 of these 10" in capsys.readouterr().err
    command("pref-gen", "propose", root, "--segment-length", 4, "--pairs", 300)
    annotate(root, "oracle", AnnotateSettings(teacher="oracle", labels="queries"))
    assert np.mean([pair.label for pair in open_dataset(root).pairs(labels="oracle")]) == pytest.approx(0.5, abs=0.1)
    capsys.readouterr()
    with labelling_page(root, "ann", LabelSettings(port=0, labels="oracle")):
        assert "warning" not in capsys.readouterr().err


@pytest.mark.slow
def test_only_disputed_pairs_are_shown(ann, tab, command):
    pairs = open_dataset(ann.root).pairs()
    rows = [replace(pair, label=label) for pair, label in zip(pairs, (0, 0.5, 0.8, 1), strict=False)]
    with edit_dataset(ann.root) as draft:
        for name, own in (("model", rows), ("copy", pairs)):
            draft.add_labels(name, LabelSetInfo(origin="import", annotator=name), [("train", own)])
    ann.open(disagree="model, pairs")
    for answered in range(2):
        ann.sees(answered)
        ann.button("Tie").click()
    expect(tab.locator("h1")).to_have_text("All done")
    assert {pair.pair_id for pair in ann.pairs()} == {pair.pair_id for pair in pairs[:2]}
    assert open_dataset(ann.root).manifest.label_sets["ann"].settings["disagree"] == ["model", "pairs"]
    ann.browse(disagree=("pairs", "model"))
    expect(tab.locator("#count")).to_have_text("Pair 1 of 2")
    for name, sets, message in (
        ("bob", "pairs", "--disagree"),
        ("bob", "pairs,modle", "'model'"),
        ("bob", "pairs,copy", "10 pairs"),
        ("ann", "ann,pairs", "under another --name"),
    ):
        assert message in command("pref-gen", "label", ann.root, "--name", name, "--disagree", sets, fails=True)
    Path("agreed.csv").write_text(f"pair_id\n{pairs[3].pair_id}\n")
    refused = "--name", "cy", "--disagree", "model,pairs", "--order", "agreed.csv"
    assert "none of those was chosen" in command("pref-gen", "label", ann.root, *refused, fails=True)
    with pytest.raises(PrefkitError, match=r"--disagree.*two"):
        LabelSettings(disagree=["pairs", "pairs"])
