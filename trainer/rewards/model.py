"""The reward model: r = φ · θ, with φ a sum of learned step embeddings and θ the task's sentence."""

import copy
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.settings import task_name
from data_cards.format.records import Episode, Floats, Query
from data_cards.store.reader import Dataset
from trainer.core.columns import IGNORED
from trainer.core.frames import Frames, checked_views, framed, framed_rows
from trainer.core.pretrained import STRIDE, appended, check_readable, embed_sentences, frame_features, require_encoder
from trainer.core.steps import Steps, evened, filled, segment_sums
from trainer.rewards.network import FRAME_CHUNK, Encoder, RewardSpec, TensorViews, rows_of, step_inputs
from trainer.rewards.reasons import Reader, Reading
from trainer.rewards.settings import PREFER_WEIGHT, first_video
from trainer.runs.folder import open_run, read_weights

_SCORED_STEPS, _PROBES = 16_384, 4096
_PROBE_SPREAD = 1.5
"""In the training data's spreads. At 1, random inputs fell short of the best and worst rewards of real steps."""
_Scorer = Callable[[Tensor, Tensor | None], Tensor]
Views = NDArray[np.uint8] | Mapping[Any, NDArray[np.uint8]]
"""An episode's frames; or for a model of several cameras, each one's by name."""


