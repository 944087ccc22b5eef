"""The training loop that every method shares."""

import copy
import json
import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from data_cards.base.console import notice, progress
from data_cards.base.errors import PrefkitError
from data_cards.base.files import write_atomically
from data_cards.base.seeds import derive_seed
from trainer.core import devices

CHECKPOINT_SECONDS = 20.0
BLOCK = 50
"""Steps are seeded, logged and checkpointed in blocks of this many."""
_MEASUREMENTS = 20
Points = dict[str, list[tuple[int, float]]]
"""Each phase's loss by step."""
_kept: dict[Hashable, dict[Hashable, Any]] = {}
_store: ContextVar[dict[Hashable, Any] | None] = ContextVar("store", default=None)


@contextmanager
def sharing(dataset: Hashable) -> Iterator[None]:
    """Share cloned policies and decoded frames with the runs before this one, while all read the same ``dataset``.

    It changes no result. An ordinary run shares nothing, so that it keeps no memory once it ends.
    """
    if dataset not in _kept:
        _kept.clear()
    token = _store.set(_kept.setdefault(dataset, {}))
    try:
        yield
    finally:
        _store.reset(token)


def shared(key: Hashable) -> dict[Any, Any] | None:
    """What earlier runs have left under ``key``, to read and to add to. ``None`` outside :func:`sharing`."""
    store = _store.get()
    return None if store is None else store.setdefault(key, {})


class LossLog(Protocol):
    points: Points

    def add(self, name: str, step: int, loss: float) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Phase:
    """One stretch of optimisation, with Adam and a learning rate that falls to zero on a cosine."""

    name: str
    module: nn.Module
    """The part of the model that is trained."""
    draw: devices.Draw
    """Draws a batch with torch's own generator, wherever the data is held."""
    loss: devices.Loss
    """From that batch's tensors, on the module's device, a scalar. On a GPU it may be called only a few times."""
    steps: int
    learning_rate: float
    weight_decay: float = 0.0
    after_step: Callable[[], None] | None = None
    identity: Hashable = None
    """Where given, all but the dataset, name and seed that decides the result, so that runs can share it."""
    measure: Callable[[], Mapping[str, float]] | None = None
    """Figures to log as ``name/key``, 20 times a phase but at least 50 steps apart, and at its end.

    It is called in eval mode and without gradients, and whatever it draws leaves the training as it was.
    """
    calls_plugin: bool = False
    """Whether ``loss`` calls a user's function. That may count its calls or draw from NumPy, so is not replayed."""
    stops: Mapping[int, Callable[[], None]] = field(default_factory=dict)
    """What is called once so many steps are taken. Each is a multiple of ``BLOCK``."""


def reseed(seed: int, device: torch.device) -> None:
    """``torch.manual_seed`` would also seed every other GPU, even those that are first used later."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch for a block, and give the caller's random state back afterwards.

    A GPU is the current one meanwhile, since autocast and pinned memory take no device.
    """
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus), torch.cuda.device(device) if gpus else nullcontext():
        reseed(seed, device)
        yield


