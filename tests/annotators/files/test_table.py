import csv
import io
import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from annotators.files.table import Table, keyword
from data_cards import PrefkitError
from data_cards.base.text import escape_cell

CLEAN = 'pair_id,choice,reason\np1,a,"café, then; tea"\np2,tie,\n'
NAMES = ("pair_id", "choice", "reason")
ROWS = [("p1", "a", "café, then; tea"), ("p2", "tie", "")]


def read(folder, content, **options):
    path = folder / "labels.txt"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    rows = Table(path, {"choice": "choice", "reason": "reason"}, max_gb=1, **options)
    return [(keyword(row.cells["pair_id"]), keyword(row.cells["choice"]), row.cells["reason"]) for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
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
def test_untidy_files_read_as_the_clean_one(tmp_path, content):
    assert read(tmp_path, content) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no column pair_id"),
        ("id,choice\np1,a\n", "no column pair_id.*id, choice"),
        ('{"id": "p1", "choice": "a"}', "no column pair_id"),
        ("pair_id,choice\n", "no rows"),
        ("pair_id,choice,Choice\np1,a,b\n", "line 1: There are 2 columns"),
        ("pair_id,choice,reason\np1,a,fast, smooth\n", "line 2: There are more cells"),
        ('pair_id,choice,reason\np0,a,"two\nlines"\np1,a,"open\np2,b,x\n', "line 4: The row cannot be read"),
        ('{"pair_id": "p1", "choice": "a"}\n{"pair_id": "p2"\n', "line 2: This is not a JSON object"),
        ('{"pair_id": "p1", "choice": "a", "choice": "b"}', "line 1: There are 2 columns"),
        ('[\n {"pair_id": "p1", "choice": "a"},\n', "line 2: The array does not end"),
        ('[["pair_id", "choice"], ["p1", "a"]]', "line 1: This is not a JSON object"),
        (b"\xd0\xcf\x11\xe0", "Save it as .xlsx"),
    ],
)
def test_unreadable_files_name_the_line(tmp_path, content, message):
    with pytest.raises(PrefkitError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman", "utf-16", "utf-16-le", "utf-32"])
def test_another_encoding_is_asked_for(tmp_path, encoding):
    with pytest.raises(PrefkitError, match="--encoding"):
        read(tmp_path, CLEAN.encode(encoding))
    assert read(tmp_path, CLEAN.encode(encoding), encoding=encoding) == ROWS


@given(st.lists(st.text("=+-@'\",;|[]{}\\\t\n aé漢\u2028").map(str.strip), min_size=1), st.sampled_from(",;\t"))
@example(['," ,'], ",")
def test_any_reason_survives_a_writer(tmp_path_factory, reasons, separator):
    rows = [(f"p{i}", "a", reason) for i, reason in enumerate(reasons)]
    names, text = ("pair_id", "choice", "reason"), io.StringIO()
    csv.writer(text, delimiter=separator).writerows([names, *([*row[:2], escape_cell(row[2])] for row in rows)])
    lines = "\n".join(json.dumps(dict(zip(names, row, strict=True)), ensure_ascii=False) for row in rows)
    folder = tmp_path_factory.mktemp("table")
    assert read(folder, text.getvalue()) == read(folder, lines) == rows


def test_a_pair_above_the_header_is_no_title(tmp_path):
    with pytest.raises(PrefkitError, match="line 2: This pair stands above the header, on line 3"):
        read(tmp_path, f"Round 1\np{'0' * 19},a\npair_id,choice\np{'f' * 19},b\n")
