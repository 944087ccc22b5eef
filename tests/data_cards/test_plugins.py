import hashlib
import sys

import pytest

from data_cards import PrefkitError
from data_cards.base.plugins import code_digest

FILES = {"__init__.py": "from .judge import score\n", "judge.py": "def score():\n    return 1\n", "other.py": ""}


@pytest.fixture
def lab(tmp_path, monkeypatch):
    (tmp_path / "lab").mkdir()
    for name, text in FILES.items():
        (tmp_path / "lab" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "lab"
    del sys.modules["lab"], sys.modules["lab.judge"]


def test_a_digest_is_the_checksum_of_the_file(lab):
    assert code_digest("lab.judge:score") == hashlib.sha256((lab / "judge.py").read_bytes()).hexdigest()


@pytest.mark.parametrize(("file", "changes"), [("__init__.py", True), ("judge.py", True), ("other.py", False)])
def test_a_function_that_a_package_passes_on_is_watched_where_it_is_defined(lab, file, changes):
    before = code_digest("lab:score")
    (lab / file).write_text(FILES[file] + "LIMIT = 2\n")
    assert (code_digest("lab:score") != before) == changes


def test_code_that_was_edited_after_it_was_loaded_is_not_run_under_the_new_digest(lab):
    code_digest("lab:score")
    (lab / "judge.py").write_text("def score():\n    return 2\n")
    with pytest.raises(PrefkitError, match=r"lab\.judge"):
        code_digest("lab:score", runs_here=True)
