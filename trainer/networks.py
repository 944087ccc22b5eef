"""Layers that reward models and policies share."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from trainer.devices import has_fast_bfloat16

_BFLOAT16_ROWS = 1024
_CHUNK = 16_384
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
        first, *rest = self.hidden
        features = first(self.standardize(inputs).flatten(0, -2))
        # Inputs and outputs need float32. Between them, a large training batch does as well in bfloat16.
        if self.training and len(features) >= _BFLOAT16_ROWS and has_fast_bfloat16(features.device.type):
            features = features.bfloat16()
        features = features.relu_()
        for layer in rest:
            features = linear(features, layer.weight.to(features.dtype), layer.bias.to(features.dtype)).relu_()  # type: ignore[arg-type]
        return self.output(features.to(inputs.dtype)).unflatten(0, inputs.shape[:-1])


@torch.no_grad()
def predict(network: MLP, inputs: Tensor) -> Tensor:
    """The outputs for any number of ``inputs`` (N, I), on the device where those are."""
    device = network.standardize.mean.device
    return torch.cat([network.eval()(chunk.to(device)).to(inputs.device) for chunk in inputs.split(_CHUNK)])


class SquashedMLP(MLP):
    """An MLP whose outputs pass through tanh. Its state says so, for those who run it without torch."""

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int) -> None:
        super().__init__(inputs, hidden, outputs)
        self.register_buffer("squashed", torch.tensor(True))

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs).tanh()
