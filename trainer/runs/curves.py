"""Training curves, as TensorBoard events while training and as ``curves.png`` at the end."""

import math
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import nn

from data_cards.base.files import write_atomically
from trainer.core.loop import Loop, Points
from trainer.runs.folder import CHECKPOINT, CURVES

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Curves:
    """Each phase's loss by step. ``points`` are those of the checkpoint that is being resumed."""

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
        summary = Summary(value=[Summary.Value(tag=f"loss/{name}", simple_value=loss)])
        self._append(Event(wall_time=time.time(), step=step, summary=summary))

    def close(self) -> None:
        plot(self._folder / CURVES, self.points, "step", "loss")

    def _append(self, event: Event) -> None:
        with self._events.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())


def open_loop(folder: Path, model: nn.Module, seed: int, device: torch.device) -> Loop:
    """The loop of the run in ``folder``, which goes on from its checkpoint if there is one."""
    return Loop(folder / CHECKPOINT, partial(Curves, folder), model, seed, device)


def plot(path: Path, curves: Points, x_label: str, y_label: str) -> None:
    """Draw each curve in a panel of its own."""
    from data_cards.card.plots import png

    write_atomically(path, png(lambda: _figure(curves, x_label, y_label)))


def _figure(curves: Points, x_label: str, y_label: str) -> "Figure":
    from matplotlib.figure import Figure

    columns = min(max(len(curves), 1), 3)
    rows = max(math.ceil(len(curves) / columns), 1)
    figure = Figure(figsize=(4.2 * columns, 2.8 * rows), layout="constrained")
    for index, (name, points) in enumerate(curves.items(), start=1):
        axes = figure.add_subplot(rows, columns, index)
        axes.plot(*zip(*points, strict=True), marker="." if len(points) < 30 else None)
        axes.set_title(name, fontsize=10, parse_math=False)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.grid(alpha=0.3)
    return figure
