"""Layers that reward models and policies share."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

_SMALLEST_SCALE = 0.01
"""Keeps a field that barely moves in the data from being magnified."""


class Standardize(nn.Module):
    """Shifts and scales each input by the training data's mean and spread."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, inputs: Tensor) -> None:
        self.mean.copy_(inputs.mean(0))
        self.scale.copy_(inputs.std(0, correction=0).clamp(min=_SMALLEST_SCALE))

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self.mean) / self.scale


class MLP(nn.Module):
    """Standardised inputs, ReLU layers, and a linear output unless ``outputs`` is ``None``."""

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int | None) -> None:
        super().__init__()
        self.standardize = Standardize(inputs)
        self.hidden = nn.ModuleList(itertools.starmap(nn.Linear, itertools.pairwise([inputs, *hidden])))
        self.output = nn.Identity() if outputs is None else nn.Linear(hidden[-1], outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        features = self.standardize(inputs).flatten(0, -2)
        for layer in self.hidden:
            features = layer(features).relu_()
        return self.output(features).unflatten(0, inputs.shape[:-1])
