"""Training curves, as TensorBoard events while training and as ``curves.png`` at the end."""

import math
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import nn

from data_cards.base.files import write_atomically
from data_cards.base.seeds import random_stream
from data_cards.format.records import Pair
from data_cards.store.reader import Dataset
from trainer.core.loop import Loop, Points
from trainer.runs.folder import CHECKPOINT, CURVES
from trainer.runs.sources import scored_pairs

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LOSS, ACCURACY = "validation_loss", "validation_accuracy"
"""What a phase may measure. Its curves are then called ``PHASE/MEASURE``."""


class Curves:
    """Each phase's loss and measures by step. ``points`` are those of the checkpoint that is being resumed."""

    def __init__(self, folder: Path, points: Points) -> None:
        self._folder = folder
        self.points: Points = {}
        # Older events may run past the checkpoint, and would then show twice.
        for stale in folder.glob("events.out.tfevents.*"):
            stale.unlink()
        self._events = folder / f"events.out.tfevents.{int(time.time())}.prefkit"
        self._append(Event(wall_time=time.time(), file_version="brain.Event:2"))
        for name, curve in points.items():
            for step, loss in curve:
                self.add(name, step, loss)

    def add(self, name: str, step: int, loss: float) -> None:
        self.points.setdefault(name, []).append((step, loss))
        summary = Summary(value=[Summary.Value(tag="/".join(_parts(name)), simple_value=loss)])
        self._append(Event(wall_time=time.time(), step=step, summary=summary))

    def close(self) -> None:
        plot(self._folder / CURVES, self.points, "step", "loss")

    def _append(self, event: Event) -> None:
        with self._events.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())


def open_loop(folder: Path, model: nn.Module, seed: int, device: torch.device) -> Loop:
    """The loop of the run in ``folder``, which goes on from its checkpoint if there is one."""
    return Loop(folder / CHECKPOINT, partial(Curves, folder), model, seed, device)


def validation_pairs(dataset: Dataset, labels: str, tasks: Sequence[str], most: int) -> list[Pair]:
    """Those that a curve is measured on: all, or a sample that no run's seed changes."""
    pairs = scored_pairs(dataset, "validation", labels, tasks)
    return [pairs[index] for index in sorted(random_stream(0, "validation").permutation(len(pairs))[:most])]


def _parts(name: str) -> tuple[str, str]:
    """What a curve shows, and of which phase."""
    phase, _, measure = name.rpartition("/")
    return (measure, phase) if measure in (LOSS, ACCURACY) else ("loss", name)


def plot(path: Path, curves: Points, x_label: str, y_label: str) -> None:
    """Draw each curve in a panel of its own, but a phase's two losses in one."""
    from data_cards.card.plots import png

    write_atomically(path, png(lambda: _figure(curves, x_label, y_label)))


def _figure(curves: Points, x_label: str, y_label: str) -> "Figure":
    from matplotlib.figure import Figure

    panels: dict[tuple[str, str], Points] = {}
    for name, points in curves.items():
        measure, phase = _parts(name)
        panel = panels.setdefault((phase, "validation accuracy" if measure == ACCURACY else y_label), {})
        panel["training" if measure == "loss" else "validation"] = points
    columns = 2 if len(panels) % 2 == 0 and any(label != y_label for _, label in panels) else min(len(panels) or 1, 3)
    rows = max(math.ceil(len(panels) / columns), 1)
    figure = Figure(figsize=(4.2 * columns, 2.8 * rows), layout="constrained")
    for index, ((phase, label), lines) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, index)
        for kind, points in lines.items():
            marker, color = "." if len(points) < 30 else None, "C0" if kind == "training" else "C1"
            axes.plot(*zip(*points, strict=True), marker=marker, color=color, label=kind)
        if len(lines) > 1:
            axes.legend(fontsize=8)
        axes.set_title(phase, fontsize=10, parse_math=False)
        axes.set(xlabel=x_label, ylabel=label)
        axes.grid(alpha=0.3)
    return figure
