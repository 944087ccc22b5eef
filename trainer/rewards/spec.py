"""What a reward model sees of a step, and all else that it takes to rebuild one."""

from collections.abc import Collection

import torch
from pydantic import Field
from torch import Tensor

from data_cards.format.records import Episode
from data_cards.store.reader import Dataset
from data_cards.store.scratch import held_episodes
from trainer.core.fields import ModelFields
from trainer.core.steps import Steps, one_hot_actions
from trainer.rewards.features import require_encoder, with_features
from trainer.rewards.reading import KnownReason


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
