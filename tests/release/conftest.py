"""What releases stored, and every later one must open: format 1 from commit a83cd2f, and format 2 from c38f517.

``recorded/`` holds what each release read from its own fixtures. Never change a file there: to add one, run its test
with that commit on ``PYTHONPATH`` and ``PREFKIT_RECORD=1``.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent


@pytest.fixture
def recorded():
    """Gives what the release gave under a name, where this code gives ``found``."""

    def read(name, found):
        path = HERE / "recorded" / f"{name}.json"
        if os.environ.get("PREFKIT_RECORD") and not path.exists():
            lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in found.items())
            path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        return json.loads(path.read_text())

    return read


@pytest.fixture
def holds(recorded):
    """Asserts that ``found`` has all that was recorded under a name, to a tolerance. It may have more keys."""

    def compare(new, old, where, tolerance):
        if isinstance(old, dict):
            assert old.keys() <= new.keys(), where
            for key in old:
                compare(new[key], old[key], f"{where}.{key}", tolerance)
        elif isinstance(old, list):
            assert len(new) == len(old), where
            for index, pair in enumerate(zip(new, old, strict=True)):
                compare(*pair, f"{where}[{index}]", tolerance)
        else:
            assert new == (pytest.approx(old, abs=tolerance, rel=tolerance) if isinstance(old, float) else old), where

    def check(name, found, tolerance=1e-5):
        found = json.loads(json.dumps(found, default=lambda array: array.tolist()))
        compare(found, recorded(name, found), name, tolerance)

    return check


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Makes the current folder a copy of what the release wrote. Runs there name their data by relative paths."""
    shutil.copytree(HERE.parent / "fixtures" / "format-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path
