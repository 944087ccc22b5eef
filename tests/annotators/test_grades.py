"""Grades from sheets and from success flags, and the label sets that they become."""

import itertools
import json
import re
from collections import Counter

import numpy as np
import openpyxl
import pytest

from annotators import (
    AnnotateSettings,
    ProposeSettings,
    annotate,
    import_labels,
    merge_labels,
    propose,
    rank_by_answers,
)
from data_cards import (
    Episode,
    ImportSettings,
    PrefkitError,
    audit_dataset,
    export_pairs,
    import_source,
    open_dataset,
    repair_dataset,
    validate,
    write_dataset,
)

GRADES = {0: 5, 1: 1, 2: 3, 3: 3, 4: 4, 6: 2, 7: 5, 8: 1}
CLEAN = "episode_index,grade\n" + "".join(f"{number},{grade}\n" for number, grade in GRADES.items())


def episodes(numbers, task="lift", shift=0):
    """Of unequal lengths. Every third one fails, and the return is the number."""
    return [
        Episode(
            task=task,
            policy="unknown",
            observations=shift + number + np.arange(4 + number % 3)[:, None] / 10,
            actions=np.zeros((3 + number % 3, 1)),
            rewards=np.full(3 + number % 3, number / (3 + number % 3)),
            success=None if number == 5 else number % 3 != 1,
            attributes={"source_index": number},
        )
        for number in numbers
    ]


@pytest.fixture
def root(tmp_path):
    """Episodes 0 to 5 and 9 are in train, and 6 to 8 in validation. Episode 9 is alone in its task."""
    splits = {"train": episodes(range(6)) + episodes([9], "push"), "validation": episodes(range(6, 9))}
    return write_dataset(tmp_path / "data", splits, tasks={"lift": "Lift it.", "push": "Push it."}).root


def imported(root, text, name="me", **options):
    (path := root.parent / f"{name}.csv").write_text(text)
    return import_labels(root, name, path, **options)


def numbers(dataset):
    return {e.episode_id: e.attributes["source_index"] for split in dataset.splits for e in dataset.episodes(split)}


def grades(dataset, name="me"):
    known = numbers(dataset)
    return {known[grade.episode_id]: grade.grade for grade in dataset.grades(name)}


def outcomes(dataset, name="me", split="train"):
    """Each pair's label, turned so that the lower number is first."""
    known, found = numbers(dataset), {}
    for pair in dataset.pairs(split, name):
        a, b = known[pair.episode_a], known[pair.episode_b]
        assert (min(a, b), max(a, b)) not in found
        found[min(a, b), max(a, b)] = pair.label if a < b else 1 - pair.label
    return found


def test_grades_become_every_pair_of_whole_episodes_that_they_decide(root):
    dataset = imported(root, CLEAN + "9,2\n")
    assert grades(dataset) == GRADES | {9: 2}
    for split, group in (("train", range(5)), ("validation", range(6, 9))):
        decided = ((a, b) for a, b in itertools.combinations(group, 2) if GRADES[a] != GRADES[b])
        assert outcomes(dataset, split=split) == {(a, b): float(GRADES[a] > GRADES[b]) for a, b in decided}
    known = numbers(dataset)
    for pair in dataset.pairs("train", "me"):
        a, b = known[pair.episode_a], known[pair.episode_b]
        assert (pair.score_a, pair.score_b, pair.lengths) == (GRADES[a], GRADES[b], (3 + a % 3, 3 + b % 3))
        assert pair.from_grades
    assert validate(dataset) == []
    assert grades(repair_dataset(root, root.parent / "copy")) == grades(dataset)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("episode_index,grade", "source_index,Grade (1-5)"),
        CLEAN.replace("episode_index,grade", "Episode #,Rating").replace(",", ";").replace(";3", ";3,0"),
        CLEAN.replace("episode_index", "episode_id").replace("\n4,4", "\n4.0,4.0") + "5,\n9,NA\n,\n",
        "Grades of Monday\n\n" + CLEAN.replace("\n7,", "\nepisode_000007,").replace("\n8,", "\ndemo_8,"),
        json.dumps([{"episode_index": number, "grade": GRADES.get(number)} for number in range(10)]),
    ],
)
def test_sheets_as_people_save_them(root, text):
    assert grades(imported(root, text)) == GRADES


def test_a_workbook_by_episode_id(root):
    book = openpyxl.Workbook()
    book.active.append(["episode_id", "episode_index", "success"])
    for name, number in numbers(open_dataset(root)).items():
        book.active.append([name, number, number > 2])
    book.save(root.parent / "flags.xlsx")
    assert grades(import_labels(root, "me", root.parent / "flags.xlsx")) == {n: float(n > 2) for n in range(10)}


