"""One phase on a device, beside the same phase on the CPU."""

import copy
import io
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from methods import start
from torch import Tensor, nn

from trainer.core import gpu
from trainer.core.loop import Phase, new_optimizer, seeded, train_step
from trainer.runs.curves import open_loop

CPU = torch.device("cpu")
TOLERANCES = {
    "float32_loss": 0.005,
    "float32_gradient": 0.05,
    "loss": 0.03,
    "gradient": 0.2,
    "compiled_loss": 0.03,
    "compiled_gradient": 0.2,
    "streamed_training": 0.05,
}
"""The largest relative differences from the CPU. Convolutions on a GPU use TF32, and training uses bfloat16."""
_WARM_UP = 5


def check_method(name: str, device: torch.device, steps: int, *, cloning: bool) -> Iterator[dict[str, Any]]:
    """A row for each phase. Cloning is the same in every policy method, so it has one only if asked for."""
    (reference, reference_phases), (model, phases) = start(name, CPU), start(name, device)
    for on_cpu, phase in zip(reference_phases, phases, strict=True):
        on_cpu, phase = replace(on_cpu, steps=steps), replace(phase, steps=steps)
        if cloning or not phase.name.endswith("cloning"):
            row = _check_phase(on_cpu, phase, reference, model, device)
            yield {"method": name, "phase": phase.name, **row, "failures": _failures(row)}
        else:
            _train(on_cpu)
        model.load_state_dict(reference.state_dict())  # So that the next phase is built from the same weights.


def _check_phase(on_cpu: Phase, phase: Phase, reference: nn.Module, model: nn.Module, device: torch.device) -> dict:
    first = copy.deepcopy(reference.state_dict())
    with seeded(0, device):
        batch = on_cpu.draw()
    uploaded = gpu.uploading(lambda: batch, device)()
    phase.module.train()
    began = time.perf_counter()
    graph = gpu.compiled(phase.loss, uploaded, phase.module)
    row: dict[str, Any] = {"compiled": graph is not phase.loss, "compile_seconds": time.perf_counter() - began}

    for prefix, loss, training in (("float32_", phase.loss, False), ("", phase.loss, True), ("compiled_", graph, True)):
        expected = _loss_and_gradient(on_cpu.module.train(training), on_cpu.loss, batch)
        found = _loss_and_gradient(phase.module.train(training), loss, uploaded)
        row[f"{prefix}loss"], row[f"{prefix}gradient"] = map(_difference, found, expected)

    # With batches from the host, both devices see the same ones.
    row["streamed_training"] = _difference(
        _train(replace(phase, draw=gpu.uploading(on_cpu.draw, device))), _train(on_cpu)
    )

    for key, loss in (("eager_ms", phase.loss), ("compiled_ms", graph)):
        model.load_state_dict(first)
        row[key] = _milliseconds(replace(phase, loss=loss), device)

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
    failures = [f"{key} differs by {row[key]:.3g}" for key, most in TOLERANCES.items() if not row[key] <= most]
    failures += ["torch.compile failed"] * (not row["compiled"])
    return failures + ["the loss did not fall"] * (not row["loss_after"] < row["loss_before"])


def _loss_and_gradient(module: nn.Module, loss: gpu.Loss, batch: gpu.Batch) -> tuple[Tensor, Tensor]:
    module.zero_grad()
    (value := loss(*batch)).backward()
    gradient = torch.cat([p.grad.flatten().cpu() for p in module.parameters() if p.grad is not None])
    module.zero_grad()
    return value.detach().cpu(), gradient


def _difference(found: Tensor, expected: Tensor) -> float:
    return ((found - expected).norm() / expected.norm()).item()


def _train(phase: Phase) -> Tensor:
    """The loss at each step. The rate is low, so that rounding does not send two runs apart."""
    phase = replace(phase, learning_rate=phase.learning_rate / 10)
    optimizer, losses = new_optimizer(phase), []
    phase.module.train()
    for step in range(phase.steps):
        torch.manual_seed(step)  # On the CPU, a loss that draws shifts would move the next batch.
        losses.append(train_step(phase, optimizer, step))
    return torch.stack(losses).cpu()


def _milliseconds(phase: Phase, device: torch.device) -> float:
    """Of one whole update."""
    optimizer, wait = new_optimizer(phase), torch.get_device_module(device).synchronize
    phase.module.train()
    for _ in range(_WARM_UP):
        train_step(phase, optimizer, 0)
    wait(device)
    began = time.perf_counter()
    with _no_waiting(device):
        for step in range(phase.steps):
            train_step(phase, optimizer, step)
    wait(device)
    return 1000 * (time.perf_counter() - began) / phase.steps


@contextmanager
def _no_waiting(device: torch.device) -> Iterator[None]:
    """On a GPU, whatever makes the host wait for it raises."""
    mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda name: None
    mode("error")
    try:
        yield
    finally:
        mode("default")
