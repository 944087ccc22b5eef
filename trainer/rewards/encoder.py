"""φ: the embedding of a step, and its sum over a segment."""

import math

import torch
from torch import Tensor, nn

from trainer.core.networks import MLP
from trainer.rewards.pixels import FEATURES, FrameEncoder
from trainer.rewards.spec import RewardSpec

_STEP_SCALE = 1 / 16
"""Keeps the first sums over a segment near the range where the Bradley-Terry loss has a slope."""
_CHUNK = 16_384
_CACHED_ROWS = 2048
"""A processor is quicker on blocks of steps whose activations stay in its cache."""
FRAME_CHUNK = 128


class Encoder(nn.Module):
    """φ. The last layer is linear, so steps are pooled before it."""

    def __init__(self, spec: RewardSpec) -> None:
        super().__init__()
        self.width = len(spec.input_names)
        self.body = MLP(
            self.width + (FEATURES if spec.frame_size else 0), [spec.hidden_size] * 2, None, unit_free=spec.unit_free
        )
        self.head = nn.Linear(spec.hidden_size, spec.embedding_size, bias=False)
        self.eye = FrameEncoder(spec.frame_size, spec.pooling) if spec.frame_size else None

    def standardize(self, inputs: Tensor) -> None:
        """Fit the scaling of inputs (N, I). A frame's features are normalised already, and pass unchanged."""
        if self.width:
            self.body.standardize.fit(inputs)

    def forward(self, inputs: Tensor, weights: Tensor, frames: Tensor | None = None) -> Tensor:
        """(B, 2, E) from the inputs (B, 2, T, I) of each step, its weight (B, 1 or 2, T) in the sum, and frame."""
        pairs = max(_CACHED_ROWS // math.prod(inputs.shape[1:-1]), 1)
        if frames is None and inputs.is_cpu and len(inputs) > pairs:
            blocks = zip(inputs.split(pairs), weights.split(pairs), strict=True)
            return self.head(torch.cat([self._pooled(block, shares, None) for block, shares in blocks]))
        return self.head(self._pooled(inputs, weights, frames))

    def _pooled(self, inputs: Tensor, weights: Tensor, frames: Tensor | None) -> Tensor:
        return (weights[..., None, :] @ self._features(inputs, frames)).squeeze(-2) * _STEP_SCALE

    def step_rewards(self, inputs: Tensor, task: Tensor, frames: Tensor | None = None) -> Tensor:
        """(T,) from inputs (T, I), θ and frames (T, H, W, 3)."""
        direction = task @ self.head.weight * _STEP_SCALE
        if frames is None:
            return torch.cat([self.body(chunk) @ direction for chunk in inputs.split(_CHUNK)])
        chunks = zip(inputs.split(FRAME_CHUNK), frames.split(FRAME_CHUNK), strict=True)
        return torch.cat([self._features(chunk, seen.to(chunk.device)) @ direction for chunk, seen in chunks])

    def _features(self, inputs: Tensor, frames: Tensor | None) -> Tensor:
        return self.body(inputs if self.eye is None else torch.cat([inputs, self.eye(frames)], dim=-1))
