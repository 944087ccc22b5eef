"""Layers that reward models and policies share."""

import itertools
import math
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear

from trainer.core.columns import KNOWN_UNITS_FLOOR, input_limit, unit_free_scaling
from trainer.core.devices import has_fast_bfloat16
from trainer.core.steps import joined

_BFLOAT16_ROWS = 1024
_CHUNK = 16_384


class Standardize(nn.Module):
    """Shifts and scales each input by the training data's mean and spread, as :mod:`trainer.core.columns` explains."""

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
