"""Layers that reward models and policies share."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from trainer.core.devices import has_fast_bfloat16
from trainer.core.scaling import KNOWN_UNITS_FLOOR, input_limit, unit_free_scaling
from trainer.core.steps import filled

_BFLOAT16_ROWS = 1024
_CHUNK = 16_384


class Standardize(nn.Module):
    """Shifts and scales each input by the training data's mean and spread, as :mod:`trainer.core.scaling` explains."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int, *, unit_free: bool = False) -> None:
        super().__init__()
        self.unit_free, self._limit = unit_free, input_limit(unit_free)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, inputs: Tensor) -> None:
        """Fit the first columns to ``inputs`` (N, I). Any others pass unchanged."""
        if self.unit_free:
            mean, scale = map(torch.from_numpy, unit_free_scaling(inputs.cpu().numpy()))
        else:
            mean, scale = inputs.mean(0), inputs.std(0, correction=0).clamp(min=KNOWN_UNITS_FLOOR)
        self.mean[: len(mean)], self.scale[: len(scale)] = mean, scale

    def forward(self, inputs: Tensor) -> Tensor:
        return ((inputs - self.mean) / self.scale).clamp(-self._limit, self._limit)


class MLP(nn.Module):
    """Standardised inputs, ReLU layers, and a linear output unless ``outputs`` is ``None``."""

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int | None, *, unit_free: bool = False) -> None:
        super().__init__()
        self.standardize = Standardize(inputs, unit_free=unit_free)
        self.hidden = nn.ModuleList(itertools.starmap(nn.Linear, itertools.pairwise([inputs, *hidden])))
        self.output = nn.Identity() if outputs is None else nn.Linear(hidden[-1], outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        first, *rest = self.hidden
        features = first(self.standardize(inputs).flatten(0, -2))
        # Inputs and outputs need float32. Between them, a large training batch does as well in bfloat16.
        if self.training and len(features) >= _BFLOAT16_ROWS and has_fast_bfloat16(features.device):
            features = features.bfloat16()
        features = features.relu_()
        for layer in rest:
            features = linear(features, layer.weight.to(features.dtype), layer.bias.to(features.dtype)).relu_()  # type: ignore[arg-type]
        return self.output(features.to(inputs.dtype)).unflatten(0, inputs.shape[:-1])


@torch.no_grad()
def predict(network: MLP, inputs: Tensor) -> Tensor:
    """The outputs for any number of ``inputs`` (N, I), on the device where those are."""
    device = network.standardize.mean.device
    blocks = (network.eval()(chunk.to(device)).to(inputs.device) for chunk in inputs.split(_CHUNK))
    first = next(blocks)
    whole = first.new_empty(len(inputs), *first.shape[1:])
    return filled(whole, itertools.chain([first], blocks))


class SquashedMLP(MLP):
    """An MLP whose outputs pass through tanh. Its state says so, for those who run it without torch."""

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int) -> None:
        super().__init__(inputs, hidden, outputs)
        self.register_buffer("squashed", torch.tensor(True))

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs).tanh()
