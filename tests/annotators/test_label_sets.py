"""A set that holds a paid teacher's rows cannot be made again, however they got there."""

import json
import shutil

import pytest

from annotators import AnnotateSettings, Judgment, annotate
from data_cards import open_dataset
from data_cards.card.dataset import create_dataset

pytestmark = pytest.mark.slow

BORROWING = [
    {"teacher": "oracle", "extend": "paid"},
    {"teacher": "oracle", "labels": "paid", "reasons": "keep"},
    {"labels": "paid", "reasons_only": True, "reasons": "argmax"},
]


def remakeable(root, name):
    return open_dataset(root).manifest.label_sets[name].remakeable


def forget_provenance(root):
    """Leaves the manifest as releases did that recorded none."""
    manifest = json.loads((root / "manifest.json").read_text())
    for info in manifest["label_sets"].values():
        info["settings"].pop("from_remakeable", None)
    (root / "manifest.json").write_text(json.dumps(manifest))


@pytest.fixture
def root(metaworld_copy):
    annotate(metaworld_copy, "paid", AnnotateSettings(teacher=lambda *_: Judgment(1, reason="it is tidy"), budget=5))
    shutil.rmtree(metaworld_copy / "journals")  # As in a download.
    return metaworld_copy


@pytest.mark.parametrize("settings", BORROWING)
def test_borrowed_rows_make_a_set_irreplaceable(root, settings):
    annotate(root, "paid", AnnotateSettings(**settings), overwrite=True)
    annotate(root, "next", AnnotateSettings(labels="paid", reasons_only=True, reasons="softmax"))
    assert (remakeable(root, "paid"), remakeable(root, "next")) == (False, False)
    forget_provenance(root)
    assert (remakeable(root, "paid"), remakeable(root, "next")) == (False, False)


def test_rows_borrowed_from_a_built_in_teacher_do_not(metaworld_copy):
    annotate(metaworld_copy, "few", AnnotateSettings(teacher="oracle", budget=5, reasons="keep"))
    annotate(metaworld_copy, "more", AnnotateSettings(teacher="oracle", extend="few"))
    assert remakeable(metaworld_copy, "few") and remakeable(metaworld_copy, "more")
    forget_provenance(metaworld_copy)
    assert remakeable(metaworld_copy, "few")


def test_a_generators_overwrite_keeps_an_extended_set(root):
    dataset = annotate(root, "paid", AnnotateSettings(teacher="oracle", extend="paid"), overwrite=True)
    before = dataset.pairs("train", "paid")
    with create_dataset(root, dataset.manifest, overwrite=True):
        assert open_dataset(root.with_name("metaworld.kept-1")).pairs("train", "paid") == before


def test_overwrite_keeps_paid_labels_that_have_no_journal(root, command, follow):
    before = [(pair.pair_id, pair.label, pair.reason) for pair in open_dataset(root).pairs("train", "paid")]
    command("pref-gen", "annotate", root, "--name", "paid", "--teacher", "oracle", "--overwrite")
    follow(command.notices)
    assert [(pair.pair_id, pair.label, pair.reason) for pair in open_dataset(root).pairs("train", "paid-2")] == before