class Loop:
    """Trains ``model`` one phase after another, keeping a ``checkpoint`` and a log of its losses.

    Each block of steps is seeded by its phase and place. So a resumed run, which calls ``fit`` with the same phases
    in the same order, passes over the finished ones and reaches the same weights. Whatever one phase leaves for a
    later one must therefore be part of ``model``.
    """

    def __init__(
        self, checkpoint: Path, open_log: Callable[[Points], LossLog], model: nn.Module, seed: int, device: torch.device
    ) -> None:
        self._path, self._model, self._seed, self._device = checkpoint, model, seed, device
        self._done: dict[str, int] = {}
        self._optimizer_state: dict[str, Tensor] = {}
        self._curves = open_log(self._load() if self._path.exists() else {})
        self._saved_at = time.monotonic()

    def fit(self, phase: Phase, *, repeat: int | None = None) -> None:
        """Train one phase. One that comes again and again gives its ``repeat`` from 0, and shows no progress bar."""
        before = (repeat or 0) * phase.steps
        start = self._done.get(phase.name, 0) - before
        if start >= phase.steps:
            return
        known: dict[str, Any] | None = None
        if phase.identity is not None and not start:
            known = shared((phase.identity, phase.name, self._seed, self._device))
        if known:
            phase.module.load_state_dict(known["weights"])
            self._done[phase.name] = phase.steps
            for name, curve in known["curves"].items():
                for step, value in curve:
                    self._curves.add(name, step, value)
        else:
            self._train(phase, before, start, quiet=repeat is not None)
            if known is not None:
                curves = {k: v for k, v in self._curves.points.items() if f"{k}/".startswith(f"{phase.name}/")}
                known.update(weights=copy.deepcopy(phase.module.state_dict()), curves=curves)
        phase.module.eval()

    def _train(self, phase: Phase, before: int, start: int, *, quiet: bool) -> None:
        optimizer = Adam(phase)
        for key, value in self._optimizer_state.items() if start else ():
            optimizer.state[key].copy_(value)
        phase.module.train()
        with seeded(self._seed, self._device), progress(phase.name, phase.steps, start, quiet=quiet) as advance:
            take = stepper(phase, optimizer, self._device)
            for first in range(start, phase.steps, BLOCK):
                steps = range(first, min(first + BLOCK, phase.steps))
                reseed(derive_seed(self._seed, phase.name, before + first), self._device)
                loss = torch.stack([take(step) for step in steps]).mean().item()  # Reading it waits for the device.
                if not (math.isfinite(loss) and all(weights.isfinite().all() for weights in optimizer.parameters)):
                    raise PrefkitError(
                        f"The loss of {phase.name} turned NaN or infinite by step {steps.stop}. No such weights were "
                        "saved. Try a lower --learning-rate in a new run, and check the data with pref-gen validate. "
                        "In a loss of your own, look for a mean over no pairs, as when none has a reason."
                    )
                self._done[phase.name] = before + steps.stop
                self._curves.add(phase.name, before + steps.stop, loss)
                if steps.stop * _MEASUREMENTS // phase.steps > first * _MEASUREMENTS // phase.steps:
                    self._measure(phase, before + steps.stop)
                if steps.stop in phase.stops:
                    phase.stops[steps.stop]()
                advance(len(steps))
                if time.monotonic() - self._saved_at > CHECKPOINT_SECONDS:
                    self.save(optimizer.state)

    @torch.no_grad()
    def _measure(self, phase: Phase, step: int) -> None:
        if phase.measure:
            phase.module.eval()
            for key, value in phase.measure().items():
                self._curves.add(f"{phase.name}/{key}", step, float(value))
            phase.module.train()

    def close(self) -> None:
        """Keep the trained state, so that an interrupted evaluation repeats no training, and draw the curves."""
        self.save()
        self._curves.close()

    def save(self, optimizer_state: Mapping[str, Tensor] | None = None) -> None:
        tensors = {f"model.{name}": value for name, value in self._model.state_dict().items()}
        tensors |= {f"optimizer.{name}": value for name, value in (optimizer_state or {}).items()}
        save_tensors(self._path, tensors, {"done": json.dumps(self._done), "curves": json.dumps(self._curves.points)})
        self._saved_at = time.monotonic()

    def _load(self) -> Points:
        try:
            with safetensors.safe_open(self._path, "pt") as file:
                metadata, tensors = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise PrefkitError(f"{self._path} is damaged ({error}). Delete it to train from the start.") from None
        parts: dict[str, dict[str, Tensor]] = {"model": {}, "optimizer": self._optimizer_state}
        for key, value in tensors.items():
            part, _, name = key.partition(".")
            parts[part][name] = value.clone()
        self._model.load_state_dict(parts["model"])
        self._done = json.loads(metadata["done"])
        notice(f"Resuming after {sum(self._done.values())} steps.")
        return json.loads(metadata["curves"])


class Adam:
    """Fused AdamW, through torch's function. Its optimizer classes load its compiler, which takes a second."""

    def __init__(self, phase: Phase) -> None:
        self.parameters: list[Tensor] = [each for each in phase.module.parameters() if each.requires_grad]
        self.rate: Tensor | float = phase.learning_rate
        if self.parameters[0].is_cuda:  # A recorded update would keep a number for good, and reads a tensor anew.
            self.rate = self.parameters[0].new_tensor(phase.learning_rate)
        self._settings: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": phase.weight_decay}
        self.state: dict[str, Tensor] = {}
        for index, parameter in enumerate(self.parameters):
            self.state |= {f"{index}.{name}": torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.state[f"{index}.step"] = parameter.new_zeros((), dtype=torch.float32)

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters that have a gradient, and drop those gradients."""
        grads = {index: parameter.grad for index, parameter in enumerate(self.parameters) if parameter.grad is not None}
        means, squares, steps = ([self.state[f"{i}.{key}"] for i in grads] for key in ("exp_avg", "exp_avg_sq", "step"))
        tensors = [self.parameters[index] for index in grads], [*grads.values()], means, squares, list[Tensor](), steps
        adamw(*tensors, fused=True, amsgrad=False, maximize=False, lr=self.rate, **self._settings)
        for parameter in self.parameters:
            parameter.grad = None


def stepper(phase: Phase, optimizer: Adam, device: torch.device) -> Callable[[int], Tensor]:
    """From the number of a step, its loss once it is taken. On a GPU, prefkit's own updates are replayed."""
    if device.type != "cuda" or phase.calls_plugin:
        return partial(train_step, phase, optimizer)
    replay = devices.Replay(partial(_update, phase, optimizer), phase.draw, device)

    def take(step: int) -> Tensor:
        _schedule(phase, optimizer, step)
        return replay()

    return take


def train_step(phase: Phase, optimizer: Adam, step: int) -> Tensor:
    """One update. It never waits for the device."""
    _schedule(phase, optimizer, step)
    return _update(phase, optimizer, devices.uploaded(phase.draw(), optimizer.parameters[0].device))


def _schedule(phase: Phase, optimizer: Adam, step: int) -> None:
    rate = phase.learning_rate * (1 + math.cos(math.pi * step / phase.steps)) / 2
    optimizer.rate = optimizer.rate.fill_(rate) if isinstance(optimizer.rate, Tensor) else rate


def _update(phase: Phase, optimizer: Adam, batch: devices.Batch) -> Tensor:
    loss = phase.loss(*batch)
    loss.backward()
    optimizer.step()
    if phase.after_step:
        phase.after_step()
    return loss.detach()


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    on_host = {
        name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()
    }  # Some may be tied.
    write_atomically(path, safetensors.torch.save(on_host, metadata))
