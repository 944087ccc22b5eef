"""What the GPU path needs of every method, checked without a GPU: placement, no host syncs, no state in Python.

Meta tensors stand in for the device's. They have no values, so whatever would wait for one raises.
"""

import itertools
import sys
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import trainer
from trainer.core import devices, loop
from trainer.core.inputs import FrameLayout, Frames, ResidentFrames
from trainer.core.steps import Segments, Steps
from trainer.policies import experience as policies
from trainer.rewards import training as rewards

CPU, META, aten = torch.device("cpu"), torch.device("meta"), torch.ops.aten
REWARD = {"steps": 2, "batch_size": 16, "hidden_size": 8}
SIZES = {"steps": 2, "cloning_steps": 2, "hidden_size": 8, "eval_episodes": 0, "tasks": "push-wall"}
POLICY = SIZES | {"batch_size": 4}
METHODS = {
    "ic": trainer.ReCouPLeSettings(**REWARD, segment_samples=0),
    "ec": trainer.ReCouPLeSettings(**REWARD, variant="ec"),
    "rfp": trainer.RFPSettings(**REWARD),
    "pixels": trainer.BTSettings(**REWARD, tasks="pick"),
    "ppl": trainer.PPLSettings(**POLICY, objective="centred"),
    "ppl-published": trainer.PPLSettings(**POLICY, objective="published"),
    "cpl": trainer.CPLSettings(**POLICY, comparisons="sparse", likelihood="squared"),
    "sft": trainer.SFTSettings(**POLICY),
    "improve": trainer.ImproveSettings(**SIZES, rounds=2, critic_steps=2, reward_steps=2, fall_back=False),
    "piql": trainer.PIQLSettings(**POLICY, reward_steps=2),
}


class Device(TorchDispatchMode):
    """Refuses what a GPU would: an operation on tensors of two devices. ``stepping`` adds what would stall one."""

    stepping = streaming = False

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor)]
        devices = {tensor.device for tensor in tensors if tensor.dim() or self.stepping}
        if self.stepping and not self.streaming:
            assert CPU not in devices, f"{function} reads the host inside a step"
        elif function not in (aten.copy_.default, aten.index.Tensor, aten.index_put_.default):
            assert len(devices) < 2, f"{function} mixes devices"
        if not self.stepping and devices | {tensor.device for tensor in tensors} == {META}:
            # Setting up may read values. Any will do.
            if function is aten._local_scalar_dense.default:
                return torch.ones((), dtype=tensors[0].dtype).item()
            if function is aten._to_copy.default and keywords.get("device") == CPU:
                return torch.ones(tensors[0].shape, dtype=tensors[0].dtype)
            with torch.fx.experimental._config.patch(meta_nonzero_assume_all_nonzero=True):
                return function(*arguments, **keywords or {})
        return function(*arguments, **keywords or {})