@pytest.mark.parametrize(
    "text", ["success\n0,TRUE\n1,FALSE", "Successful?\n0,yes\n1,No", "is_success\n0,1.0\n1,0", "grade\n0,pass\n1,fail"]
)
def test_success_flags_in_a_sheet(root, text):
    assert outcomes(dataset := imported(root, f"episode,{text}")) == {(0, 1): 1}
    assert grades(dataset) == {0: 1, 1: 0}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN + "10,3", "line 10.*episode 10.*0 to 9"),
        (CLEAN + "-1,3", "line 10.*'-1'"),
        (CLEAN + "5,6", "line 10.*'6'.*1.*5"),
        (CLEAN + "5,yes", "line 10.*'yes'"),
        (CLEAN + ",3", "line 10.*no episode"),
        (CLEAN + "0,3", "line 10.*line 2"),
        ("0,5\n" + CLEAN.replace("0,5\n", ""), "line 1.*above the header"),
        ("episode_id,episode_index,grade\n1,0,5\n2,1,1", "line 2.*different episodes"),
        ("episode,grade\n0,1\n1,0", "line 3.*success"),
        ("episode,success\n0,1\n1,2", "line 3.*'2'"),
        ("episode,verdict\n0,1\n1,2", "grade.*verdict"),
        ("take,grade\n0,1\n1,2", "episode_index"),
        ("episode,grade\n0,4\n1,4", "same grade"),
        ("episode,grade\n0,4\n6,1\n9,2", "task and split"),
    ],
)
def test_a_faulty_sheet_is_named_and_nothing_is_written(root, text, cause):
    with pytest.raises(PrefkitError, match=cause):
        imported(root, text)
    assert open_dataset(root).label_sets == []


def test_only_praise_becomes_a_pairs_reason(root):
    dataset = imported(root, "episode,grade,reason\n0,5,smooth\n1,4,wobbles\n2,1,drops it\n")
    assert [grade.reason for grade in dataset.grades("me")] == ["smooth", "wobbles", "drops it"]
    reasons = {frozenset((p.score_a, p.score_b)): p.reason for p in dataset.pairs("train", "me")}
    assert reasons == {frozenset((5, 4)): "smooth", frozenset((5, 1)): "smooth", frozenset((4, 1)): None}


def test_several_graders_in_a_sheet_are_averaged_and_not_named(root):
    dataset = imported(root, "episode,grade,grader\n0,5,ann\n0,2,bob\n1,4,ann\n2,3,bob\n")
    assert outcomes(dataset) == {(0, 1): 0, (0, 2): 1, (1, 2): 1}
    assert [grade.annotator for grade in dataset.grades("me")] == ["me"] * 4


def test_sources_with_the_same_numbers_must_be_told_apart(root, command):
    write_dataset(root, {"train": episodes([0, 1], shift=50), "validation": episodes([2], shift=50)}, append=True)
    with pytest.raises(PrefkitError, match=r"line 2.*source 1.*source 2"):
        imported(root, CLEAN)
    with pytest.raises(PrefkitError, match=r"line 2.*source 1"):
        imported(root, "episode,grade,source\n4,1,2\n")
    dataset = imported(root, "episode,grade,source\n0,1,1\n0,2,2\n1,3,2\n2,4,2\n2,5,1\n")
    starts = {e.episode_id: e.observations[0, 0] for split in dataset.splits for e in dataset.episodes(split)}
    assert {starts[g.episode_id]: g.grade for g in dataset.grades("me")} == {0: 1, 50: 2, 51: 3, 52: 4, 2: 5}
    assert re.findall(r"^ +(\d) +(\d) +lift", command("pref-gen", "ranking", root), re.M)[:2] == [
        ("0", "1"),
        ("0", "2"),
    ]


def test_stored_success_flags(root):
    dataset = annotate(root, "me", AnnotateSettings(teacher="success"))
    assert grades(dataset) == {number: float(number % 3 != 1) for number in range(10) if number != 5}
    assert outcomes(dataset) == {(0, 1): 1, (1, 2): 0, (1, 3): 0, (0, 4): 1, (2, 4): 1, (3, 4): 1}
    again = annotate(root, "me", AnnotateSettings(teacher="success", split="validation"), overwrite=True)
    assert grades(again) == {6: 1, 7: 0, 8: 1}
    with pytest.raises(PrefkitError, match="--order"):
        AnnotateSettings(teacher="success", order="order.csv")


