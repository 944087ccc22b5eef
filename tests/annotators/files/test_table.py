import csv
import io
import json
import re
import shutil

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from annotators import import_labels
from data_cards import PrefkitError
from data_cards.base.text import escape_cell

pytestmark = pytest.mark.slow

CLEAN = 'pair_id,choice,reason\np1,a,"café, then; tea"\np2,tie,\n'
NAMES = ("pair_id", "choice", "reason")
ROWS = [("p1", "a", "café, then; tea"), ("p2", "tie", "")]


@pytest.fixture(scope="module")
def read(metaworld_data, tmp_path_factory):
    """Imports a file in which p0, p1 and so on stand for the ids of pairs, and gives the rows that were stored."""
    ids, folder = [pair.pair_id for pair in metaworld_data.pairs()], tmp_path_factory.mktemp("table")

    def real_id(found):
        return found[1] + ids[int(found[2])][1:]

    def run(content, saved_as="utf-8", **options):
        if isinstance(content, str):
            content = re.sub(r"(?i)(p)(\d\d?)\b", real_id, content).encode(saved_as)
        (folder / "labels.txt").write_bytes(content)
        shutil.rmtree(folder / "data", ignore_errors=True)
        dataset = import_labels(
            shutil.copytree(metaworld_data.root, folder / "data"), "x", folder / "labels.txt", **options
        )
        return [(f"p{ids.index(pair.pair_id)}", pair.choice, pair.reason or "") for pair in dataset.pairs(labels="x")]

    return run


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",a,", ",\uff41,"),
        *(CLEAN.replace("reason", name) for name in ("Reason (optional)", "reasoning", "reason_text", "Answer.reason")),
        CLEAN.replace("pair_id,choice,reason", "Input.pair_id,Answer.choice,Answer.reason,Input.reason,reason_key"),
        *(json.dumps([dict(zip(NAMES, row, strict=True)) for row in ROWS], indent=indent) for indent in (None, 2)),
        'Each choice by pair_id\n"Round 1, day 2",,\n\n' + CLEAN.replace("\n", "\n,,\n\n"),
        'sep=;\nPair ID;CHOICE;Reasons;\nP1;A;"café, then; tea";\nP2;Tie;;\n',
        "reason\tnote\tpairId\tchoice\ncafé, then; tea\tx\tp1\ta\n\t\tp2\ttie",
        ' pair_id , choice , reason \n p1 , "a" , "café, then; tea" \n\u200bp2\xa0,tie\n',
        "pair_id|choice|reason\np1|a|café, then; tea\npair_id|choice|reason\np2|tie|\n",
        '\n{"Pair_ID": "p1", "choice": "A", "reason": "café, then; tea"}\n\n{"pair_id": "p2", "choice": "tie"}',
        '{"pair_id":"p1","choice":"a","reason":"café, then; tea"}\n{"pair_id":"p2","choice":"tie","reason":NaN}',
    ],
)
def test_untidy_files_read_as_the_clean_one(read, content):
    assert read(content) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "column pair_id"),
        ("id,choice\np1,a\n", "pair_id.*id, choice"),
        ('{"id": "p1", "choice": "a"}', "column pair_id"),
        ("pair_id,choice\n", "no rows"),
        ("pair_id,choice,Choice\np1,a,b\n", "line 1: .*2 .*choice"),
        ("pair_id,choice,reason\np1,a,fast, smooth\n", "line 2: .*quotes"),
        ('pair_id,choice,reason\np0,a,"two\nlines"\np1,a,"open\np2,b,x\n', "line 4: .*quotes"),
        ('{"pair_id": "p1", "choice": "a"}\n{"pair_id": "p2"\n', "line 2: .*JSON object"),
        ('{"pair_id": "p1", "choice": "a", "choice": "b"}', "line 1: .*2 .*choice"),
        ('[\n {"pair_id": "p1", "choice": "a"},\n', "line 2: .*array"),
        ('[["pair_id", "choice"], ["p1", "a"]]', "line 1: .*JSON object"),
        (b"\xd0\xcf\x11\xe0", ".xlsx"),
    ],
)
def test_unreadable_files_name_the_line(read, content, message):
    with pytest.raises(PrefkitError, match=message):
        read(content)


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman", "utf-16", "utf-16-le", "utf-32"])
def test_another_encoding_is_asked_for(read, encoding):
    with pytest.raises(PrefkitError, match="--encoding"):
        read(CLEAN, encoding)
    assert read(CLEAN, encoding, encoding=encoding) == ROWS


TEXTS = st.text("=+-@'\",;|[]{}\\\t\n aé漢\u2028").map(str.strip)
REASONS = TEXTS.filter(lambda text: not text or text.strip("'\"-{} \t\n\u2028"))  # The rest mark an empty cell.


@given(st.lists(REASONS, min_size=1, max_size=20), st.sampled_from(",;\t"))
@example(['," ,'], ",")
def test_any_reason_survives_a_writer(read, reasons, separator):
    rows = [(f"p{i}", "a", reason) for i, reason in enumerate(reasons)]
    names, text = ("pair_id", "choice", "reason"), io.StringIO()
    csv.writer(text, delimiter=separator).writerows([names, *([*row[:2], escape_cell(row[2])] for row in rows)])
    lines = "\n".join(json.dumps(dict(zip(names, row, strict=True)), ensure_ascii=False) for row in rows)
    assert read(text.getvalue()) == read(lines) == rows


def test_a_pair_above_the_header_is_no_title(read):
    with pytest.raises(PrefkitError, match=r"line 2: .*line 3"):
        read(f"Round 1\np{'0' * 19},a\npair_id,choice\np{'f' * 19},b\n")
