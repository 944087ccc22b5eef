"""The layers that reward models and policies share, and the scaling of their inputs.

Where a simulator states its units, a column is standardised by its plain mean and spread. Anywhere else the scaling
is *unit-free*: no constant in it has a unit, so a column in other units or from another origin gives the same model.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear

from data_cards.base.console import notice, printable
from data_cards.format.records import Floats
from trainer.core.devices import has_fast_bfloat16
from trainer.core.steps import joined

KNOWN_UNITS_FLOOR = 0.01
"""In metres or radians. It keeps a field that barely moves in the data from being magnified."""
IGNORED = float(np.finfo(np.float32).max)
"""The scale of a column that never varied, of which nothing can have been learned."""
_WILD, _WILD_SHARE = 1e12, 0.05


@dataclass(frozen=True)
class Strays:
    """Which values of a column are faults: those ``gap`` times as far from the median as all but a ``share`` are.

    That share is one value at the least, and values at the median are not counted. Whatever the rule, so are values
    1e12 times as far as 95% are.
    """

    gap: float
    share: float = 0.0
    keeps_lone_value: bool = False
    """Whether the one value that differs from a constant is sound."""

    def usual(self, column: Floats) -> Floats:
        """The other values, in float64."""
        wide = column.astype(np.float64)
        distances = np.abs(wide - np.quantile(wide, 0.5, method="lower"))
        if (count := len(moved := distances[distances > 0])) < 2:
            return wide if self.keeps_lone_value else wide[distances == 0]
        ranks = [max(count - 1 - max(int(share * count), 1), 0) for share in (self.share, _WILD_SHARE)]
        return wide[distances <= (np.partition(moved, ranks)[ranks] * (self.gap, _WILD)).min()]

    def clip(self, columns: Floats) -> Floats:
        """(N,) or (N, D), with each stray value moved to the nearest of the others in its column."""
        lows, highs = np.array([(c.min(), c.max()) for c in map(self.usual, columns.reshape(len(columns), -1).T)]).T
        return columns.clip(lows.astype(columns.dtype), highs.astype(columns.dtype))


INPUTS = Strays(10, share=0.001)
"""A rare input that is clipped still stands out, so little is lost."""
TARGETS = Strays(10)
"""A rare action must be learned as it is, so only a lone one is a fault."""
REWARDS = Strays(1e5, keeps_lone_value=True)
"""A bonus at the goal is rare and large by design."""


def input_limit(unit_free: bool) -> float:
    """Where standardised inputs are clipped. In known units that only keeps a network from overflowing."""
    return 10.0 if unit_free else 1e6


def unit_free_scaling(columns: Floats, strays: Strays = INPUTS) -> tuple[Floats, Floats]:
    """The mean and spread (D,) of ``columns`` (N, D), strays left out."""
    means, spreads = np.array([(c.mean(), np.ptp(c) and c.std()) for c in map(strays.usual, columns.T)]).T
    return means.astype(np.float32), np.where(spreads.astype(np.float32) > 0, spreads, IGNORED).astype(np.float32)


def report_strays(columns: Floats, names: Sequence[str], task: str) -> None:
    counts = {name: len(column) - len(INPUTS.usual(column)) for name, column in zip(names, columns.T, strict=True)}
    for sentence in clipped(counts, task):
        notice(sentence)


def clipped(counts: Mapping[str, int], task: str) -> list[str]:
    """A sentence on the stray values of each column, if there are any."""
    found = [f"{count} in {printable(name)}" for name, count in counts.items() if count]
    listed = ", ".join(found if len(found) <= 5 else [*found[:5], "..."])
    return [f"Some values of {task} lie far from all the others, and are clipped: {listed}."] if found else []


_BFLOAT16_ROWS = 1024
_CHUNK = 16_384


class Standardize(nn.Module):
    """Shifts and scales each input by the training data's mean and spread."""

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


