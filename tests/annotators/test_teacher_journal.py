"""A user's teacher may cost money, so no answer of its own is asked for twice, or lost."""

import ctypes
import functools
import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from annotators import AnnotateSettings, annotate, import_labels
from data_cards import ImportSettings, PrefkitError, import_npz, open_dataset, validate
from data_cards.base.plugins import code_digest

TEACHER = """
import os
from annotators import Judgment

def teacher(a, b, rng):
    with open("calls", "a") as file:
        file.write(".")
    if os.path.getsize("calls") == 45:
        {stop}
    draw = rng.random()
    return None if draw < 0.2 else Judgment(draw, draw / 3, -draw, "{word}")
"""


@pytest.fixture
def paid(metaworld_copy, tmp_path, monkeypatch):
    """Writes a teacher that stops on its 45th call, and gives the command that asks it 50 times."""

    def write(stop="raise TimeoutError('no answer')", word="old"):
        (tmp_path / "paid.py").write_text(TEACHER.format(stop=stop, word=word))
        sys.modules.pop("paid", None)
        return ["pref-gen", "annotate", metaworld_copy, "--name", "paid", "--teacher", "paid:teacher", "--budget", "50"]

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write.calls = lambda: (tmp_path / "calls").stat().st_size
    write.pairs = lambda name="paid": open_dataset(metaworld_copy).pairs("train", name)
    write.settings = lambda: open_dataset(metaworld_copy).manifest.label_sets["paid"].settings
    write.journals = lambda: sorted(
        len(p.read_text().splitlines()) - 1 for p in metaworld_copy.glob("journals/*teacher*")
    )
    yield write
    sys.modules.pop("paid", None)


def installed(line, folder, **options):
    return subprocess.run(
        [Path(sys.executable).with_name(line[0]), *line[1:]], cwd=folder, capture_output=True, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["--overwrite"]])
def test_a_second_run_asks_only_for_the_rest(paid, command, metaworld_copy, more):
    line = [*paid(), *more]
    assert "44 answers" in command(*line, fails=True)
    command(*line)
    assert (paid.calls(), paid.journals()) == (51, [50])
    command(*line, "--name", "unbroken")
    assert paid.pairs() == paid.pairs("unbroken") and 25 < len(paid.pairs()) < 50
    assert paid.settings()["code_digest"] == code_digest("paid:teacher")
    assert validate(metaworld_copy) == []


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_signal_loses_no_answer(paid, command, tmp_path, number):
    line = paid(stop=f"os.kill(os.getpid(), {number:d}); __import__('time').sleep(60)")
    result = installed(line, tmp_path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    assert (result.returncode != 0, b"Traceback" in result.stderr, paid.journals()) == (True, False, [44])
    command(*line)
    assert (paid.calls(), paid.journals()) == (51, [50])


@pytest.mark.slow
def test_each_answer_is_synced_before_the_next_question(metaworld_copy, monkeypatch):
    synced, seen = [], []
    path, fsync = metaworld_copy / "journals/x.teacher.jsonl", os.fsync

    def recording(descriptor):
        fsync(descriptor)
        if path.exists() and os.path.samestat(os.fstat(descriptor), path.stat()):
            synced.append(path.read_text().count("pair_id"))

    def teacher(a, b, rng):
        seen.append(synced[-1] if synced else 0)
        return 1 if len(seen) % 2 else None

    monkeypatch.setattr(os, "fsync", recording)
    annotate(metaworld_copy, "x", AnnotateSettings(teacher=teacher, budget=4))
    assert seen == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "calls", "journals", "words"),
    [("--keep-answers", 51, [50], {"old", "new"}), ("--overwrite", 95, [44, 50], {"new"})],
)
def test_an_edited_teacher_is_refused_with_two_fixes(paid, command, follow, flag, calls, journals, words):
    command(*paid(), fails=True)
    old = code_digest("paid:teacher")
    line = paid(word="new")
    message = command(*line, fails=True)
    assert ("44 answers" in message, paid.calls()) == (True, 45)
    follow(message, flag, *line)
    assert (paid.calls(), paid.journals(), {pair.reason for pair in paid.pairs()}) == (calls, journals, words)
    assert paid.settings().get("keep_answers") == ({old: 44} if "old" in words else None)


@pytest.mark.slow
def test_an_unfinished_run_is_not_mixed_with_another(paid, command, follow, metaworld_copy, tmp_path):
    line = paid()
    command(*line, fails=True)
    assert "--name" in command(*line, "--teacher", "oracle", fails=True)
    with pytest.raises(PrefkitError, match=r"teacher.*--name"):
        import_labels(metaworld_copy, "paid", tmp_path / "labels.csv")
    message = command(*line, "--seed", 1, fails=True)
    follow(message, "--seed", *line)
    assert paid.calls() == 51


