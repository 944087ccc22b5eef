"""The loop by itself, on a toy phase."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

from trainer.core import loop
from trainer.core.loop import sharing

CPU = torch.device("cpu")


class Log:
    def __init__(self, points):
        self.points = {name: [tuple(point) for point in curve] for name, curve in points.items()}

    def add(self, name, step, value):
        self.points.setdefault(name, []).append((step, value))


def toy(checkpoint, steps, measured=True, **changes):
    """Trains a network with dropout, and returns its weights and its curves."""
    with loop.seeded(0, CPU):
        module = nn.Sequential(nn.Linear(2, 4), nn.Dropout(), nn.Linear(4, 1))
    logs = []

    def measure():
        assert not (module.training or torch.is_grad_enabled())
        return {"output": module(torch.randn(8, 2)).mean().item()}

    phase = loop.Phase("toy", module, lambda: (torch.randn(4, 2),), lambda x: module(x).square().mean(), steps, 1e-3)
    run = loop.Loop(checkpoint, lambda points: logs.append(Log(points)) or logs[0], module, 0, CPU)
    run.fit(replace(phase, measure=measure if measured else None, **changes))
    return nn.utils.parameters_to_vector(module.parameters()).tolist(), logs[0].points


@pytest.mark.parametrize(("steps", "expected"), [(2000, range(100, 2001, 100)), (120, [50, 100, 120]), (1, [1])])
def test_measuring_leaves_the_training_as_it_was(steps, expected, tmp_path):
    weights, curves = toy(tmp_path / "a", steps)
    assert [step for step, _ in curves.pop("toy/output")] == list(expected)
    assert (weights, curves) == toy(tmp_path / "b", steps, measured=False)


def test_measurements_survive_a_resume_and_come_with_a_shared_phase(tmp_path, monkeypatch):
    whole, left = toy(tmp_path / "whole", 170), iter(range(110))
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(StopIteration):
        toy(tmp_path / "parts", 170, after_step=lambda: next(left))
    assert toy(tmp_path / "parts", 170) == whole
    with sharing(tmp_path):
        assert toy(tmp_path / "first", 170, identity=1) == whole
        assert toy(tmp_path / "second", 170, identity=1, after_step=pytest.fail) == whole


def test_updates_are_those_of_torchs_optimizer_even_where_a_gradient_is_missing():
    ours = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)])
    theirs, inputs = copy.deepcopy(ours), torch.randn(4, 3)
    mine = loop.Adam(loop.Phase("toy", ours, tuple, torch.sum, 5, 0.1, weight_decay=0.3))
    reference = torch.optim.AdamW(theirs.parameters(), 0.1, weight_decay=0.3, fused=True)
    for layer in (0, 0, 1, 0, 1):
        for layers, optimizer in ((ours, mine), (theirs, reference)):
            layers[layer](inputs).square().mean().backward()
            optimizer.step()
        reference.zero_grad()
    assert all(map(torch.equal, ours.parameters(), theirs.parameters()))


def test_training_on_the_cpu_leaves_the_callers_generators_alone(tmp_path):
    """Until CUDA starts, torch keeps the seeds that it is given for the GPUs in a queue."""
    torch.manual_seed(7)
    state, queued = torch.get_rng_state(), torch.cuda._lazy_seed_tracker.get_calls()
    toy(tmp_path / "run", 1)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.cuda._lazy_seed_tracker.get_calls() == queued