class RewardModel(nn.Module):
    """A trained reward. Call it on batches of tensors, or give :meth:`rewards` an episode's arrays.

    No prediction reads the reason of the pair that it is about, which knows the label.
    """

    task_embeddings: Tensor

    def __init__(self, spec: RewardSpec) -> None:
        super().__init__()
        self.spec = spec
        self.encoders = nn.ModuleList(Encoder(spec.of(task)) for task in spec.separate_tasks or [""])
        self.register_buffer("task_embeddings", torch.zeros(len(spec.instructions), spec.embedding_size))
        self._embedded: dict[str, Tensor] = {}
        self._steering: tuple[float, Tensor] | None = None
        """The weight of the task's direction, and what is added to it."""

    def forward(
        self,
        observations: Tensor,
        actions: Tensor | None,
        task: str | Sequence[str],
        *,
        instruction: str | None = None,
        frames: TensorViews | None = None,
    ) -> Tensor:
        """(...) the reward of each action (..., A) in its observation (..., D), both in the dataset's units.

        It is on the model's device, and differentiable in observations, continuous actions and weights. A difference
        between two sums of it is the logit of a preference. ``task`` is one name, or one for each row of the first
        axis. Observations may lack the columns that the model does not read, as those of a ``PairDataset`` do.

        A pixel model needs uint8 ``frames`` (..., H, W, 3), in a dict by camera if it has several. A pretrained image
        encoder is run on each of them, and not on every fourth as in :meth:`rewards`.
        """
        observations = torch.as_tensor(observations).to(self.task_embeddings)
        actions = None if actions is None else torch.as_tensor(actions)
        if isinstance(task, str):
            inputs, seen = step_inputs(self.spec_for(task), observations, actions, frames)
            steps = inputs.shape[:-1]
            seen = None if seen is None else seen.reshape(steps.numel(), *seen.shape[-3:])
            return self._steps(inputs.reshape(steps.numel(), inputs.shape[-1]), seen, task, instruction).view(steps)
        given = [observations, actions, *(frames.values() if isinstance(frames, Mapping) else [frames])]
        if observations.ndim < 2 or any(each is not None and each.shape[:1] != (len(task),) for each in given):
            shapes = ", ".join(str(tuple(each.shape)) for each in given if each is not None)
            raise PrefkitError(f"There are {len(task)} tasks for {shapes}. Name one task, or one for each row.")
        rewards = observations.new_zeros(observations.shape[:-1])
        for name in dict.fromkeys(task):
            rows = [row for row, each in enumerate(task) if each == name]
            taken, views = None if actions is None else actions[rows], rows_of(frames, rows)
            rewards[rows] = self.forward(observations[rows], taken, name, instruction=instruction, frames=views)
        return rewards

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

    def _plain(self) -> Self:
        plain = copy.copy(self)
        plain._steering = None
        return plain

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

    def reason_parts(
        self, episode: Episode, instruction: str, frames: Views | None, keys: Sequence[str]
    ) -> tuple[Floats, dict[str, Floats]]:
        """An episode's rewards (T,), and r∥ = q (ψ·θ)/|ψ|² for each of the reasons ``keys``."""
        seen = self._prepared(episode.observations, episode.actions, episode.task, frames)
        return self._parts(seen, episode.task, instruction, keys)

    def _parts(
        self, seen: tuple[Tensor, Tensor | None], task: str, instruction: str, keys: Sequence[str]
    ) -> tuple[Floats, dict[str, Floats]]:
        spec, parts, given = self.spec, {}, (*seen, task, instruction)
        for key in keys:
            psi = embed_sentences((spec.reasons or {})[key].sentences, spec.language_model).mean(0)
            theta = self._direction(self._spelled(task), instruction)
            parts[key] = self.along(psi * (psi @ theta) / (psi @ psi))._rewards(*given).numpy()
        return self._rewards(*given).numpy(), parts

    def covers(self, task: str) -> bool:
        """Whether the model can score ``task``. Single-task BT knows only those it was trained on."""
        return self.spec.separate_tasks is None or task in self.spec.separate_tasks

    def spec_for(self, task: str) -> RewardSpec:
        return self.spec.of(self._spelled(task))

    def counts_length(self, task: str) -> bool:
        """Whether the task's labels compared sums of unequal length, and not means."""
        return self._spelled(task) in self.spec.counted_tasks

    def ending_worths(self, task: str) -> dict[str, float]:
        """What each step after an ending is worth without steering, for the kinds that the training data spoke of.

        The kinds are ``success``, ``failure`` and ``unflagged``.
        """
        if self.spec.ending_worths is None:
            return {"unflagged": 0} if self.counts_length(task) else {}
        return self.spec.ending_worths.get(self._spelled(task), {})

    def _probed(self, task: str, instruction: str | None) -> tuple[Floats, Floats]:
        """The task's own rewards and this model's, of random inputs around those of the training data."""
        plain, scaling = self._plain(), self._encoder(task).body.standardize
        noise = _PROBE_SPREAD * torch.randn(_PROBES, len(scaling.mean), generator=torch.Generator().manual_seed(0))
        inputs = scaling.mean.cpu() + noise * scaling.scale.where(scaling.scale < IGNORED, 0).cpu()
        own = None if self._spelled(task) in self.spec.instructions else instruction
        return plain._rewards(inputs, None, task, own).numpy(), self._rewards(inputs, None, task, instruction).numpy()

    def rewards(
        self,
        observations: Floats,
        actions: Floats | None,
        task: str,
        *,
        instruction: str | None = None,
        frames: Views | None = None,
    ) -> Floats:
        """(T,) the reward of each action (T, A) in its observation (T or T + 1, D).

        A task that the training data did not name needs its ``instruction``. A pixel model needs the uint8
        ``frames`` (T or T + 1, H, W, 3) of the observations, which it scales to its own size. ``actions`` may be
        ``None`` if the model sees none.
        """
        return self._rewards(*self._prepared(observations, actions, task, frames), task, instruction).numpy()

    def _prepared(
        self, observations: Floats, actions: Floats | None, task: str, frames: Views | None
    ) -> tuple[Tensor, Tensor | None]:
        spec, observations = self.spec_for(task), np.asarray(observations)
        widths = len(spec.observation_fields), len(spec.action_fields)
        unseen = actions is None and not spec.sees_actions
        actions = np.zeros((len(observations), widths[1])) if unseen else np.asarray(actions)
        if spec.discrete_actions and actions.ndim == 1:
            actions = actions[:, None]
        if (observations.shape[1:], actions.shape[1:]) != ((widths[0],), (widths[1],)) or not (
            0 <= len(observations) - len(actions) <= 1
        ):
            raise PrefkitError(
                f"This reward model takes observations (T, {widths[0]}) and actions (T, {widths[1]}), "
                f"not {observations.shape} and {actions.shape}."
            )
        steps = len(actions)
        views = checked_views(frames, spec.views, steps) if spec.sees_frames else []
        if spec.image_encoder:
            require_encoder(spec.image_encoder, spec.image_encoder_digest)
            observations = appended(
                observations, [frame_features(each[::STRIDE], spec.image_encoder) for each in views]
            )
        inputs = spec.select(*(torch.tensor(x[:steps], dtype=torch.float32) for x in (observations, actions)))
        if spec.frame_size is None:
            return inputs, None
        by_step = ([torch.from_numpy(view[[step]]) for view in views] for step in range(steps))
        seen = (framed(each, spec.frame_size, spec.view_sizes) for each in by_step)
        return inputs, filled(torch.empty(steps, *spec.frame_size, 3, dtype=torch.uint8), seen)

    def step_rewards(
        self, dataset: Dataset, task: str, *, split: str = "train", episodes: Collection[str] | None = None
    ) -> dict[str, Floats]:
        """The rewards (T,) of each episode of a task by id, or of those whose ids are in ``episodes``."""
        steps, inputs, frames, score = self._read(dataset, split, task, episodes)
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

        Unless the model ``counts_length``, a longer segment is scaled down to the pair's mean length, and a shorter up.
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
                distinct, places = torch.unique(rows, return_inverse=True)  # In order, so few videos are decoded twice.
                blocks = (score(inputs[block], frames[block]) for block in distinct.split(FRAME_CHUNK))
                totals = (filled(inputs.new_empty(len(distinct)), blocks)[places] * weights).sum(-1)
            if not self.counts_length(task):
                totals = totals * evened(lengths)
            logits[chosen] = (totals[:, 0] - totals[:, 1]).numpy()
        return logits

    def check_inputs(self, dataset: Dataset, task: str) -> None:
        """Refuse data whose observations or actions are not the ones that the model was trained on."""
        info, spec = dataset.manifest.tasks[task], self.spec.of(task)
        for kind, ours, theirs, is_read in (
            ("observations", spec.observation_fields, info.observation_fields, bool(spec.columns)),
            ("actions", spec.action_fields, info.action_fields, spec.sees_actions),
        ):
            if is_read and ours != theirs:
                raise PrefkitError(
                    f"The reward model reads {kind} of {len(ours)} fields ({', '.join(ours[:3])}, ...), and {task} in "
                    f"{dataset.root} has {len(theirs)} ({', '.join(theirs[:3])}, ...). "
                    "Use a model that was trained on data from the same simulator."
                )
        if spec.sees_actions and spec.action_sizes not in (None, dataset.manifest.facts.action_sizes):
            raise PrefkitError(
                f"The reward model takes {spec.discrete_actions} discrete actions, unlike {dataset.root}."
            )
        for camera in spec.views if spec.sees_frames else ():
            first_video(dataset, camera)

    def _read(
        self, dataset: Dataset, split: str, task: str, only: Collection[str] | None = None
    ) -> tuple[Steps, Tensor, Frames | None, _Scorer]:
        """A task's steps, their inputs and frames, and a function that gives the rewards of any of them."""
        self.check_inputs(dataset, task)
        spec = self.spec.of(task)
        steps = Steps(spec.episodes(dataset, split, [task], only=only), torch.device("cpu"))
        size, instruction = self.spec.frame_size, dataset.manifest.tasks[task].instruction
        frames = None if size is None else Frames(dataset, split, steps, size, 0, spec.views, spec.view_sizes)
        return steps, spec.inputs(steps), frames, lambda x, seen: self._rewards(x, seen, task, instruction)

    @torch.no_grad()
    def _rewards(self, inputs: Tensor, frames: Tensor | None, task: str, instruction: str | None) -> Tensor:
        size = _SCORED_STEPS if frames is None else FRAME_CHUNK
        spans = (slice(first, first + size) for first in range(0, max(len(inputs), 1), size))
        blocks = (self._steps(inputs[s], None if frames is None else frames[s], task, instruction) for s in spans)
        return filled(inputs.new_empty(len(inputs), device="cpu"), (block.cpu() for block in blocks))

    def _steps(self, inputs: Tensor, frames: Tensor | None, task: str, instruction: str | None) -> Tensor:
        task = self._spelled(task)
        encoder, direction = self._encoder(task), self._direction(task, instruction)
        offset = self.spec.offsets.get(task, 0)
        if self._steering:
            weight, added = self._steering
            direction, offset = weight * direction + added.to(direction), weight * offset
        return encoder.step_rewards(inputs.to(direction), direction, frames) + offset

    def _encoder(self, task: str) -> Encoder:
        task, separate = self._spelled(task), self.spec.separate_tasks
        if separate and task not in separate:
            raise PrefkitError(f"This bt run has models for {', '.join(separate)} only. For {task}, train bt-multi.")
        return self.encoders[separate.index(task) if separate else 0]  # type: ignore[return-value]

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
        return self._embedded[sentence].to(self.task_embeddings)


def load_reward(run: str | os.PathLike[str]) -> RewardModel:
    """The reward model in a run's folder, on the CPU. ``.to(device)`` moves it, as any module."""
    finished = open_run(run, "reward")
    with torch.random.fork_rng(devices=[]):
        model = RewardModel(RewardSpec(**finished.config["model"]))
    model.load_state_dict({name: torch.from_numpy(array) for name, array in read_weights(finished).items()})
    return model.eval()