class Ensemble(nn.Module):
    """Several networks of two hidden layers, which run as one. From (B, I) or (members, B, I) to (members, B)."""

    def __init__(self, members: int, inputs: int, hidden: int, *, normalized: bool = False) -> None:
        super().__init__()
        shapes, self._normalized = [(inputs, hidden), (hidden, hidden), (hidden, 1)], normalized
        self.weights = nn.ParameterList((2 * torch.rand(members, i, o) - 1) / math.sqrt(i) for i, o in shapes)
        self.biases = nn.ParameterList((2 * torch.rand(members, 1, o) - 1) / math.sqrt(i) for i, o in shapes)

    def forward(self, inputs: Tensor) -> Tensor:
        *hidden, (weight, bias) = zip(self.weights.parameters(), self.biases.parameters(), strict=True)
        features = inputs.expand(len(weight), -1, -1)
        for matrix, offset in hidden:
            features = torch.baddbmm(offset, features, matrix)
            features = (layer_norm(features, features.shape[-1:]) if self._normalized else features).relu_()
        return (features * weight.mT).sum(-1) + bias[:, 0]


@torch.no_grad()
def predict(network: MLP, inputs: Tensor) -> Tensor:
    """The outputs for any number of ``inputs`` (N, I), on the device where those are."""
    device = network.standardize.mean.device
    blocks = (network.eval()(chunk.to(device)).to(inputs.device) for chunk in inputs.split(_CHUNK))
    return joined(blocks, len(inputs))


FRAME_FEATURES, FRAME_CHUNK = 50, 128
_CHANNELS = 32
_SHIFT = 4


class FrameEncoder(nn.Module):
    """The convolutional encoder of DrQ-v2 (Yarats et al., 2022), with two departures.

    The first two layers stride further, so that it trains on a CPU in seconds. And by default the last feature map is
    max-pooled instead of flattened, so that what is learned in one place holds in all.
    """

    def __init__(self, size: tuple[int, int], pooling: str, features: int = FRAME_FEATURES) -> None:
        super().__init__()
        self._flatten = pooling == "flatten"
        places = math.prod((side // 4 + 1) // 2 for side in size) if self._flatten else 1
        layers: list[nn.Module] = [nn.Conv2d(3, _CHANNELS, 4, stride=4), nn.ReLU(inplace=True)]
        for stride in (2, 1, 1):
            layers += [nn.Conv2d(_CHANNELS, _CHANNELS, 3, stride, padding=1), nn.ReLU(inplace=True)]
        self.convolutions = nn.Sequential(*layers)
        self.trunk = feature_trunk(_CHANNELS * places, features)

    def forward(self, frames: Tensor) -> Tensor:
        """(..., features) from frames (..., H, W, 3), in uint8 or scaled already. Outside training, any number."""
        flat = frames.flatten(0, -4)
        features = self._encode(flat) if self.training else torch.cat(list(map(self._encode, flat.split(FRAME_CHUNK))))
        return features.unflatten(0, frames.shape[:-3])

    def _encode(self, frames: Tensor) -> Tensor:
        # The permuted view is in channels-last order, which convolutions are fastest on.
        images, scaled = frames.permute(0, 3, 1, 2), frames.is_floating_point()
        images = images if scaled else images.float().div_(255).sub_(0.5)
        halved = self.training and (frames.is_cuda or scaled) and has_fast_bfloat16(frames.device)
        with torch.autocast(frames.device.type, torch.bfloat16) if halved else nullcontext():
            maps = self.convolutions(images)
        pooled = maps.flatten(1) if self._flatten else maps.amax(dim=(2, 3))
        return self.trunk(pooled.float())


def feature_trunk(inputs: int, features: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, features), nn.LayerNorm(features), nn.Tanh())


def random_shifts(frames: Tensor) -> Tensor:
    """Move each frame of (..., H, W, 3) by up to 4 pixels along each axis, repeating the edge."""
    flat, device = frames.flatten(0, -4), frames.device
    count, height, width, _ = flat.shape
    down, right = torch.randint(-_SHIFT, _SHIFT + 1, (2, count, 1), device=device)
    rows = (torch.arange(height, device=device) + down).clamp(0, height - 1)
    columns = (torch.arange(width, device=device) + right).clamp(0, width - 1)
    rows += height * torch.arange(count, device=device)[:, None]
    lines = flat.reshape(-1, 3 * width).index_select(0, rows.flatten()).view(count, height, -1)
    bytes_ = (3 * columns[..., None] + torch.arange(3, device=device)).view(count, 1, -1)
    return lines.gather(2, bytes_.expand(-1, height, -1)).view(frames.shape)