def test_many_episodes_make_a_bounded_number_of_pairs_that_uses_each(tmp_path):
    root = write_dataset(tmp_path / "data", {"train": episodes(range(1200))}, tasks={"lift": "Lift it."}).root
    dataset = imported(root, "episode,grade\n" + "".join(f"{n},{1 if n % 20 == 0 else 4}\n" for n in range(1200)))
    pairs = dataset.pairs("train", "me")
    uses = Counter(name for pair in pairs for name in (pair.episode_a, pair.episode_b))
    assert len(pairs) <= 5 * 1200 and len(uses) == 1200 and min(uses.values()) >= 5
    assert 0.46 < np.mean([pair.label for pair in pairs]) < 0.54


def test_grades_vote_on_compared_pairs_whichever_way_round(root):
    propose(root, ProposeSettings(pairs=15, eval_pairs=0))
    annotate(root, "oracle", AnnotateSettings(teacher="oracle"))
    imported(root, CLEAN)
    dataset = merge_labels(root, "both", "me,oracle")
    wins = {(a, b): GRADES.get(a, 0) > GRADES.get(b, 9) for a, b in itertools.combinations(range(6), 2)}
    assert outcomes(dataset, "both") == {both: 0.5 if won else 0 for both, won in wins.items()}
    assert not any(pair.from_grades for pair in dataset.pairs("train", "both"))
    assert [pair.from_grades for pair in dataset.pairs("validation", "both")] == [True] * 3
    assert grades(dataset, "both") == GRADES
    assert dataset.manifest.label_sets["both"].settings["agreement"]["me"]["compared"] == 9
    assert validate(dataset) == []


def test_a_success_is_not_averaged_with_grades_as_if_it_were_a_1(root):
    imported(root, "episode,grade\n0,5\n1,2\n2,3\n")
    imported(root, "episode,success\n0,1\n3,1\n4,0\n", "flags")
    imported(root, "episode,grade\n0,5\n1,2\n3,5\n", "other")
    dataset = merge_labels(root, "both", "me,flags")
    means = {row.source_index: row.grade for row in rank_by_answers(dataset, "both")}
    assert means == {0: 5, 1: 2, 2: 3, 3: None, 4: None}
    found = outcomes(merge_labels(root, "all", "both,other"), "all")
    assert (found[1, 3], found[0, 2], found[3, 4]) == (0, 1, 1)


def test_an_export_of_grades_comes_back_as_grades_but_for_the_edited_rows(root):
    export_pairs(imported(root, CLEAN), path := root.parent / "export.csv", labels="me")
    dataset = import_labels(root, "back", path)
    assert rank_by_answers(dataset, "back") == rank_by_answers(dataset, "me")
    edited = imported(root, re.sub(",(a|b),", ",tie,", path.read_text(), count=1), "edited")
    assert [pair.label for pair in edited.pairs("train", "edited") if not pair.from_grades] == [0.5]
    assert grades(edited, "edited") == GRADES and validate(edited) == []


def test_the_audit_tells_reversed_grades_from_graders_who_differ_on_a_few_episodes(tmp_path):
    root = write_dataset(tmp_path / "data", {"train": episodes(range(30))}, tasks={"lift": "Lift it."}).root
    for name, failed in {"ann": range(4), "bob": range(4, 8), "reversed": range(4, 30)}.items():
        imported(root, "episode,success\n" + "".join(f"{n},{n not in failed}\n" for n in range(30)), name)
    report = audit_dataset(root)
    assert [(row.decided, row.agreement) for row in report.agreement][:2] == [(16, 0), (104, 0)]
    warnings = [finding.message for finding in report.findings if finding.kind == "agreement"]
    assert len(warnings) == 1 and warnings[0].startswith("ann and reversed")


@pytest.mark.slow
def test_from_a_lerobot_folder_to_a_reward_without_propose(tmp_path, monkeypatch, recordings, command, follow):
    monkeypatch.undo()  # The whole card is written.
    monkeypatch.chdir(tmp_path)
    source = recordings.lerobot(tmp_path / "arm", "v3.0")
    import_source(source, tmp_path / "data", ImportSettings(instruction="Lift the cup."))
    (tmp_path / "grades.csv").write_text("episode_index,grade\n" + "".join(f"{n},{1 + n // 3}\n" for n in range(12)))
    printed = command("pref-gen", "annotate", "data", "--name", "me", "--from", "grades.csv")
    assert "12 grades" in (tmp_path / "data/README.md").read_text()
    assert sum(map(len, open_dataset(tmp_path / "data").to_datasets("grades_me").values())) == 12
    follow(printed, more="--inputs state --steps 5 --out run")
    assert (tmp_path / "run/metrics.json").exists()
