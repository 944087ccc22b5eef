"""The reward model: r = φ · θ, with φ a sum of learned step embeddings and θ the task's sentence."""

import copy
import math
import os
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.names import task_name
from data_cards.format.records import Floats, Query
from data_cards.store.reader import Dataset
from trainer.core.fields import ModelFields
from trainer.core.networks import MLP
from trainer.core.sentences import check_readable, embed_sentences
from trainer.core.steps import Steps, segment_sums
from trainer.rewards.frames import Frames, framed_rows
from trainer.rewards.inputs import frame_size
from trainer.rewards.pixels import FEATURES, FrameEncoder
from trainer.rewards.reading import KnownReason, Reader, Reading
from trainer.rewards.settings import PREFER_WEIGHT
from trainer.runs.folder import open_run, read_weights

_STEP_SCALE = 1 / 16
"""Keeps the first sums over a segment near the range where the Bradley-Terry loss has a slope."""
_CHUNK = 16_384
_CACHED_ROWS = 2048
"""A processor is quicker on blocks of steps whose activations stay in its cache."""
_FRAME_CHUNK = 128
_Scorer = Callable[[Tensor, Tensor | None], Tensor]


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
    """The height and width of a frame, where the model sees pixels."""
    pooling: str = "max"
    readout: str = "task"
    """With ``reasons``, the stored direction of each task is that of its training reasons, and not of its sentence."""
    reasons: dict[str, KnownReason] | None = None
    """Those that it was trained on, by key. ``None`` in a run that is too old to say."""
    loss_read_reasons: bool = False
    """False also where they served the readout alone."""
    reasons_shuffled: bool = False

    @property
    def columns(self) -> list[int]:
        every = range(len(self.observation_fields))
        return list(every) if self.observation_columns is None else self.observation_columns

    @property
    def arrays(self) -> list[str]:
        """The arrays of an episode that the model needs beside its actions."""
        return ["observations"] if self.columns else []

    def inputs(self, steps: Steps) -> Tensor:
        """(N, I) the numbers that the encoder sees of each step. I is 0 for pixels alone."""
        return self.select(steps.column("observations") if self.columns else None, steps.column("actions"))

    def select(self, observations: Tensor | None, actions: Tensor) -> Tensor:
        parts = [] if observations is None else [observations[:, self.columns]]
        return torch.cat([*parts, actions if self.sees_actions else actions[:, :0]], dim=1)


class Encoder(nn.Module):
    """φ. The last layer is linear, so steps are pooled before it."""

    def __init__(self, spec: RewardSpec) -> None:
        super().__init__()
        self.width = len(spec.columns) + spec.sees_actions * len(spec.action_fields)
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
        chunks = zip(inputs.split(_FRAME_CHUNK), frames.split(_FRAME_CHUNK), strict=True)
        return torch.cat([self._features(chunk, seen.to(chunk.device)) @ direction for chunk, seen in chunks])

    def _features(self, inputs: Tensor, frames: Tensor | None) -> Tensor:
        return self.body(inputs if self.eye is None else torch.cat([inputs, self.eye(frames)], dim=-1))


