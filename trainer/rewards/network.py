"""What a reward model sees of a step, and the network that embeds it."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from data_cards.base.errors import PrefkitError
from data_cards.format.records import Episode, Floats
from data_cards.store.reader import Dataset
from data_cards.store.scratch import held_episodes
from trainer.core.inputs import Frames, InputFields, Inputs
from trainer.core.networks import FRAME_FEATURES, MLP, FrameEncoder, Standardize
from trainer.core.steps import Steps, one_hot_actions, step_array

CACHED_STEPS = 2048
"""A processor is quicker on blocks of steps whose activations stay in its cache."""
_STEP_SCALE = 1 / 16
"""Keeps the first sums over a segment near the range where the Bradley-Terry loss has a slope."""
_CUE_COPIES = 10
"""One column among dozens is learned last, by when a few episodes have been memorised. Copies make it count."""
_MEAN_STEP = 3**0.5
"""That of the numbers of an episode's steps, in units of their spread."""
Named = Mapping[str, Tensor]
"""Those that a model sees of ``state``, a pretrained encoder's ``features``, ``actions``, the ``context`` of
those three, and uint8 ``frames``."""


class KnownReason(BaseModel):
    """The training sentences that share a ``reason_key``, or an aspect. One that has neither stands alone."""

    sentences: list[str]
    signs: list[int] = Field(default_factory=list)
    """For an aspect: whether each sentence says that the winner had more of it, or less."""
    winners: list[str] = Field(default_factory=list)
    """For an aspect: the side that won wherever each was given, which tells whom "B is late" is about."""
    spread: float = 1.0
    """That of its score between the sides of training pairs, over that of the task's reward."""


class RewardSpec(InputFields):
    """What it takes to rebuild a model from its weights."""

    hidden_size: int
    language_model: str
    """Empty where each task has an encoder of its own, and one fixed vector stands for every sentence."""
    embedding_size: int
    instructions: dict[str, str]
    """Each task whose sentence is stored with the weights, held-out ones included."""
    separate_tasks: list[str] | None = None
    """The tasks, in order, where each has an encoder of its own."""
    sees_actions: bool = True
    pooling: str = "max"
    readout: str = "task"
    """With ``reasons``, the stored direction of each task is that of its training reasons, and not of its sentence."""
    reasons: dict[str, KnownReason] | None = None
    """Those that it was trained on, by key. ``None`` in a run that is too old to say."""
    loss_read_reasons: bool = False
    """False also where they served the readout alone."""
    reasons_shuffled: bool = False
    by_aspect: bool = False
    """Whether its labels were answers by aspect, which leave it without a reward for the task."""
    context: int = 0
    """The model also sees how each input but ``frames`` has changed over so many steps, and the step's number."""
    bounded: bool = False
    """Whether a step's reward is the sigmoid of φ · θ, and a segment's odds of winning are the ratio of the sums."""
    temperatures: dict[str, float] = Field(default_factory=dict)
    """What a task's logits are divided by, so that they are calibrated. The key is empty where tasks share one."""
    counted_tasks: list[str] = Field(default_factory=list)
    """Those whose labels compared sums over unequal lengths."""
    offsets: dict[str, float] = Field(default_factory=dict)
    """What is added to a task's reward, so that its one kind of ending is worth 0."""
    ending_worths: dict[str, dict[str, float]] | None = None
    """By task and kind, with the offset: see :mod:`trainer.rewards.endings`. ``None`` in a run of 0.1.0."""

    @property
    def input_fields(self) -> dict[str, list[str]]:
        """The columns of each input that the model sees, other than ``frames``."""
        parts = zip(self.action_fields, self.action_sizes or (), strict=False)
        actions = [f"{name} {n}" for name, size in parts for n in range(size)] or self.action_fields
        fields = {
            "state": [self.observation_fields[column] for column in self.columns],
            "features": ["image features"] * self.image_features,
            "actions": actions if self.sees_actions else [],
        }
        if self.context:
            fields["context"] = [*(f"the change of {name}" for columns in fields.values() for name in columns), "step"]
        return {name: columns for name, columns in fields.items() if columns}

    def temperature(self, task: str) -> float:
        return self.temperatures.get(task if self.separate_tasks else "", 1)

    def _context(self, numbers: Tensor) -> Tensor:
        """(..., T, I + 1) each step less the one ``context`` steps before it, or the first; and then its number."""
        if numbers.ndim < 2:
            raise PrefkitError("This reward model sees how its inputs change, so give it an episode's steps in order.")
        steps = torch.arange(numbers.shape[-2], device=numbers.device)
        changes = numbers - numbers[..., (steps - self.context).clamp(min=0), :]
        return torch.cat([changes, steps.expand(numbers.shape[:-1])[..., None]], -1)

    def read(
        self,
        dataset: Dataset,
        split: str,
        tasks: Collection[str],
        only: Collection[str] | None = None,
        device: torch.device | str = "cpu",
    ) -> Inputs:
        """Those of all episodes of ``tasks``, or ``only`` these ids, on the host. ``device`` encodes any features."""
        stored = dataset.iter_episodes(split, tasks=tasks, arrays=["observations"] if self.columns else [])
        steps = Steps(held_episodes(e for e in stored if only is None or e.episode_id in only), torch.device("cpu"))
        frames = Frames(dataset, split, steps, self.layout) if self.layout else None
        return self.inputs(steps, frames, self.stored_features(dataset, split, steps, device))

    def inputs(
        self, steps: Steps, frames: Frames | Tensor | None = None, features: Sequence[Callable[[Episode], Floats]] = ()
    ) -> Inputs:
        columns = self.columns

        def numbers(episode: Episode) -> Floats:
            state = [step_array(episode, "observations")[:, columns]] if columns else []
            actions = self._encoded(torch.tensor(step_array(episode, "actions"))).numpy()
            now = np.hstack([*state, *(camera(episode) for camera in features), actions])
            return np.hstack([now, self._context(torch.from_numpy(now)).numpy()]) if self.context else now

        return Inputs(steps, steps.column("inputs", numbers), self.widths, frames)

    @property
    def widths(self) -> dict[str, int]:
        return {name: len(fields) for name, fields in self.input_fields.items()}

    def named(self, observations: Tensor, actions: Tensor | None, frames: Any, feature_stride: int = 1) -> Named:
        """A user's steps, checked, with their gradients. Features are of every ``feature_stride``-th frame."""
        steps, seen = observations.shape[:-1], self.observed(observations, frames, feature_stride)
        named = {name: values for name, values in seen.items() if name in self.widths}
        if self.sees_actions:
            wanted, given = (*steps, len(self.action_fields)), None if actions is None else tuple(actions.shape)
            if actions is None or not (given == wanted or (given == steps and isinstance(self.discrete_actions, int))):
                raise PrefkitError(f"This reward model takes an action for each observation, as {wanted}, not {given}.")
            named["actions"] = self._encoded(actions.reshape(wanted)).to(observations)
        if self.context:
            named["context"] = self._context(torch.cat(list(named.values()), -1))
        return named | ({"frames": seen["frames"]} if self.frame_size else {})

    def _encoded(self, actions: Tensor) -> Tensor:
        if not self.sees_actions:
            return actions[..., :0]
        return one_hot_actions(actions, self.action_sizes) if self.action_sizes else actions


