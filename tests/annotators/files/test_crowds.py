"""Crowd services' results, under the headings that they write, and workbooks."""

import json

import openpyxl
import pytest

from annotators import AnnotateSettings, annotate, import_labels
from data_cards import PrefkitError, open_dataset, validate

pytestmark = pytest.mark.slow
TURK = "HITId,WorkerId,AssignmentStatus,Input.pair_id,Input.choice,Answer.choice.label,Answer.reason,Approve,Reject\n"


@pytest.fixture
def ids(metaworld_data):
    return [pair.pair_id for pair in metaworld_data.pairs()[:3]]


@pytest.fixture
def imported(metaworld_copy, ids, tmp_path):
    """Imports text in which {0} to {2} are pairs' ids, and gives each pair's number, label, votes and reason."""

    def run(text=None, file="Kim Lee.csv", **options):
        if text is not None:
            (tmp_path / file).write_text(text.format(*ids))
        pairs = import_labels(metaworld_copy, "crowd", tmp_path / file, **options).pairs(labels="crowd")
        return [(ids.index(pair.pair_id), pair.label, pair.votes, pair.reason) for pair in pairs]

    return run


def test_workers_vote_and_neither_they_nor_the_file_are_named(imported, metaworld_copy):
    rows = [
        "h,WORKER1,Approved,{0},,b,slower",
        "h,WORKER2,Rejected,{0},,b,spam",
        "h,WORKER3,Submitted,{0},,A,faster",
        "h,WORKER4,Approved,{0},,a,neater",
        "h,WORKER5,Approved,{0},,a,",
        "h,WORKER6,Approved,{0},,skip,",
        "h,WORKER1,Submitted,{1},,tie,,x,",
        "h,WORKER2,Submitted,{1},,a,,,Did not watch",
        "h,WORKER2,Rejected,{2},,asdf,",
    ]
    assert imported(TURK + "\n".join(rows)) == [(0, 0.75, (0, 1, 1, 1), "faster"), (1, 0.5, (0.5,), None)]
    assert open_dataset(metaworld_copy).manifest.label_sets["crowd"].settings["rejected"] == 3
    assert validate(metaworld_copy) == []
    stored = b"".join(path.read_bytes() for path in metaworld_copy.rglob("*") if path.is_file()).lower()
    assert b"worker1" not in stored and b"kim lee" not in stored


@pytest.mark.parametrize(
    ("header", "good", "bad"),
    [
        ("INPUT:pair_id,OUTPUT:choice,ASSIGNMENT:worker_id,ASSIGNMENT:status", "APPROVED", "REJECTED SKIPPED EXPIRED"),
        ("pair_id,choice,Participant id,Status", "AWAITING REVIEW", "REJECTED RETURNED TIMED-OUT"),
        ("pair_id,choice,annotator,was_cancelled", "False", "True true 1"),
    ],
    ids=["Toloka", "Prolific", "Label Studio"],
)
def test_work_that_was_not_accepted_is_left_out(imported, header, good, bad):
    rows = [f"{{0}},a,1,{good}", f"{{0}},tie,2,{good}", *(f"{{{i}}},b,2,{word}" for i, word in enumerate(bad.split()))]
    assert imported("\n".join([header, *rows])) == [(0, 0.75, (1, 0.5), None)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("pair_id,choice,status\n{0},a,approved\n{1},b,flagged", "line 3: .*'flagged'"),
        ("pair_id,choice,WorkerId\n{0},a,w\n{0},b,v\n{0},b,v", "line 4: .*line 3"),
        ("pair_id,choice,WorkerId\n{0},a,\n{0},b,v", "line 3: .*line 2"),
        ("pair_id,choice,AssignmentStatus\n{0},a,Rejected", "rejected"),
        ("pair_id,Answer.choice,Answer.choice.label\n{0},a,b", "--choice-column"),
    ],
)
def test_what_cannot_be_told_is_refused(imported, text, cause):
    with pytest.raises(PrefkitError, match=cause):
        imported(text)


@pytest.mark.parametrize("heading", ["Which is better?", "label"])
def test_any_column_can_give_the_choices(metaworld_copy, ids, tmp_path, command, heading):
    (tmp_path / "a.json").write_text(json.dumps([{"pair_id": ids[0], "choice": "", heading: "b"}]))
    words = "pref-gen", "annotate", metaworld_copy, "--name", "c", "--from", "a.json"
    message = command(*words, fails=True)
    assert "--choice-column" in message and heading in message
    command(*words, "--choice-column", heading)
    assert [pair.label for pair in open_dataset(metaworld_copy).pairs(labels="c")] == [0]


def workbook(path, **tabs):
    book = openpyxl.Workbook()
    for name, rows in tabs.items():
        tab = book.create_sheet(name)
        for row in rows:
            tab.append(row)
    book.save(path)


def test_a_workbook_gives_labels_and_an_order(imported, ids, metaworld_copy, tmp_path):
    rows = [["Round 1"], [], [None, "Pair ID", "Choice", "Reason", "WorkerId"]]
    rows += [[None, ids[0], 1, "'=плавно", 7], [], [None, ids[0], 0.5, None, 8.0], [None, ids[1], 0, 12, 7]]
    workbook(tmp_path / "a.xlsx", notes=[["Fill in each row"]], answers=rows)
    assert imported(file="a.xlsx", one_means="a") == [(0, 0.75, (1, 0.5), "=плавно"), (1, 0, (0,), "12")]
    workbook(tmp_path / "order.xlsx", order=[["pair_id"], [ids[2]], [ids[0]]])
    settings = AnnotateSettings(teacher="oracle", order=tmp_path / "order.xlsx", budget=1)
    assert [pair.pair_id for pair in annotate(metaworld_copy, "o", settings).pairs(labels="o")] == [ids[2]]
    assert str(tmp_path) not in (metaworld_copy / "manifest.json").read_text()


def test_a_doubtful_or_broken_workbook_is_refused(imported, ids, tmp_path):
    header = ["pair_id", "choice"]
    for tabs, cause in (
        ({"ann": [header, [ids[0], "a"]], "bo": [header, [ids[1], "b"]]}, "ann, bo"),
        ({"one": [header, [ids[0], "a"], [17.0, "b"]]}, "line 3: .*'17'"),
    ):
        workbook(tmp_path / "a.xlsx", **tabs)
        with pytest.raises(PrefkitError, match=cause):
            imported(file="a.xlsx")
    with pytest.raises(PrefkitError, match=r"not an \.xlsx"):
        imported("pair_id,choice\n{0},a", file="b.xlsx")
