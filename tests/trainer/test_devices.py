"""A machine with several GPUs, of which the one that is named is not the current one."""

from types import SimpleNamespace

import torch

from trainer.core.devices import has_fast_bfloat16


def test_the_named_gpu_is_asked_about_bfloat16(monkeypatch):
    majors = {torch.device("cuda:0"): 7, torch.device("cuda:1"): 9}
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(major=majors[device]))
    assert [has_fast_bfloat16.__wrapped__(device) for device in majors] == [False, True]
