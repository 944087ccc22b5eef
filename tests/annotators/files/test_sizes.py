"""Oversized sheets and order files, under a cap on memory and work."""

import tracemalloc

import pytest

from annotators.tables import Table

HEADER, ROW = "pair_id,choice\n", "p0123456789abcdef012,a\n"
SHEET, ORDER = ["--from"], ["--teacher", "oracle", "--order"]


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "fix"), [(SHEET, "--max-gb 1."), (ORDER, "--order")])
def test_a_gigabyte_is_refused_unread(capped, metaworld_copy, tmp_path, flags, fix):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(10**9)
    message = capped("pref-gen", "annotate", metaworld_copy, "--name", "x", *flags, "big.csv")
    assert "0.25 GB" in message and fix in message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "start", "part", "times", "message"),
    [
        (SHEET, HEADER, "p,a\n", 10**7, "10,000,000"),
        (ORDER, HEADER, ROW, 4 * 10**6, "1000 more"),
        (SHEET, HEADER, ",", 10**8, "2,000,000"),
        (SHEET, '{"pair_id": [', "[],", 10**7, "2,000,000"),
        (SHEET, "", '{"pair_id": ', 10**5, "JSON object"),
        (ORDER, "", "[", 10**5, "JSON object"),
    ],
)
def test_other_excess_is_refused(capped, metaworld_copy, tmp_path, flags, start, part, times, message):
    (tmp_path / "big.csv").write_text(start + part * times)
    assert message in capped("pref-gen", "annotate", metaworld_copy, "--name", "x", *flags, "big.csv")
    (tmp_path / "big.csv").unlink()


@pytest.mark.slow
@pytest.mark.parametrize("command_line", [["annotate", "--teacher", "oracle"], ["label"]])
def test_a_budget_has_a_limit(capped, metaworld_copy, command_line):
    message = capped("pref-gen", *command_line, metaworld_copy, "--name", "x", "--budget", 10**30)
    assert "--budget" in message and "1,000,000,000" in message


@pytest.mark.parametrize(
    "content", [HEADER + '"p0" ,"a"\n' * 5_000, "[" + '{"pair_id":"p0"},' * 5_000 + "{}]"], ids=len
)
def test_reading_takes_a_few_times_the_files_size(tmp_path, content):
    (tmp_path / "rows").write_text(content)
    tracemalloc.start()
    count = sum(1 for _ in Table(tmp_path / "rows", {}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < 3 * len(content) + 200_000) == (5_000, True), peak
