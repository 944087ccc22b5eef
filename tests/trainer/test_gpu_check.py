"""``make gpu-check``, here on the CPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from trainer.methods import METHODS

pytestmark = pytest.mark.slow

CHECK = Path(__file__).resolve().parents[2] / "benchmarks/gpu_check"
ABSENT = "av datasets gymnasium mani_skill metaworld mujoco sapien stable_baselines3 transformers"
PLAIN_MACHINE = f"import sys; sys.modules.update(dict.fromkeys({ABSENT.split()}))"
WRONG_UPLOAD = """
import trainer.core.devices
trainer.core.devices.uploaded = lambda batch, device: (*batch[:2], 1 - batch[2], *batch[3:])
"""


def check(tmp_path, *words, before=""):
    script = f"{PLAIN_MACHINE}\n{before}\nimport runpy; runpy.run_path({str(CHECK)!r}, run_name='__main__')"
    command = [sys.executable, "-c", script, "--device", "cpu", "--steps", "10", *words]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (tmp_path / "runs/gpu-check.json").exists(), result.stderr
    return result, json.loads((tmp_path / "runs/gpu-check.json").read_text())


def test_every_offline_method_passes_without_simulators_and_the_report_says_where(tmp_path):
    result, report = check(tmp_path)
    assert (result.returncode, report["passed"], report["gpu"]) == (0, True, False), result.stdout
    assert "no GPU was checked" in result.stdout
    assert report["versions"]["torch"]
    checked = {row["method"].replace("recouple-ic", "recouple") for row in report["phases"]}
    assert checked >= set(METHODS) - {"custom", "loop", "pebble"}
    assert all(row["cpu_ms"] and "replayed_ms" not in row for row in report["phases"])


def test_labels_that_reach_the_device_turned_round_fail_it(tmp_path):
    result, report = check(tmp_path, "rfp", "--steps", "5", before=WRONG_UPLOAD)
    assert (result.returncode, report["passed"]) == (1, False)
    assert {"float32_gradient", "gradient"} <= {failure.split()[0] for failure in report["phases"][0]["failures"]}
