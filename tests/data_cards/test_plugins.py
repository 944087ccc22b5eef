import sys

import pytest

from data_cards.base.plugins import code_digest

FILES = {
    "lab/__init__.py": "",
    "lab/judge.py": "import numpy\nfrom .weights import WEIGHT\ndef judge():\n    import lab_scale, lab_far\n",
    "lab/weights.py": "WEIGHT = 1\n",
    "lab/unrelated.py": "",
    "lab_scale.py": "SCALE = 1\n",
    "src/lab_far.py": "",
}


@pytest.mark.parametrize(
    ("file", "added", "changes"),
    [
        ("lab/judge.py", "judge.version = 2", True),
        ("lab/weights.py", "WEIGHT = 2", True),
        ("lab_scale.py", "SCALE = 2", True),
        ("src/lab_far.py", "FAR = 2", True),
        ("lab/judge.py", "# a comment", False),
        ("lab/unrelated.py", "OTHER = 2", False),
    ],
)
def test_a_digest_follows_the_code_that_a_plug_in_imports(file, added, changes, tmp_path, monkeypatch):
    (tmp_path / "lab").mkdir()
    (tmp_path / "src").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "src")
    for name in [name for name in sys.modules if name.partition(".")[0] == "lab"]:
        monkeypatch.delitem(sys.modules, name)
    before = code_digest("lab.judge:judge")
    (tmp_path / file).write_text(FILES[file] + added)
    assert (code_digest("lab.judge:judge") != before) == changes