class RewardNetwork(nn.Module):
    """φ. A subclass is made from a :class:`RewardSpec`, and has these two members and a ``forward``.

    That takes named inputs (..., T, width), and gives features (..., T, F). The T steps are of one episode, in order:
    all of it in scoring, and in training those of a segment that ``--segment-samples`` takes, padded at the end.
    """

    standardize: Standardize
    """For the inputs but ``frames``, side by side. Training fits it."""
    head: nn.Linear
    """From features to the sentences' space, with no bias. Since it is linear, steps are pooled before it."""

    def segments(self, inputs: Named, weights: Tensor) -> Tensor:
        """(B, 2, E) from the inputs (B, 2, T, ...) of each step, and its weight (B, 2, T) in the sum."""
        pairs = len(weights)
        if weights.is_cpu and "frames" not in inputs:
            pairs = max(CACHED_STEPS // math.prod(weights.shape[1:]), 1)
        pooled = []
        for block in (slice(first, first + pairs) for first in range(0, len(weights), pairs)):
            features = self({name: values[block] for name, values in inputs.items()})
            pooled.append((weights[block, :, None] @ features).squeeze(-2) * _STEP_SCALE)
        return self.head(torch.cat(pooled))

    def bounded_scores(self, features: Tensor, weights: Tensor, directions: Tensor) -> Tensor:
        """(B, 2) the log of each segment's sum of bounded rewards, along its pair's one of ``directions`` (B, E)."""
        steps = (features * (directions @ self.head.weight * _STEP_SCALE)[:, None, None]).sum(-1)
        return (logsigmoid(steps) + weights.log()).logsumexp(-1)

    def rewards(self, inputs: Named, direction: Tensor) -> Tensor:
        """(..., T) each step's φ · ``direction``."""
        return self(inputs) @ (direction @ self.head.weight * _STEP_SCALE)


class StepNetwork(RewardNetwork):
    """An MLP of each step alone. A frame's features are normalised already, so its scaling leaves them as they are."""

    def __init__(self, spec: RewardSpec) -> None:
        super().__init__()
        width = sum(spec.widths.values()) + (FRAME_FEATURES if spec.frame_size else 0)
        self._numbers = sum(spec.widths.values())
        width += 2 * _CUE_COPIES if spec.context else 0
        self.body = MLP(width, [spec.hidden_size] * 2, None, unit_free=spec.unit_free)
        self.head = nn.Linear(spec.hidden_size, spec.embedding_size, bias=False)
        self.eye = FrameEncoder(spec.frame_size, spec.pooling) if spec.frame_size else nn.Identity()

    @property
    def standardize(self) -> Standardize:  # type: ignore[override]
        return self.body.standardize

    def forward(self, inputs: Named) -> Tensor:
        columns = [self.eye(x) if name == "frames" else x for name, x in inputs.items()]
        if "context" in inputs:
            columns.append(self._cues(inputs["context"]).repeat_interleave(_CUE_COPIES, -1))
        return self.body(torch.cat(columns, -1))

    def _cues(self, context: Tensor) -> Tensor:
        """(..., 2) the log of how much is moving, and how late it is. Both are near 0 for a usual step."""
        scaled = context / self.standardize.scale[self._numbers - context.shape[-1] : self._numbers]
        return torch.stack([(scaled[..., :-1].abs().mean(-1) + 0.01).log() + 1, scaled[..., -1] - _MEAN_STEP], -1)
