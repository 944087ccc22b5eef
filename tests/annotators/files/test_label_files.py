import pytest

from annotators import import_labels
from data_cards import PrefkitError, open_dataset, validate

pytestmark = pytest.mark.slow


@pytest.fixture
def sheet(metaworld_data, tmp_path):
    """Writes rows in which {0} to {3} are training pairs' ids, and {4} that of a validation pair."""
    ids = [pair.pair_id for pair in metaworld_data.pairs()[:4] + metaworld_data.pairs("validation")[:1]]

    def write(rows):
        (tmp_path / "labels.csv").write_text("pair_id,choice,reason\n" + rows.format(*ids))
        return tmp_path / "labels.csv"

    write.ids = ids
    return write


def test_each_choice_lands_on_its_pair_and_split(sheet, metaworld_copy):
    dataset = import_labels(
        metaworld_copy, "crowd", sheet("{4},b,\n{2},tie,\n{1},b, too\xa0slow \n{0},a,<b>\n{3},skip,\n")
    )
    pairs = dataset.pairs("train", "crowd") + dataset.pairs("validation", "crowd")
    found = [(sheet.ids.index(pair.pair_id), pair.label, pair.reason) for pair in pairs]
    assert found == [(0, 1, "<b>"), (1, 0, "too slow"), (2, 0.5, None), (4, 0, None)]
    assert {(p.score_a, p.score_b, p.reason_key, p.annotator) for p in pairs} == {(None, None, None, "crowd")}
    assert validate(metaworld_copy) == []
    with pytest.raises(PrefkitError, match=r"'crowd'.*--name"):
        import_labels(metaworld_copy, "crowd", sheet("{0},b,\n"))


def test_a_mark_for_an_empty_cell_is_no_reason(sheet, metaworld_copy, capsys):
    dataset = import_labels(metaworld_copy, "r", sheet("{0},a,NA\n{1},b,null\n{2},a,none dropped\n{3},b,#N/A\n"))
    assert [pair.reason for pair in dataset.pairs("train", "r")] == [None, None, "none dropped", None]
    assert "no reason, on line 2 and 2 more" in capsys.readouterr().err


def test_a_second_person_may_give_the_same_reason_for_the_other_side(sheet, metaworld_copy, capsys):
    import_labels(metaworld_copy, "one", sheet("{0},a,faster\n{1},b,faster\n"))
    import_labels(metaworld_copy, "two", sheet("{0},b,faster\n{1},a,faster\n"))
    assert capsys.readouterr().err == ""


def test_a_spreadsheets_error_is_no_reason(sheet, metaworld_copy, capsys):
    dataset = import_labels(metaworld_copy, "r", sheet("{0},a,#NAME?\n{1},b,#1 is fast\n{2},a,Err:510\n{3},b,#REF!\n"))
    assert [pair.reason for pair in dataset.pairs("train", "r")] == [None, "#1 is fast", None, None]
    assert "no reason, on line 2 and 2 more" in capsys.readouterr().err


def test_a_half_filled_sheet_comes_in_with_a_count_of_the_rest(sheet, metaworld_copy, capsys):
    dataset = import_labels(metaworld_copy, "half", sheet("{0},b,\n{1},,\n{2},NA,unsure\n{3},skip,\n{4}\n"))
    assert [(p.pair_id, p.label) for s in dataset.splits for p in dataset.pairs(s, "half")] == [(sheet.ids[0], 0)]
    settings, said = dataset.manifest.label_sets["half"].settings, capsys.readouterr().err
    assert (settings["unfilled"], settings["skipped"]) == (3, 1)
    assert "line 3 and 2 more" in said and "line 4" in said


def test_other_columns_are_named_and_one_can_give_the_reasons(sheet, metaworld_copy, tmp_path, command, follow):
    (tmp_path / "my sheet.csv").write_text(f"pair_id,choice,label,my comment,empty\n{sheet.ids[0]},1,0,it is slow,\n")
    command("pref-gen", "annotate", metaworld_copy, "--name", "c", "--from", "my sheet.csv", "--one-means", "a")
    assert "not read: my comment, label." in command.notices
    follow(command.notices)
    dataset = open_dataset(metaworld_copy)
    found = [(pair.label, pair.reason) for name in ("c", "c-2") for pair in dataset.pairs("train", name)]
    assert found == [(1, None), (1, "it is slow")]
    with pytest.raises(PrefkitError, match="'my comment'"):
        import_labels(metaworld_copy, "d", tmp_path / "my sheet.csv", one_means="a", reason_column="comment")


def test_a_code_that_no_convention_fits_gets_no_advice_to_name_one(sheet, metaworld_copy):
    with pytest.raises(PrefkitError, match=r"line 3: .*'2'") as error:
        import_labels(metaworld_copy, "n", sheet("{0},1,\n{1},2,\n{2},3,\n"))
    assert "--one-means" not in str(error.value)


@pytest.mark.parametrize(("side", "labels"), [("a", [1, 0, 0.5]), ("b", [0, 1, 0.5])])
def test_numbers_follow_the_stated_convention(sheet, metaworld_copy, side, labels):
    dataset = import_labels(metaworld_copy, "n", sheet("{0},1,\n{1},0.0,\n{2},0.5,\n"), one_means=side)
    assert [pair.label for pair in dataset.pairs("train", "n")] == labels


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("{0},a,\npnope,b,\n", "line 3: .*'pnope'"),
        ("{0},a,\n\n{0},skip,\n", "line 4: .*line 2"),
        ("{0},left,\n{1},none,\n", "line 2: .*'left'.*\n.*line 3: .*'none'"),
        ("{0},1,\n", "line 2: The choice 1 is ambiguous.*--one-means"),
        ("{0},a,be\x07ll", "line 2: .*reason.*x07"),
        ('{0},a,"open\n{1},b,closed"\n', "line 2: .*reason.*quotes"),
        ("{0},skip,\n", "Every pair"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_written(sheet, metaworld_copy, rows, message):
    with pytest.raises(PrefkitError, match=message):
        import_labels(metaworld_copy, "crowd", sheet(rows))
    assert "crowd" not in open_dataset(metaworld_copy).label_sets
    assert not (metaworld_copy / "pairs_crowd").exists()


def test_an_export_reads_back_with_its_formulas_as_text(cli, sheet, metaworld_copy, tmp_path):
    first = import_labels(metaworld_copy, "one", sheet("{0},a,=1+1\n{1},b,'tis\n{2},tie,@x\n"))
    cli("pref-gen", "export", metaworld_copy, "--labels", "one", "--out", "out.csv")
    assert ",'=1+1," in (tmp_path / "out.csv").read_text()
    cli("pref-gen", "annotate", metaworld_copy, "--from", "out.csv", "--name", "two")
    for dataset, name in ((first, "one"), (open_dataset(metaworld_copy), "two")):
        assert [(p.label, p.reason) for p in dataset.pairs("train", name)] == [(1, "=1+1"), (0, "'tis"), (0.5, "@x")]
    both = cli("pref-gen", "annotate", metaworld_copy, "--from", "out.csv", "--name", "x", "--budget", 1, fails=True)
    assert "--budget" in both.stderr and "--from" in both.stderr
