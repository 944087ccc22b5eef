"""What a reward model sees of a step, and all else that it takes to rebuild one."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from data_cards.base.errors import PrefkitError
from data_cards.format.records import Episode
from data_cards.store.reader import Dataset
from data_cards.store.scratch import held_episodes
from trainer.core.columns import ModelFields
from trainer.core.frames import framed
from trainer.core.networks import FEATURES, MLP, FrameEncoder
from trainer.core.pretrained import frame_features, require_encoder, with_features
from trainer.core.steps import Steps, one_hot_actions
from trainer.rewards.reasons import KnownReason


class RewardSpec(ModelFields):
    """What it takes to rebuild a model from its weights."""

    hidden_size: int
    language_model: str
    embedding_size: int
    instructions: dict[str, str]
    """Each task whose sentence is stored with the weights, held-out ones included."""
    separate_tasks: list[str] | None = None
    """The tasks, in order, where each has an encoder of its own."""
    observation_columns: list[int] | None = None
    """The columns of an observation that the model sees, where that is not all of them."""
    sees_actions: bool = True
    frame_size: tuple[int, int] | None = None
    """The height and width of a frame with all cameras side by side, where the model sees pixels."""
    view_sizes: list[tuple[int, int]] | None = None
    """Those to which each camera's frames are scaled. ``None`` in a run of 0.1.0."""
    pooling: str = "max"
    readout: str = "task"
    """With ``reasons``, the stored direction of each task is that of its training reasons, and not of its sentence."""
    reasons: dict[str, KnownReason] | None = None
    """Those that it was trained on, by key. ``None`` in a run that is too old to say."""
    loss_read_reasons: bool = False
    """False also where they served the readout alone."""
    reasons_shuffled: bool = False
    cameras: list[str] | None = None
    """Those whose frames it sees. ``None`` is a dataset's first."""
    image_encoder: str | None = None
    """The frozen model that turns its frames into ``image_features`` further columns of an observation."""
    image_encoder_digest: str | None = None
    image_features: int = 0
    counted_tasks: list[str] = Field(default_factory=list)
    """Those whose labels compared sums over unequal lengths."""
    offsets: dict[str, float] = Field(default_factory=dict)
    """What is added to a task's reward, so that its one kind of ending is worth 0."""
    ending_worths: dict[str, dict[str, float]] | None = None
    """By task and kind, with the offset: see :mod:`trainer.rewards.endings`. ``None`` in a run of 0.1.0."""

    @property
    def sees_frames(self) -> bool:
        return bool(self.frame_size or self.image_encoder)

    @property
    def views(self) -> list[str | None]:
        return [*self.cameras] if self.cameras else [None]

    @property
    def columns(self) -> list[int]:
        width = len(self.observation_fields)
        own = range(width) if self.observation_columns is None else self.observation_columns
        return [*own, *range(width, width + self.image_features)]

    @property
    def input_names(self) -> list[str]:
        """One for each column of :meth:`inputs`."""
        observed = [*self.observation_fields, *["image features"] * self.image_features]
        parts = zip(self.action_fields, self.action_sizes or (), strict=False)
        actions = [f"{name} {n}" for name, size in parts for n in range(size)] or self.action_fields
        return [observed[column] for column in self.columns] + actions * self.sees_actions

    def episodes(
        self,
        dataset: Dataset,
        split: str,
        tasks: Collection[str],
        device: torch.device | str = "cpu",
        only: Collection[str] | None = None,
    ) -> list[Episode]:
        """With the arrays that the model reads: all of ``tasks``, or ``only`` those with these ids."""
        stored = dataset.iter_episodes(split, tasks=tasks, arrays=["observations"] if self.columns else [])
        episodes = held_episodes(episode for episode in stored if only is None or episode.episode_id in only)
        if self.image_encoder is None:
            return episodes
        require_encoder(self.image_encoder, self.image_encoder_digest)
        return with_features(dataset, split, episodes, self.image_encoder, self.views, device)

    def inputs(self, steps: Steps) -> Tensor:
        """(N, I) the numbers that the encoder sees of each step. I is 0 for pixels alone."""
        if not self.columns:
            return steps.computed(lambda actions: self.select(None, actions), "actions")
        return steps.computed(self.select, "observations", "actions")

    def select(self, observations: Tensor | None, actions: Tensor) -> Tensor:
        parts = [] if observations is None else [observations[:, self.columns]]
        if self.sees_actions and self.action_sizes:
            actions = one_hot_actions(actions, self.action_sizes)
        return torch.cat([*parts, actions if self.sees_actions else actions[:, :0]], dim=1)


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


TensorViews = Tensor | Mapping[Any, Tensor]
"""Frames; or for a model of several cameras, each one's by name."""


def step_inputs(
    spec: RewardSpec, observations: Tensor, actions: Tensor | None, frames: TensorViews | None
) -> tuple[Tensor, Tensor | None]:
    """The inputs (..., I) of steps, with their gradients, and the frames (..., H, W, 3) that the encoder sees."""
    steps, width = observations.shape[:-1], len(spec.observation_fields)
    columns = [column for column in spec.columns if column < width]
    if observations.shape[-1:] == (width,) or (observations.ndim and not columns):
        observations = observations[..., columns]
    elif observations.shape[-1:] != (len(columns),):
        fewer = f", or the {len(columns)} of those columns that it reads" * (len(columns) < width)
        raise PrefkitError(
            f"This reward model takes observations (..., {width}){fewer}, not {tuple(observations.shape)}."
        )
    parts, views = [observations], _views(spec, frames, steps) if spec.sees_frames else []
    if spec.image_encoder:
        require_encoder(spec.image_encoder, spec.image_encoder_digest)
        for view in views:
            features = frame_features(view.reshape(-1, *view.shape[-3:]).cpu().numpy(), spec.image_encoder)
            parts.append(torch.from_numpy(features).to(observations).view(*steps, -1))
    if spec.sees_actions:
        parts.append(_actions(spec, actions, steps).to(observations))
    return torch.cat(parts, -1), framed(views, spec.frame_size, spec.view_sizes) if spec.frame_size else None


def _actions(spec: RewardSpec, actions: Tensor | None, steps: Sequence[int]) -> Tensor:
    wanted, given = (*steps, len(spec.action_fields)), None if actions is None else tuple(actions.shape)
    if actions is None or given not in (wanted, wanted[:-1] if isinstance(spec.discrete_actions, int) else wanted):
        raise PrefkitError(f"This reward model takes an action for each observation, as {wanted}, not {given}.")
    return one_hot_actions(actions.reshape(wanted), spec.action_sizes) if spec.action_sizes else actions


def _views(spec: RewardSpec, frames: TensorViews | None, steps: Sequence[int]) -> list[Tensor]:
    named = frames if isinstance(frames, Mapping) else {spec.views[0]: frames}
    views = [torch.as_tensor(view) for camera in spec.views if (view := named.get(camera)) is not None]
    if len(views) < len(spec.views) or any(
        view.dtype != torch.uint8 or view.shape[:-3] != steps or view.shape[-3:][2:] != (3,) for view in views
    ):
        shape = ", ".join(map(str, (*steps, "H", "W", 3)))
        each = f", in a dict with the keys {', '.join(map(str, spec.views))}" * (len(spec.views) > 1)
        raise PrefkitError(f"This reward model sees pixels. Give it frames= as uint8 of shape ({shape}){each}.")
    return views


def rows_of(frames: TensorViews | None, rows: list[int]) -> TensorViews | None:
    if isinstance(frames, Mapping):
        return {camera: view[rows] for camera, view in frames.items()}
    return None if frames is None else frames[rows]
