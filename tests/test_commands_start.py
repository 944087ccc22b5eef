"""What must hold for ``--help`` to be quick, and for the benchmarks that time it to start."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).resolve().parents[1] / "benchmarks"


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
