"""Fixtures that tests of every package share. All data comes from the real simulator."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

# Tests already run one to a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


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
def command(tmp_path, monkeypatch, capsys):
    """As ``cli``, but in this process, which saves its imports. It must succeed, and gives what it printed."""
    import datagen.cli
    import trainer.cli

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(program, *arguments):
        monkeypatch.setattr(sys, "argv", [program, *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            {"pref-gen": datagen.cli.main, "pref-train": trainer.cli.main}[program]()
        printed = capsys.readouterr()
        assert not ending.value.code, f"{sys.argv}: {printed.err}"
        return printed.out

    return run
