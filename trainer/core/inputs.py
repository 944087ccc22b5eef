"""What a reward model or a policy sees of an observation: some of its columns, and the frames of some cameras."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_cards.base.errors import PrefkitError
from data_cards.format.records import Episode, Floats
from data_cards.store.reader import Dataset
from trainer.core.columns import ModelFields
from trainer.core.frames import FrameLayout
from trainer.core.pretrained import episode_features, frame_features, require_encoder
from trainer.core.steps import Steps


class InputFields(ModelFields):
    observation_columns: list[int] | None = None
    """The columns of an observation that the model sees, where that is not all of them."""
    cameras: list[str] | None = None
    """Those whose frames it sees. ``None`` is a dataset's first."""
    frame_size: tuple[int, int] | None = None
    """The height and width of a frame with all cameras side by side, where the model sees pixels."""
    view_sizes: list[tuple[int, int]] | None = None
    """Those to which each camera's frames are scaled. ``None`` in a run of 0.1.0."""
    image_encoder: str | None = None
    """The frozen model that turns its frames into ``image_features`` further columns of an observation."""
    image_encoder_digest: str | None = None
    image_features: int = 0

    @property
    def sees_frames(self) -> bool:
        return bool(self.frame_size or self.image_encoder)

    @property
    def views(self) -> tuple[str | None, ...]:
        return tuple(self.cameras or [None])

    @property
    def layout(self) -> FrameLayout | None:
        return self.frame_size and FrameLayout(self.views, self.frame_size, tuple(self.view_sizes or ()))

    @property
    def columns(self) -> list[int]:
        every = list(range(len(self.observation_fields)))
        return every if self.observation_columns is None else self.observation_columns

    def video_configs(self, dataset: Dataset) -> list[str]:
        """The dataset's folders of the videos that it sees."""
        return [dataset.manifest.camera_configs().get(name or "", "videos") for name in self.views if self.sees_frames]

    def stored_features(
        self, dataset: Dataset, split: str, steps: Steps, device: torch.device | str
    ) -> list[Callable[[Episode], Floats]]:
        """For each camera, what gives the pretrained encoder's features of an episode."""
        if not (encoder := self.image_encoder):
            return []
        require_encoder(encoder, self.image_encoder_digest)
        return [episode_features(dataset, split, steps, encoder, camera, device) for camera in self.views]

    def observed(self, observations: Tensor, frames: Any, feature_stride: int = 1) -> dict[str, Tensor]:
        """A user's ``state`` and ``features`` or ``frames``, checked. Features are of every ``feature_stride``-th."""
        steps, width, columns = observations.shape[:-1], len(self.observation_fields), self.columns
        if observations.shape[-1:] == (width,) or (observations.ndim and not columns):
            observations = observations[..., columns]
        elif observations.shape[-1:] != (len(columns),):
            fewer = f", or the {len(columns)} of those columns that it reads" if len(columns) < width else ""
            raise PrefkitError(f"This model takes observations (..., {width}){fewer}, not {tuple(observations.shape)}.")
        named = {"state": observations}
        if self.image_encoder:
            require_encoder(self.image_encoder, self.image_encoder_digest)
            taken = [view.reshape(-1, *view.shape[-3:])[::feature_stride].cpu() for view in self._views(frames, steps)]
            features = torch.tensor(np.hstack([frame_features(view.numpy(), self.image_encoder) for view in taken]))
            held = features[torch.arange(steps.numel()) // feature_stride]
            named["features"] = held.view(*steps, -1).to(observations)
        if layout := self.layout:
            named["frames"] = layout.frames(self._views(frames, steps)).to(observations.device)
        return named

    def _views(self, frames: Any, steps: torch.Size) -> list[Tensor]:
        named = frames if isinstance(frames, Mapping) else {self.views[0]: frames}
        given = [view for camera in self.views if (view := named.get(camera)) is not None]
        views = [view if isinstance(view, Tensor) else torch.from_numpy(np.array(view)) for view in given]
        if len(views) < len(self.views) or any(
            view.dtype != torch.uint8 or view.shape[:-3] != steps or view.shape[-3:][2:] != (3,) for view in views
        ):
            shape = ", ".join(map(str, (*steps, "H", "W", 3)))
            each = f", in a dict with the keys {', '.join(self.cameras)}" if self.cameras else ""
            raise PrefkitError(f"This model sees pixels. Give it frames= as uint8 of shape ({shape}){each}.")
        return views
