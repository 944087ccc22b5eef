"""Fixtures that tests of every package share. All data comes from the real simulator."""

import os
import re
import resource
import runpy
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from hypothesis import settings

# Tests already run one to a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="let the tests see this machine's GPUs")


def pytest_configure(config):
    """Most tests pin what a seed gives on a CPU, and a GPU draws other batches."""
    if not config.getoption("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(items):
    """Files that are mostly slow tests go first, so that no worker is left alone with one at the end."""
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    every = Counter(item.path for item in items)
    items.sort(key=lambda item: -slow[item.path] / every[item.path])


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """A temporary folder that all of pytest's worker processes see."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def metaworld_settings():
    from datagen import MetaWorldSettings

    return MetaWorldSettings(
        tasks="pick-place,push-wall",
        holdout="push",
        reasons="softmax",
        episodes=6,
        eval_episodes=3,
        pairs=60,
        eval_pairs=16,
        segment_length=32,
        episode_length=96,
    )


@pytest.fixture(scope="session")
def metaworld_data(shared_folder, metaworld_settings):
    """A small dataset, not to be changed."""
    from datagen import generate_metaworld

    with FileLock(shared_folder / "metaworld.lock"):
        return generate_metaworld(metaworld_settings, shared_folder / "metaworld", workers=1)


@pytest.fixture(scope="session")
def maniskill_data(shared_folder):
    """A small dataset with videos, not to be changed."""
    from datagen import ManiSkillSettings, generate_maniskill

    settings = ManiSkillSettings(
        tasks="pick,push", swap_colors=True, pairs=2, eval_pairs=2, confound=0.5, image_size=64
    )
    with FileLock(shared_folder / "maniskill.lock"):
        return generate_maniskill(settings, shared_folder / "maniskill", workers=1)


@pytest.fixture
def metaworld_copy(metaworld_data, tmp_path):
    """The folder of a copy that a test may change."""
    return Path(shutil.copytree(metaworld_data.root, tmp_path / "data" / "metaworld"))


@pytest.fixture(scope="session")
def manual():
    """Every ``sh`` and ``python`` block of the README and the manual, by page."""
    root = Path(__file__).resolve().parent.parent
    pages, block = [root / "README.md", *sorted(root.glob("docs/*.md"))], r"(?ms)^```(sh|python)\n(.*?)^```"
    return {page.stem: re.findall(block, page.read_text()) for page in pages}


@pytest.fixture(scope="session")
def manual_commands(manual):
    """A function from a pattern to the words of each command in the manual that has it."""
    lines = [line for page in manual.values() for kind, block in page if kind == "sh" for line in block.splitlines()]
    return lambda pattern: [shlex.split(line, comments=True) for line in lines if re.match(f"pref-.*{pattern}", line)]


@pytest.fixture
def cli(tmp_path):
    """Runs an installed command in ``tmp_path``. With ``fails=True`` it must end in a message, not a traceback."""

    def run(program, *arguments, fails=False):
        command = [Path(sys.executable).with_name(program), *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert "Traceback" not in result.stderr, result.stderr
        assert (result.returncode != 0) == fails, result.stderr
        return result

    return run


@pytest.fixture
def capped(tmp_path):
    """Runs an installed command that must be refused under a cap of 1 GB and 5 s of work, and gives its message.

    The caps are the kernel's, on written memory and on processor time, so a busy machine does not trip them.
    """

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
        resource.setrlimit(resource.RLIMIT_CPU, (5, 5))

    def run(program, *arguments):
        command = [Path(sys.executable).with_name(program), *map(str, arguments)]
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600, preexec_fn=cap
        )
        assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
        return result.stderr

    return run


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """As ``cli``, but in this process, which saves its imports.

    It gives what the command printed; or with ``fails=True``, the message that it must end in.
    """
    import datagen.cli
    import trainer.cli

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(program, *arguments, fails=False):
        monkeypatch.setattr(sys, "argv", [program, *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            {"pref-gen": datagen.cli.main, "pref-train": trainer.cli.main}[program]()
        printed = capsys.readouterr()
        assert bool(ending.value.code) == fails, f"{sys.argv}: {printed.err}"
        run.notices = printed.err
        return printed.err[printed.err.rindex("error: ") :] if fails else printed.out

    return run


@pytest.fixture
def follow(command):
    """Does as a message says, with the message's own words, and gives what that printed.

    ``follow(message)`` runs the command that it quotes in backticks or ends a line with. ``follow(message, "--flag",
    *refused)`` runs the refused command with that flag and its value. ``more`` keeps the work small.
    """

    def run(message, flag=None, *refused, more=""):
        if flag is None:
            quoted, ending = re.findall(r"`(pref-\w+ [^`]+)`|: (pref-\w+ .+)$", message, re.MULTILINE)[-1]
            return command(*shlex.split(quoted or ending), *more.split())
        value = r"(?: (?!(?:to|and|or|if|in|for|there|instead)\b)('[^']*'|\S*[^\s.,;:]))?"
        found = re.findall(rf"{flag}(?![\w-]){value}", message)[-1]
        return command(*refused, flag, *shlex.split(found), *more.split())

    return run


@pytest.fixture(scope="session")
def recordings():
    """The functions of ``recordings.py``."""
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("recordings.py"))))