class RewardModel(nn.Module):
    """A trained reward. No prediction reads the reason of the pair that it is about, which knows the label."""

    task_embeddings: Tensor

    def __init__(self, spec: RewardSpec) -> None:
        super().__init__()
        self.spec = spec
        self.encoders = nn.ModuleList(Encoder(spec.of(task)) for task in spec.separate_tasks or [""])
        self.register_buffer("task_embeddings", torch.zeros(len(spec.instructions), spec.embedding_size))
        self._embedded: dict[str, Tensor] = {}
        self._steering: tuple[float, Tensor] | None = None
        """The weight of the task's direction, and what is added to it."""

    def by(self, sentence: str) -> Self:
        """This model, scoring what ``sentence`` says and not the task."""
        return self.along(self._understood(sentence).direction)

    def preferring(self, sentence: str, weight: float = PREFER_WEIGHT) -> Self:
        """This model, scoring the task plus what ``sentence`` says, at ``weight`` times the task's spread."""
        if not 0 < weight < math.inf:
            raise PrefkitError(f"The weight of a preference should be above 0, not {weight}.")
        reading = self._understood(sentence)
        return self.along(weight / (self.spec.reasons or {})[reading.key].spread * reading.direction, task_weight=1)

    def along(self, direction: Tensor, *, task_weight: float = 0) -> Self:
        """This model, scoring φ · ``direction`` plus a multiple of what it scores now."""
        steered, (weight, added) = copy.copy(self), self._steering or (1, 0)
        steered._steering = task_weight * weight, task_weight * added + direction
        return steered

    def _understood(self, sentence: str) -> Reading:
        if not (self.spec.reasons and self.spec.loss_read_reasons):
            cause = "is too old to hold a record of its reasons" if self.spec.reasons is None else "learned no reasons"
            raise PrefkitError(
                f"This reward model {cause}, so a sentence means nothing to it. "
                "Train rfp or recouple on labels that have reasons, as those of pref-gen annotate --teacher aspects do."
            )
        if not sentence.strip():
            raise PrefkitError("The sentence is empty. Say what is preferred, as a reason would.")
        reading = Reader(self.spec.reasons, self.spec.language_model)(sentence)
        notice(f"{sentence!r} is read as {self.spec.reasons[reading.key].sentences[0]!r}.")
        if self.spec.reasons_shuffled:
            notice(
                "warning: this model is a control that was trained on shuffled reasons, so that means nothing to it."
            )
        if reading.is_far:
            nearest = ", ".join(map(repr, reading.nearest))
            notice(f"warning: it is far from every training reason, so that may be wrong. The nearest are {nearest}.")
        return reading

    def covers(self, task: str) -> bool:
        """Whether the model can score ``task``. Single-task BT knows only those it was trained on."""
        return self.spec.separate_tasks is None or task in self.spec.separate_tasks

    def rewards(
        self,
        observations: Floats,
        actions: Floats,
        task: str,
        *,
        instruction: str | None = None,
        frames: NDArray[np.uint8] | None = None,
    ) -> Floats:
        """(T,) the reward of each action (T, A) in its observation (T or T + 1, D).

        A task that the training data did not name needs its ``instruction``. A pixel model needs the uint8
        ``frames`` (T or T + 1, H, W, 3) of the observations.
        """
        observations, actions = np.asarray(observations), np.asarray(actions)
        spec = self.spec.of(self._spelled(task))
        widths = len(spec.observation_fields), len(spec.action_fields)
        if (observations.shape[1:], actions.shape[1:]) != ((widths[0],), (widths[1],)) or not (
            0 <= len(observations) - len(actions) <= 1
        ):
            raise PrefkitError(
                f"This reward model takes observations (T, {widths[0]}) and actions (T, {widths[1]}), "
                f"not {observations.shape} and {actions.shape}."
            )
        steps = len(actions)
        inputs = spec.select(*(torch.tensor(x[:steps], dtype=torch.float32) for x in (observations, actions)))
        if self.spec.frame_size is None:
            return self._rewards(inputs, task, instruction).numpy()
        shape = (*self.spec.frame_size, 3)
        given = np.asarray(frames)
        if given.dtype != np.uint8 or given.shape not in ((steps, *shape), (steps + 1, *shape)):
            raise PrefkitError(f"This reward model sees pixels. Give it frames= as uint8 of shape {(steps, *shape)}.")
        return self._rewards(inputs, task, instruction, torch.from_numpy(given[:steps].copy())).numpy()

    def step_rewards(self, dataset: Dataset, task: str, *, split: str = "train") -> dict[str, Floats]:
        """The rewards (T,) of each episode of a task, by id."""
        steps, inputs, frames, score = self._read(dataset, split, task)
        spans = {episode: slice(rows.start, rows.stop) for episode, rows in steps.rows.items()}
        if frames is None:
            rewards = score(inputs, None)
            return {episode: rewards[span].numpy() for episode, span in spans.items()}
        return {
            episode.episode_id: score(inputs[spans[episode.episode_id]], frames.episode(index)).numpy()
            for index, episode in enumerate(steps.episodes)
        }

    def logits(self, dataset: Dataset, pairs: Sequence[Query], *, split: str = "train") -> Floats:
        """(N,) the predicted reward of each pair's segment a, minus that of b.

        A pixel model estimates each from every 8th frame, as it does in training.
        """
        logits = np.zeros(len(pairs))
        for task in dict.fromkeys(pair.task for pair in pairs):
            chosen = [index for index, pair in enumerate(pairs) if pair.task == task]
            steps, inputs, frames, score = self._read(dataset, split, task)
            starts, lengths = steps.segments([pairs[index] for index in chosen])
            if frames is None:
                totals = segment_sums(score(inputs, None), starts, lengths)
            else:
                rows, weights = framed_rows(starts, lengths, int(lengths.max()))
                blocks = rows.flatten().split(_FRAME_CHUNK)
                rewards = torch.cat([score(inputs[block], frames[block]) for block in blocks])
                totals = (rewards.view(rows.shape) * weights).sum(-1)
            logits[chosen] = (totals[:, 0] - totals[:, 1]).numpy()
        return logits

    def check_inputs(self, dataset: Dataset, task: str) -> None:
        """Refuse data whose observations or actions are not the ones that the model was trained on."""
        info, spec = dataset.manifest.tasks[task], self.spec.of(task)
        for kind, ours, theirs in (
            ("observations", spec.observation_fields, info.observation_fields),
            ("actions", spec.action_fields, info.action_fields),
        ):
            if ours != theirs:
                raise PrefkitError(
                    f"The reward model reads {kind} of {len(ours)} fields ({', '.join(ours[:3])}, ...), and {task} in "
                    f"{dataset.root} has {len(theirs)} ({', '.join(theirs[:3])}, ...). "
                    "Use a model that was trained on data from the same simulator."
                )
        if self.spec.frame_size not in (None, size := self.spec.frame_size and frame_size(dataset)):
            raise PrefkitError(
                f"The reward model sees frames of {self.spec.frame_size} pixels, and {dataset.root} has {size}. "
                "Use data with the same --image-size."
            )

    def _read(self, dataset: Dataset, split: str, task: str) -> tuple[Steps, Tensor, Frames | None, _Scorer]:
        """A task's steps, their inputs and frames, and a function that gives the rewards of any of them."""
        self.check_inputs(dataset, task)
        spec = self.spec.of(task)
        steps = Steps(dataset.episodes(split, tasks=[task], arrays=spec.arrays), torch.device("cpu"))
        size, instruction = self.spec.frame_size, dataset.manifest.tasks[task].instruction
        frames = None if size is None else Frames(dataset, split, steps, size, cache_bytes=0)
        return steps, spec.inputs(steps), frames, lambda x, seen: self._rewards(x, task, instruction, seen)

    @torch.no_grad()
    def _rewards(self, inputs: Tensor, task: str, instruction: str | None, frames: Tensor | None = None) -> Tensor:
        task, separate = self._spelled(task), self.spec.separate_tasks
        if separate and task not in separate:
            raise PrefkitError(f"This bt run has models for {', '.join(separate)} only. For {task}, train bt-multi.")
        encoder = self.encoders[separate.index(task) if separate else 0]
        direction = self._direction(task, instruction)
        if self._steering:
            direction = self._steering[0] * direction + self._steering[1].to(direction.device)
        return encoder.step_rewards(inputs.to(direction.device), direction, frames).cpu()  # type: ignore[operator]

    def _spelled(self, task: str) -> str:
        return task if task in self.spec.instructions else task_name(task)

    def _direction(self, task: str, instruction: str | None) -> Tensor:
        sentence = instruction or self.spec.instructions.get(task)
        if sentence is None:
            raise PrefkitError(
                f"The model knows {', '.join(self.spec.instructions)}. For {task}, give its instruction."
            )
        if sentence == self.spec.instructions.get(task):  # Tasks that share a sentence may not share their reasons.
            return self.task_embeddings[list(self.spec.instructions).index(task)]
        if sentence in (stored := list(self.spec.instructions.values())):
            return self.task_embeddings[stored.index(sentence)]
        if self.spec.readout == "reasons" and not (self._steering and self._steering[0] == 0):
            raise PrefkitError(
                f"This model scores a task along its training reasons, and it knows no task {sentence!r}. "
                "For a new task, train with --readout task."
            )
        if sentence not in self._embedded:
            check_readable([sentence], self.spec.language_model, tolerated=0)
            self._embedded[sentence] = embed_sentences([sentence], self.spec.language_model)[0]
        return self._embedded[sentence].to(self.task_embeddings.device)


def load_reward(run: str | os.PathLike[str]) -> RewardModel:
    """The reward model in a run's folder, on the CPU."""
    finished = open_run(run, "reward")
    with torch.random.fork_rng(devices=[]):
        model = RewardModel(RewardSpec(**finished.config["model"]))
    model.load_state_dict({name: torch.from_numpy(array) for name, array in read_weights(finished).items()})
    return model.eval()
