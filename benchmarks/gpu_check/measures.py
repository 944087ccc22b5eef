"""One phase on a device, beside the same phase on the CPU."""

import copy
import io
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from methods import start
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from trainer.core import devices
from trainer.core.loop import Adam, Phase, seeded, stepper
from trainer.runs.curves import open_loop

CPU = torch.device("cpu")
TOLERANCES = {
    "float32_loss": 0.005,
    "float32_gradient": 0.05,
    "loss": 0.03,
    "gradient": 0.2,
    "streamed_training": 0.05,
    "replayed_training": 0,
}
"""The largest relative differences from the CPU, and last of replayed updates from plain ones on the same GPU.

Convolutions on a GPU use TF32, and training uses bfloat16.
"""
_TIMINGS = 5


def check_method(name: str, device: torch.device, steps: int, *, cloning: bool) -> Iterator[dict[str, Any]]:
    """A row for each phase. Cloning is the same in every policy method, so it has one only if asked for."""
    (reference, reference_phases), (model, phases) = start(name, CPU), start(name, device)
    for whole in zip(reference_phases, phases, strict=True):
        on_cpu, phase = (replace(each, steps=steps) for each in whole)
        if cloning or not phase.name.endswith("cloning"):
            row = _check_phase(on_cpu, phase, reference, model, device) | {"default_steps": whole[0].steps}
            yield {"method": name, "phase": phase.name, **row, "failures": _failures(row)}
        else:
            _train(on_cpu, CPU)
        model.load_state_dict(reference.state_dict())  # So that the next phase is built from the same weights.


def _check_phase(on_cpu: Phase, phase: Phase, reference: nn.Module, model: nn.Module, device: torch.device) -> dict:
    first, row = copy.deepcopy(reference.state_dict()), {}
    with seeded(0, device):
        batch = on_cpu.draw()
    uploaded = devices.uploaded(batch, device)

    def afresh(measure: Callable[[Phase, torch.device], Any], phase: Phase) -> Any:
        model.load_state_dict(first)
        return measure(phase, device)

    for prefix, training in (("float32_", False), ("", True)):
        expected = _loss_and_gradient(on_cpu.module.train(training), on_cpu.loss, batch)
        found = _loss_and_gradient(phase.module.train(training), phase.loss, uploaded)
        row[f"{prefix}loss"], row[f"{prefix}gradient"] = map(_difference, found, expected)

    row["cpu_ms"] = _milliseconds(on_cpu, CPU)
    reference.load_state_dict(first)
    # With batches from the host, both devices see the same ones.
    row["streamed_training"] = _difference(afresh(_train, replace(phase, draw=on_cpu.draw)), _train(on_cpu, CPU))
    if device.type == "cuda":
        plain = replace(phase, calls_plugin=True)
        row["replayed_training"] = _difference(afresh(_move, phase), afresh(_move, plain))
        row["plain_ms"], row["replayed_ms"] = afresh(_milliseconds, plain), afresh(_milliseconds, phase)
        row["streamed_ms"] = afresh(_milliseconds, replace(phase, draw=on_cpu.draw))
        row["recording_ms"] = afresh(_recording_milliseconds, phase)

    # The real loop, with its own batches, and a checkpoint that must come back.
    model.load_state_dict(first)
    row["loss_before"] = _loss_and_gradient(phase.module.eval(), phase.loss, uploaded)[0].item()
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        loop = open_loop(Path(folder), model, 0, device)
        loop.fit(phase, repeat=0)
        loop.save()
        model.load_state_dict(first)
        open_loop(Path(folder), model, 0, device)
    row["loss_after"] = _loss_and_gradient(phase.module.eval(), phase.loss, uploaded)[0].item()
    return row


def _failures(row: dict[str, Any]) -> list[str]:
    failures = [f"{key} differs by {row[key]:.3g}" for key, most in TOLERANCES.items() if not row.get(key, 0) <= most]
    return failures + ["the loss did not fall"] * (not row["loss_after"] < row["loss_before"])


def _loss_and_gradient(module: nn.Module, loss: devices.Loss, batch: devices.Batch) -> tuple[Tensor, Tensor]:
    (value := loss(*batch)).backward()
    gradient = torch.cat([p.grad.flatten().cpu() for p in module.parameters() if p.grad is not None])
    module.zero_grad()
    return value.detach().cpu(), gradient


def _difference(found: Tensor, expected: Tensor) -> float:
    return ((found - expected).norm() / expected.norm()).item()


def _stepper(phase: Phase, device: torch.device) -> Callable[[int], Tensor]:
    phase.module.train()
    return stepper(phase, Adam(phase), device)


def _train(phase: Phase, device: torch.device) -> Tensor:
    """The loss at each step. The rate is low, so that rounding does not send two runs apart."""
    take, losses = _stepper(replace(phase, learning_rate=phase.learning_rate / 10), device), []
    for step in range(phase.steps):
        torch.manual_seed(step)  # On the CPU, a loss that draws shifts would move the next batch.
        losses.append(take(step))
    return torch.stack(losses).cpu()


def _move(phase: Phase, device: torch.device) -> Tensor:
    """How the weights change in training."""
    before, take = parameters_to_vector(phase.module.parameters()).detach(), _stepper(phase, device)
    with seeded(0, device):
        for step in range(phase.steps):
            take(step)
    return parameters_to_vector(phase.module.parameters()).detach() - before


def _milliseconds(phase: Phase, device: torch.device) -> float:
    """Of one whole update: the median of several timings."""
    take = _stepper(phase, device)
    _seconds(take, devices.WARM_UP + 1, device)

    def unwaiting(step: int) -> Tensor:
        with _no_waiting(device):
            return take(step)

    return 1000 * statistics.median(_seconds(unwaiting, phase.steps, device) for _ in range(_TIMINGS)) / phase.steps


def _recording_milliseconds(phase: Phase, device: torch.device) -> float:
    take = _stepper(phase, device)
    _seconds(take, devices.WARM_UP, device)
    return 1000 * _seconds(take, 1, device)


def _seconds(take: Callable[[int], Tensor], steps: int, device: torch.device) -> float:
    began = time.perf_counter()
    for step in range(steps):
        take(step)
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter() - began


@contextmanager
def _no_waiting(device: torch.device) -> Iterator[None]:
    """On a GPU, whatever makes the host wait for it raises."""
    mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda name: None
    mode("error")
    try:
        yield
    finally:
        mode("default")
