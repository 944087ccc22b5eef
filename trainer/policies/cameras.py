"""What a policy's cameras show at each step, and the encoder that turns that into a few numbers: its codes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from data_cards.format.records import Episode
from data_cards.store.reader import Dataset
from trainer.core.inputs import AnyFrames, Frames, InputFields, held_frames
from trainer.core.networks import FRAME_CHUNK, FrameEncoder, feature_trunk
from trainer.core.steps import Steps, joined

CODES = 32
_OUTLINE = 4
"""An outline has a pixel for each square of so many."""
_SAMPLE, _DECODER_WIDTH = 512, 128


@dataclass(frozen=True)
class Sight:
    """The input ``name`` of each step. Only that of ``rows`` is read, and stands for the steps up to the next."""

    name: str
    values: AnyFrames
    rows: Tensor
    latest: Tensor
    """(N,) for each step, its place in ``rows``."""

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self.values[self.rows[self.latest[rows]]]

    @property
    def nbytes(self) -> int:
        return len(self.rows) * self[self.rows[:1]].nbytes

    def to(self, place: torch.device) -> Self:
        values = held_frames(self.values, self.rows, place)
        return replace(self, values=values, rows=self.rows.to(place), latest=self.latest.to(place))

    @torch.no_grad()
    def codes(self, encoder: "Encoder") -> Tensor:
        """(N, CODES)."""
        blocks = (self[block].to(encoder.usual.device) for block in self.rows.split(FRAME_CHUNK))
        codes = joined((encoder.eval()({self.name: each}).to(self.rows.device) for each in blocks), len(self.rows))
        return codes[self.latest]


def read_sight(
    dataset: Dataset, split: str, episodes: Sequence[Episode], spec: InputFields, stride: int, device: torch.device
) -> Sight:
    """That of every ``stride``-th step, on the host. ``device`` runs any pretrained encoder."""
    steps = Steps(episodes, torch.device("cpu"))
    read = torch.cat([torch.arange(len(episode)) % stride == 0 for episode in episodes])
    rows = read.nonzero()[:, 0], read.cumsum(0) - 1
    if spec.layout:
        return Sight("frames", Frames(dataset, split, steps, spec.layout), *rows)
    cameras = spec.stored_features(dataset, split, steps, device)
    return Sight("features", steps.column("features", lambda e: np.hstack([each(e) for each in cameras])), *rows)


class Encoder(nn.Module):
    """The reward models' encoder, or one layer on a pretrained model's features.

    It reads how they differ from the usual, in which a small object stands out from a fixed camera's background.
    """

    usual: Tensor
    spread: Tensor

    def __init__(self, spec: InputFields) -> None:
        super().__init__()
        size = spec.frame_size
        self._name, shape = ("frames", (*size, 3)) if size else ("features", (spec.image_features,))
        self.network = FrameEncoder(size, "flatten", CODES) if size else feature_trunk(spec.image_features, CODES)
        self.register_buffer("usual", torch.zeros(shape))
        self.register_buffer("spread", torch.ones(()))

    def fit(self, sight: Sight) -> None:
        sample = sight[sight.rows[torch.linspace(0, len(sight.rows) - 1, _SAMPLE).long()]].float()
        self.usual.copy_(sample.mean(0))
        self.spread.copy_((sample - sample.mean(0)).std().clamp(min=1e-3))

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """(..., CODES)."""
        return self.network(self._unusual(inputs))

    def outline(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """What a decoder should redraw from the codes: a coarse copy of the frame, or the features themselves."""
        values = self._unusual(inputs)
        if self._name == "features":
            return values
        return avg_pool2d(values.flatten(0, 1).permute(0, 3, 1, 2), _OUTLINE).reshape(*values.shape[:2], -1)

    def _unusual(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return (inputs[self._name] - self.usual).div_(self.spread)


def new_decoder(spec: InputFields) -> nn.Module:
    """From the state's columns and the codes to an outline. So the codes need not tell where the robot is."""
    outputs = 3 * math.prod(side // _OUTLINE for side in spec.frame_size) if spec.frame_size else spec.image_features
    inputs = len(spec.columns) + CODES
    return nn.Sequential(nn.Linear(inputs, _DECODER_WIDTH), nn.ReLU(), nn.Linear(_DECODER_WIDTH, outputs))
