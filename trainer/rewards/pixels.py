"""A convolutional encoder and random shifts, after DrQ-v2 (Yarats et al., 2022).

It departs in two ways. The first two layers stride further, so that it trains on a CPU in seconds. And by default the
last feature map is max-pooled instead of flattened, so that what is learned in one place holds in all.
"""

import math
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from trainer.core.devices import has_fast_bfloat16

FEATURES = 50
_CHANNELS = 32
_SHIFT = 4


class FrameEncoder(nn.Module):
    def __init__(self, size: tuple[int, int], pooling: str) -> None:
        super().__init__()
        self._flatten = pooling == "flatten"
        places = math.prod((side // 4 + 1) // 2 for side in size) if self._flatten else 1
        layers: list[nn.Module] = [nn.Conv2d(3, _CHANNELS, 4, stride=4), nn.ReLU(inplace=True)]
        for stride in (2, 1, 1):
            layers += [nn.Conv2d(_CHANNELS, _CHANNELS, 3, stride, padding=1), nn.ReLU(inplace=True)]
        self.convolutions = nn.Sequential(*layers)
        self.trunk = nn.Sequential(nn.Linear(_CHANNELS * places, FEATURES), nn.LayerNorm(FEATURES), nn.Tanh())

    def forward(self, frames: Tensor) -> Tensor:
        """(..., FEATURES) from uint8 frames (..., H, W, 3)."""
        # The permuted view is in channels-last order, which convolutions are fastest on.
        images = frames.flatten(0, -4).permute(0, 3, 1, 2).float().div_(255).sub_(0.5)
        halved = self.training and frames.is_cuda and has_fast_bfloat16(frames.device)
        with torch.autocast("cuda", torch.bfloat16) if halved else nullcontext():
            maps = self.convolutions(images)
        pooled = maps.flatten(1) if self._flatten else maps.amax(dim=(2, 3))
        return self.trunk(pooled.float()).unflatten(0, frames.shape[:-3])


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
