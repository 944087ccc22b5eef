"""A command loads no library that it does not use, and the benchmarks that time it start."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import annotators
from data_cards import Episode, write_dataset

BENCHMARKS = Path(__file__).resolve().parents[1] / "benchmarks"

SLOW = {"av", "datasets", "matplotlib", "metaworld", "mujoco", "scipy.stats", "tensorboard", "transformers"}
SLOW |= {"torch", "torch._dynamo"}
COMMAND = """
import sys, {package}.cli
try:
    {package}.cli.main()
except SystemExit as ending:
    assert not ending.code
print(*sys.modules)
"""


def loaded(folder, package, line):
    script = [sys.executable, "-c", COMMAND.format(package=package), *line.split()]
    return set(subprocess.check_output(script, cwd=folder, text=True).splitlines()[-1].split()) & SLOW


@pytest.fixture
def data(tmp_path):
    rng = np.random.default_rng(0)
    steps = ({"observations": rng.random((9, 2)), "actions": rng.random((8, 1))} for _ in range(8))
    episodes = [Episode(task="reach", policy="random", rewards=rng.random(8), **each) for each in steps]
    dataset = write_dataset(tmp_path / "data", {"train": episodes}, tasks={"reach": "Reach."})
    annotators.propose(dataset.root, annotators.ProposeSettings(pairs=12))
    annotators.annotate(dataset.root, "pairs", annotators.AnnotateSettings(teacher="oracle"))


@pytest.mark.slow
def test_a_command_loads_only_what_it_uses(data, tmp_path):
    for line in ("inspect data", "validate data", "annotate data --name noisy --teacher noisy"):
        assert loaded(tmp_path, "datagen", line) == set(), line
    training = loaded(tmp_path, "trainer", "bt --data data --labels pairs --steps 1 --out run")
    assert training == {"torch", "tensorboard", "matplotlib"}  # For its curves.
    assert loaded(tmp_path, "trainer", "score run") == {"torch"}
    assert loaded(tmp_path, "trainer", "compare run") == {"matplotlib"}


@pytest.mark.slow
def test_a_file_that_a_users_teacher_leaves_open_is_flushed_at_exit(data, tmp_path):
    teacher = "LOG = open('log', 'w')\ndef judge(a, b, rng):\n    LOG.write('.')\n    return 1.0\n"
    (tmp_path / "mine.py").write_text(teacher)
    loaded(tmp_path, "datagen", "annotate data --name mine --teacher mine:judge")
    assert (tmp_path / "log").read_text() == "." * 12


@pytest.mark.parametrize("package", ["datagen", "trainer"])
def test_a_command_line_loads_no_array_library(package):
    script = f"import sys, {package}.cli; print(*sorted({{'numpy', 'pyarrow', 'torch'}} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


@pytest.mark.slow
def test_every_benchmark_imports():
    files = [*BENCHMARKS.glob("*.py"), *BENCHMARKS.glob("speed/*.py")]
    files.remove(BENCHMARKS / "pendulum_imitation.py")  # It runs in that library's own environment.
    script = "import runpy, sys\nsys.path.append('speed')\nfor file in sys.argv[1:]: runpy.run_path(file)"
    result = subprocess.run([sys.executable, "-c", script, *files], cwd=BENCHMARKS, capture_output=True, text=True)
    assert len(files) > 8 and result.returncode == 0, result.stderr