class Operations(TorchDispatchMode):
    """Notes all that a CUDA graph would fix: each operation, its tensors' shapes and its other arguments."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.seen.append((function, [getattr(leaf, "shape", leaf) for leaf in tree_leaves((arguments, keywords))]))
        return function(*arguments, **keywords or {})


def operations(phase):
    with Operations() as mode:
        phase.loss(*phase.draw())
        if phase.after_step:
            phase.after_step()
    return mode.seen


class TrainedError(Exception):
    pass


@pytest.fixture
def each_phase(request, tmp_path, monkeypatch):
    """Starts a real run on a device, and hands each of its phases to a function in place of training it."""

    def run(method, device, visit):
        data = request.getfixturevalue("maniskill_data" if method == "pixels" else "metaworld_data")
        names = []

        def stop(self):
            raise TrainedError

        monkeypatch.setattr(loop.Loop, "fit", lambda self, phase: (names.append(phase.name), visit(phase)))
        monkeypatch.setattr(loop.Loop, "close", stop)
        settings = METHODS[method].model_copy(update={"data": str(data.root)})
        monkeypatch.setattr("trainer.core.devices.choose_device", lambda name: device)
        with suppress(TrainedError):
            trainer.train(settings, tmp_path / "run")
        assert settings.method in names[-1]

    return run


@pytest.fixture
def device(monkeypatch, metaworld_data, maniskill_data):
    rewards.embed_sentences(["loaded before the mode is on"], "google-t5/t5-small")
    with Device() as mode:
        yield mode


def step_on(device, phase):
    optimizer = loop.Adam(phase)
    phase.module.train()
    device.stepping = True
    loss = loop.train_step(phase, optimizer, 0)
    device.stepping = False
    return loss


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True], ids=["resident", "streamed"])
@pytest.mark.parametrize("method", METHODS)
def test_a_step_stays_on_the_device_and_never_waits_for_it(method, streaming, device, each_phase, monkeypatch):
    device.streaming = streaming
    for module in (sys.modules["trainer.core.inputs"], policies) if streaming else ():
        monkeypatch.setattr(module, "data_device", lambda device, size: CPU)

    def visit(phase):
        assert {tensor.device for tensor in phase.draw()} == {CPU if streaming else META}
        loss = step_on(device, phase)
        assert (loss.device, loss.dtype, loss.shape) == (META, torch.float32, ())

    each_phase(method, META, visit)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda loss: loss * loss.item(), "meta"),
        (lambda loss: loss[None][loss[None] > 0].sum(), "nonzero"),
        (lambda loss: loss * torch.rand(1).to(META).sum(), "reads the host"),
    ],
)
def test_that_check_sees_a_sync_and_a_tensor_of_the_host(fault, message, device, each_phase):
    with pytest.raises((AssertionError, RuntimeError, NotImplementedError), match=message):
        each_phase("rfp", META, lambda phase: step_on(device, replace(phase, loss=lambda *b: fault(phase.loss(*b)))))


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_an_update_is_the_same_operations_at_every_step_as_a_replay_assumes(method, each_phase):
    def visit(phase):
        phase.module.train()
        assert not phase.calls_plugin
        phase.draw()  # Frames are decoded when they are first drawn.
        assert operations(phase) == operations(phase)

    each_phase(method, CPU, visit)


def test_that_check_sees_a_loss_that_counts_its_calls():
    module, calls = torch.nn.Linear(1, 1), itertools.count(1)
    phase = loop.Phase("toy", module, lambda: (torch.ones(1),), lambda x: module(x).sum() / next(calls), 2, 1e-3)
    assert operations(phase) != operations(phase)


def test_a_run_that_fills_the_gpu_goes_on_as_its_message_says(robot, command, monkeypatch):
    words = ["pref-train", "sft", "--data", robot.write().root, "--steps", 2, "--cloning-steps", 60]
    step = loop.train_step

    def filling(phase, optimizer, number):
        if number == 55:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return step(phase, optimizer, number)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        patch.setattr(loop, "train_step", filling)
        patch.setattr("trainer.core.devices.choose_device", lambda name: CPU)
        message = command(*words, "--device", "cuda", fails=True)
    command(*words, "--device", "cuda", *message.partition("same command: ")[2].splitlines()[0].split())
    assert "Resuming after 50 steps" in command.notices


def test_data_that_would_crowd_the_gpu_stays_on_the_host(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1000, 8000))
    assert [devices.data_device(torch.device("cuda"), size).type for size in (400, 600)] == ["cuda", "cpu"]


@pytest.mark.slow
def test_resident_frames_are_the_decoded_ones(maniskill_data):
    steps, pairs = Steps(maniskill_data.episodes(), CPU), maniskill_data.pairs()
    frames = Frames(maniskill_data, "train", steps, FrameLayout((None,), (64, 64)))
    segments = Segments(pairs, steps)
    resident = ResidentFrames(frames, segments.framed_rows(), CPU)
    for samples in (0, 2):
        rows, _ = segments.rows(samples=samples, framed=True)
        assert torch.equal(resident[rows], frames[rows])