@pytest.mark.slow
def test_overwriting_a_finished_set_asks_again_and_keeps_the_old_one(paid, command, follow):
    command(*paid(stop="pass"))
    old = [(pair.pair_id, pair.label, pair.reason) for pair in paid.pairs()]
    command(*paid(stop="pass", word="new"), "--overwrite")
    assert (paid.calls(), {pair.reason for pair in paid.pairs()}) == (100, {"new"})
    follow(command.notices)
    assert [(pair.pair_id, pair.label, pair.reason) for pair in paid.pairs("paid-2")] == old


@pytest.mark.slow
def test_a_teacher_that_skipped_everything_is_asked_again(metaworld_copy):
    answer = [None]
    settings = AnnotateSettings(teacher=lambda *_: answer[0], budget=3)
    with pytest.raises(PrefkitError, match="skipped all"):
        annotate(metaworld_copy, "x", settings)
    answer[0] = 1
    assert len(annotate(metaworld_copy, "x", settings).pairs("train", "x")) == 3


@pytest.mark.slow
@pytest.mark.parametrize("folder", [".", "assets"])
def test_a_read_only_folder_is_refused_before_the_teacher_is_asked(paid, metaworld_copy, tmp_path, folder):
    def without_roots_rights():
        if os.geteuid() == 0:
            ctypes.CDLL(None).prctl(24, 1)  # PR_CAPBSET_DROP, CAP_DAC_OVERRIDE

    (metaworld_copy / "journals").mkdir()
    (metaworld_copy / folder).chmod(0o555)
    result = installed(paid(stop="pass"), tmp_path, preexec_fn=without_roots_rights)
    (metaworld_copy / folder).chmod(0o755)
    assert (b"error: Cannot write" in result.stderr, (tmp_path / "calls").exists()) == (True, False)


def flaky(label):
    """A closure that fails on its third call."""
    calls = 0

    def teacher(a, b, rng):
        nonlocal calls
        calls += 1
        return float(label) / (calls != 3)

    return teacher


class Flaky:
    def __init__(self, label):
        self.label, self.calls = label, 0

    def __call__(self, a, b, rng):
        self.calls += 1
        return self.label / (self.calls != 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [flaky, Flaky, lambda label: Flaky(label).__call__, lambda label: functools.partial(flaky(np.array(label)))],
    ids=["closure", "object", "method", "partial"],
)
def test_a_callable_goes_on_unless_it_was_made_with_other_values(metaworld_copy, make):
    settings = AnnotateSettings(teacher=make(0.75), budget=4)
    with pytest.raises(PrefkitError, match="ZeroDivisionError"):
        annotate(metaworld_copy, "x", settings)
    with pytest.raises(PrefkitError, match="--keep-answers"):
        annotate(metaworld_copy, "x", AnnotateSettings(teacher=make(0.25), budget=4))
    dataset = annotate(metaworld_copy, "x", settings)
    assert [pair.label for pair in dataset.pairs("train", "x")] == [0.75] * 4
    info = dataset.manifest.label_sets["x"]
    assert (info.remakeable, "command" in info.settings) == (False, False)


@pytest.mark.slow
def test_a_function_is_recorded_as_its_name_is(paid, command, metaworld_copy):
    command(*paid(stop="pass"))
    dataset = annotate(metaworld_copy, "f", AnnotateSettings(teacher=sys.modules["paid"].teacher, budget=50))
    assert dataset.pairs("train", "f") == paid.pairs()
    assert json.dumps(dataset.manifest.label_sets["f"].settings) == json.dumps(paid.settings()).replace(
        "name paid", "name f"
    )


def test_a_dataset_that_is_replaced_by_its_like_meanwhile_still_gets_the_labels(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {f"{kind}_{side}": rng.normal(size=(3, 4, 2)) for kind in ("obs", "action") for side in (1, 2)}
    np.savez(tmp_path / "pairs.npz", **arrays, label=[0, 1, 0])
    bring = partial(import_npz, tmp_path / "pairs.npz", tmp_path / "data", ImportSettings(task="walk"), overwrite=True)

    def teacher(a, b, rng):
        if not (tmp_path / "data.kept-1").exists():
            bring()
        return 1

    assert len(annotate(bring(), "paid", AnnotateSettings(teacher=teacher)).pairs("train", "paid")) == 3
    assert len((tmp_path / "data.kept-1/journals/paid.teacher.jsonl").read_text().splitlines()) == 4
