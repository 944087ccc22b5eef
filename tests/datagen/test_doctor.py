from importlib import metadata

import pytest

from datagen import diagnose, doctor


@pytest.mark.slow
def test_the_real_checks_pass_here_and_an_absent_model_gets_its_command(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("datagen.workers.PROBE_SECONDS", 600)
    findings = {finding.name: finding for finding in diagnose()}
    model = findings.pop("Language model")
    assert model.status == "problem"
    assert "hf download google-t5/t5-small" in model.detail
    assert findings["NumPy"].status == findings["ManiSkill"].status == findings["OpenGL"].status == "ok"
    assert all(findings[name].status != "problem" for name in ("Vulkan", "CUDA"))


def test_a_broken_machine_gets_a_fix_for_each_check_and_a_failing_exit(command, monkeypatch, tmp_path):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "2.3.0" if name == "numpy" else real(name))
    monkeypatch.setattr(doctor, "probe", lambda *arguments: None)
    monkeypatch.setattr(doctor, "installed_driver", lambda: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    printed = " ".join(finding.detail for finding in diagnose())
    assert "NumPy" in command("pref-gen", "doctor", fails=True)
    for fix in ("'numpy<2'", "will fetch lavapipe", "apt-get install libegl1", "reinstall torch", "hf download"):
        assert fix in printed
