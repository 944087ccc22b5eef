"""A user's batch of steps, checked and turned into what a reward model's encoder reads."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from data_cards.base.errors import PrefkitError
from trainer.core.steps import one_hot_actions
from trainer.rewards.features import frame_features, require_encoder
from trainer.rewards.frames import framed
from trainer.rewards.spec import RewardSpec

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
