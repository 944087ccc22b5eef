"""A GPU whose driver is too old for the torch wheel: NVML counts it, and CUDA does not start.

Only what lies below torch's Python is pretended, so its own ``device_count`` and ``fork_rng`` run.
"""

import importlib
import io
import runpy
from contextlib import redirect_stdout
from types import SimpleNamespace

import gymnasium
import pytest
import torch

from data_cards import PrefkitError
from datagen import doctor
from trainer.core.devices import choose_device

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA may have started already")
DIAGNOSIS = r"driver on your system is too old \(found version 11040\)\. Update the driver, or install a torch built"


@pytest.fixture(autouse=True)
def old_driver(monkeypatch):
    def start():
        raise RuntimeError(
            "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU driver by "
            "downloading and installing a new version"
        )

    monkeypatch.setattr(torch._C, "_cuda_init", start, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 0, raising=False)
    monkeypatch.setattr(torch._C, "_has_cuda", True)
    monkeypatch.setattr(torch.cuda, "_cudart", SimpleNamespace())
    monkeypatch.setattr(torch.cuda, "_raw_device_count_nvml", lambda: 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert (torch.cuda.device_count(), torch.cuda.is_available()) == (1, False)


def test_training_says_so_and_takes_the_cpu(capsys):
    with pytest.raises(PrefkitError, match=f"{DIAGNOSIS}.*Use --device cpu"):
        choose_device("cuda")
    assert choose_device("auto").type == "cpu"
    assert "too old" in capsys.readouterr().err


def test_the_doctor_says_so(monkeypatch):
    def in_this_process(code):
        with redirect_stdout(io.StringIO()) as printed:
            exec(code, {})
        return printed.getvalue().strip()

    monkeypatch.setattr(doctor, "probe", in_this_process)
    status, detail = doctor._cuda()
    assert (status, "too old" in detail, "reinstall" in detail) == ("note", True, False)


@pytest.mark.slow
def test_maniskill_runs_on_the_cpu():
    with pytest.raises(RuntimeError, match="too old"), torch.random.fork_rng():
        pass
    runpy.run_path(importlib.import_module("datagen.maniskill.envs").__file__)  # Another test may have imported it.
    with gymnasium.make("PickLargerCube-v1", render_backend="none", obs_mode="state") as env:
        assert env.reset(seed=0)[0].isfinite().all()
