"""A CSV export, read back as it is and after edits."""

import csv
import itertools
import shutil

import pytest

from annotators import AnnotateSettings, Judgment, annotate, import_labels
from data_cards import PrefkitError, export_pairs, open_dataset

pytestmark = pytest.mark.slow

LABELS = [1 / 3, 0.9, 1, 0, 0.5 + 1e-12, 0.5]
REASONS = ["why " * 50_000 + "not", '- it "wins" ,\r\nby far', "none", "\x1b[1mbold\xa0e\u0301", "#NAME?", None]


@pytest.fixture
def edited(metaworld_copy, tmp_path):
    """Exports six judgments, changes cells by row, imports the sheet and gives its labels and reasons."""
    answers = (Judgment(label, reason=reason) for label, reason in zip(LABELS, REASONS, strict=True))
    annotate(metaworld_copy, "soft", AnnotateSettings(teacher=lambda *_: next(answers), budget=6))
    export_pairs(metaworld_copy, tmp_path / "out.csv", labels="soft")
    ids = {pair.label: pair.pair_id for pair in open_dataset(metaworld_copy).pairs("train", "soft")}
    order, names = [ids[label] for label in LABELS], (f"back-{number}" for number in itertools.count())

    def run(edits=None, into=metaworld_copy):
        path, name = tmp_path / "out.csv", next(names)
        if edits:
            csv.field_size_limit(10**7)
            with path.open(encoding="utf-8-sig", newline="") as file:
                rows = {row["pair_id"]: row for row in csv.DictReader(file)}
            with (path := tmp_path / "edited.csv").open("w", newline="") as file:
                writer = csv.DictWriter(file, rows[order[0]])
                writer.writeheader()
                writer.writerows(rows[pair_id] | edits.get(i, {}) for i, pair_id in enumerate(order))
        found = {pair.pair_id: pair for pair in import_labels(into, name, path).pairs("train", name)}
        pairs = [found[pair_id] for pair_id in order if pair_id in found]
        return [pair.label for pair in pairs], [pair.reason for pair in pairs]

    return run


def test_soft_labels_and_any_reason_come_back_exactly(edited, capsys):
    assert edited() == (LABELS, REASONS)
    assert "warning" not in capsys.readouterr().err


def test_an_export_comes_into_a_copy_that_lacks_its_set(edited, metaworld_data, tmp_path):
    other = shutil.copytree(metaworld_data.root, tmp_path / "other")
    labels, reasons = edited({2: {"choice": "b"}}, into=other)
    assert (labels, reasons[0], reasons[3]) == ([1 / 3, 0.9, 0, 0, 0.5 + 1e-12, 0.5], REASONS[0], REASONS[3])


def test_whichever_of_choice_and_label_was_edited_counts(edited):
    edits = {
        0: {"label": "0.333333333"},  # As a spreadsheet saves it.
        1: {"choice": "b"},
        2: {"label": "0", "reason": "it is slower"},
        3: {"label": "0,25"},
        4: {"choice": ""},
        5: {"choice": "a", "label": "0.75"},
    }
    assert edited(edits) == ([1 / 3, 0, 0, 0.25, 0.75], [REASONS[0], None, "it is slower", REASONS[3], None])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"choice": "tie", "label": "0.9"}, "disagree"),
        ({"choice": "", "label": "0.9"}, "disagree"),
        ({"label": "2"}, "label '2'"),
    ],
)
def test_an_edit_that_means_no_one_label_is_refused(edited, edit, message):
    with pytest.raises(PrefkitError, match=f"line 2: .*{message}"):
        edited({0: edit})


def test_edits_are_told_by_the_exported_set_and_not_by_one_like_it(metaworld_copy, tmp_path):
    for name, rate in (("right", 0), ("sloppy", 0.5)):
        dataset = annotate(metaworld_copy, name, AnnotateSettings(teacher="mistake", mistake_rate=rate, split="train"))
    export_pairs(dataset, tmp_path / "out.csv", labels="sloppy")
    right, sloppy = ([pair.label for pair in dataset.pairs("train", name)] for name in ("right", "sloppy"))
    wrong = [i for i in range(len(right)) if right[i] != sloppy[i]][:2]
    rows = list(csv.reader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    rows[1 + wrong[0]][rows[0].index("choice")] = "a" if right[wrong[0]] else "b"
    rows[1 + wrong[1]][rows[0].index("label")] = right[wrong[1]]
    with (tmp_path / "out.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    mended = import_labels(dataset, "mended", tmp_path / "out.csv").pairs("train", "mended")
    assert [pair.label for pair in mended] == [right[i] if i in wrong else label for i, label in enumerate(sloppy)]


@pytest.mark.parametrize("columns", [None, -1], ids=["today's", "without exported_label"])
def test_an_edited_choice_counts_after_its_set_was_made_anew(columns, metaworld_copy, tmp_path):
    def labels(seed):
        settings = AnnotateSettings(teacher="mistake", mistake_rate=0.5, split="train", seed=seed)
        return [pair.label for pair in annotate(metaworld_copy, "m", settings, overwrite=True).pairs("train", "m")]

    labels(0)
    export_pairs(metaworld_copy, sheet := tmp_path / "out.csv", labels="m")
    wanted, rows = labels(1), list(csv.reader(sheet.read_text("utf-8-sig").splitlines()))
    for row, label in zip(rows[1:], wanted, strict=True):
        row[1] = {1: "a", 0: "b", 0.5: "tie"}[label]
    with sheet.open("w", newline="") as file:
        csv.writer(file).writerows(row[:columns] for row in rows)
    if columns:  # Nothing then says which of the two was edited.
        with pytest.raises(PrefkitError, match="disagree"):
            import_labels(metaworld_copy, "mine", sheet)
    else:
        assert [pair.label for pair in import_labels(metaworld_copy, "mine", sheet).pairs("train", "mine")] == wanted
