"""The reward model: r = φ · θ, with φ a sum of learned step embeddings and θ the task's sentence."""

import copy
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.settings import task_name
from data_cards.base.threads import in_threads
from data_cards.format.records import Episode, Floats, Query
from data_cards.store.reader import Dataset
from trainer.core.inputs import Inputs
from trainer.core.networks import FRAME_CHUNK
from trainer.core.pretrained import STRIDE, check_readable, embed_sentences
from trainer.core.steps import Segments
from trainer.rewards.network import CACHED_STEPS, Named, RewardNetwork, RewardSpec, StepNetwork
from trainer.rewards.plan import first_video
from trainer.rewards.reasons import asked_for, direction_of
from trainer.rewards.settings import PREFER_WEIGHT
from trainer.runs.folder import open_run, read_weights

_UNSTEERED = 1.0, torch.zeros(())
TensorViews = Tensor | Mapping[Any, Tensor]
Views = NDArray[np.uint8] | Mapping[Any, NDArray[np.uint8]]
"""An episode's frames; or for a model of several cameras, each one's by name."""


class RewardModel(nn.Module):
    """A trained reward. Call it on batches of tensors, or give :meth:`rewards` an episode's arrays.

    No prediction reads the reason of the pair that it is about, which knows the label.
    """

    task_embeddings: Tensor

    def __init__(self, spec: RewardSpec, network: Callable[[RewardSpec], RewardNetwork] = StepNetwork) -> None:
        super().__init__()
        self.spec = spec
        self.encoders = nn.ModuleList(network(spec.of(task)) for task in spec.separate_tasks or [""])
        self.register_buffer("task_embeddings", torch.zeros(len(spec.instructions), spec.embedding_size))
        self._embedded: dict[str, Tensor] = {}
        self._steering = _UNSTEERED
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
            inputs = self.spec_for(task).named(observations, actions, frames)
            return self._steps({name: values[None] for name, values in inputs.items()}, task, instruction)[0]
        given = [observations, actions, *(frames.values() if isinstance(frames, Mapping) else [frames])]
        if observations.ndim < 2 or any(each is not None and each.shape[:1] != (len(task),) for each in given):
            shapes = ", ".join(str(tuple(each.shape)) for each in given if each is not None)
            raise PrefkitError(f"There are {len(task)} tasks for {shapes}. Name one task, or one for each row.")
        rewards = observations.new_zeros(observations.shape[:-1])
        for name in dict.fromkeys(task):
            rows = [row for row, each in enumerate(task) if each == name]
            taken, views = (_each(itemgetter(rows), each) for each in (actions, frames))
            rewards[rows] = self.forward(observations[rows], taken, name, instruction=instruction, frames=views)
        return rewards

    def by(self, sentence: str) -> Self:
        """This model, scoring what ``sentence`` says and not the task. ``"+speed -height"`` names aspects exactly."""
        direction, spread = self._understood(sentence)
        return self.along(spread * direction)

    def preferring(self, sentence: str, weight: float = PREFER_WEIGHT) -> Self:
        """This model, scoring the task plus what ``sentence`` says, at ``weight`` times the task's spread."""
        if not 0 < weight < math.inf:
            raise PrefkitError(f"The weight of a preference should be above 0, not {weight}.")
        return self.along(weight * self._understood(sentence)[0], task_weight=not self.spec.by_aspect)

    def along(self, direction: Tensor, *, task_weight: float = 0) -> Self:
        """This model, scoring φ · ``direction`` plus a multiple of what it scores now."""
        steered, (weight, added) = copy.copy(self), self._steering
        steered._steering = task_weight * weight, task_weight * added + direction
        return steered

    def unsteered(self) -> Self:
        """This model, scoring the task alone. One that has no reward for the task stays as it is."""
        plain = copy.copy(self)
        plain._steering = self._steering if self.spec.by_aspect else _UNSTEERED
        return plain

    def _understood(self, sentence: str) -> tuple[Tensor, float]:
        """A direction in which each aspect that is asked for counts alike, at the task's spread; and their own."""
        if not (self.spec.reasons and self.spec.loss_read_reasons):
            cause = "is too old to hold a record of its reasons" if self.spec.reasons is None else "learned no reasons"
            raise PrefkitError(
                f"This reward model {cause}, so a sentence means nothing to it. "
                "Train rfp or recouple on labels that have reasons, as those of pref-gen annotate --teacher aspects do."
            )
        signs = asked_for(sentence, known := self.spec.reasons)
        if self.spec.reasons_shuffled:
            notice("warning: this model is a control, trained on shuffled reasons, so that means nothing to it.")
        parts = [sign / known[k].spread * direction_of(k, known, self.spec.language_model) for k, sign in signs.items()]
        return torch.stack(parts).sum(0) / math.sqrt(len(parts)), max(known[key].spread for key in signs)

    def along_reason(self, key: str, task: str, instruction: str) -> Self:
        """This model, scoring r∥ = q (ψ·θ)/|ψ|², the part of the task's reward along the training reason ``key``."""
        psi = direction_of(key, self.spec.reasons or {}, self.spec.language_model)
        return self.along(psi * (psi @ self._direction(self._spelled(task), instruction)) / (psi @ psi))

    def reason_parts(
        self, episode: Episode, instruction: str, frames: Views | None, keys: Sequence[str]
    ) -> tuple[Floats, dict[str, Floats]]:
        """An episode's rewards (T,), and r∥ for each of the reasons ``keys``."""
        given = self._named(episode.observations, episode.actions, episode.task, frames), episode.task, instruction
        parts = {key: self.along_reason(key, episode.task, instruction).input_rewards(*given) for key in keys}
        return self.input_rewards(*given), parts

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

        The kinds are ``success``, ``failure``, and for one with no flag ``unflagged`` or ``voted``.
        """
        if self.spec.ending_worths is None:
            return {"unflagged": 0} if self.counts_length(task) else {}
        return self.spec.ending_worths.get(self._spelled(task), {})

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
        return self.input_rewards(self._named(observations, actions, task, frames), task, instruction)

    def _named(self, observations: Floats, actions: Floats | None, task: str, frames: Views | None) -> Named:
        """An episode's arrays, without the observation and the frame that follow its last action."""
        steps = len(observations if actions is None else actions)

        def tensor(array: Any, dtype: Any = np.float32) -> Tensor:
            return torch.from_numpy(np.require(array[:-1] if len(array) == steps + 1 else array, dtype, ["C", "W"]))

        given = tensor(observations), _each(tensor, actions), _each(partial(tensor, dtype=None), frames)
        return self.spec_for(task).named(*given, STRIDE)

    @torch.no_grad()
    def input_rewards(self, inputs: Named, task: str, instruction: str | None = None) -> Floats:
        """(..., T) the rewards of inputs that ``spec.read`` or ``spec.named`` made."""
        return self._steps(inputs, task, instruction).cpu().numpy()

    def step_rewards(
        self, dataset: Dataset, task: str, *, split: str = "train", episodes: Collection[str] | None = None
    ) -> dict[str, Floats]:
        """The rewards (T,) of each episode of a task by id, or of those whose ids are in ``episodes``."""
        inputs = self.read(dataset, split, task, episodes)
        rewards = self._scored(inputs, torch.arange(inputs.steps.count), dataset, task).numpy()
        return {episode: rewards[rows.start : rows.stop] for episode, rows in inputs.steps.rows.items()}

    def logits(
        self, dataset: Dataset, pairs: Sequence[Query], *, split: str = "train", read: Inputs | None = None
    ) -> Floats:
        """(N,) the log-odds that a wins: its predicted reward minus that of b, or if bounded, the log of their ratio.

        Unless the model ``counts_length``, a longer segment is scaled down to the pair's mean length, and a shorter up.
        A pixel model estimates each from every 8th frame, as it does in training. ``read`` has the pairs' episodes,
        where they are read already. An answer by aspect is scored by its aspect.
        """
        logits = np.zeros(len(pairs))
        kinds = [(pair.task, getattr(pair, "aspect", None)) for pair in pairs]
        for task, aspect in dict.fromkeys(kinds):
            chosen = [index for index, kind in enumerate(kinds) if kind == (task, aspect)]
            scored = (self._on_aspect(aspect) if aspect else self)._scored
            named = {episode for index in chosen for episode, _, _ in pairs[index].spans}
            inputs, summed = read or self.read(dataset, split, task), self.counts_length(task)
            segments = Segments([pairs[index] for index in chosen], inputs.steps, summed=summed, by_pair=True)
            if inputs.frames is None:
                spans = [torch.arange(r.start, r.stop) for name, r in inputs.steps.rows.items() if name in named]
                totals = segments.sums(scored(inputs, torch.cat(spans), dataset, task)) * segments.scales
            else:
                rows, weights = segments.rows(framed=True)
                totals = (scored(inputs, rows.unique(), dataset, task)[rows] * weights).sum(-1)
            if self.spec.bounded:
                totals = totals.clamp(min=1e-30).log() / self.spec.temperature(self._spelled(task))
            logits[chosen] = (totals[:, 0] - totals[:, 1]).numpy()
        return logits

    def _on_aspect(self, aspect: str) -> Self:
        if aspect not in (known := self.spec.reasons or {}) or not self.spec.loss_read_reasons:
            raise PrefkitError(
                f"These labels compare pairs on {aspect!r}, which the model has not learned. "
                "Train rfp on answers by that aspect, or score against other labels."
            )
        return self.along(direction_of(aspect, known, self.spec.language_model))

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
            raise PrefkitError(f"This model takes {spec.discrete_actions} discrete actions, unlike {dataset.root}.")
        for camera in spec.views if spec.sees_frames else ():
            first_video(dataset, camera)

    def read(self, dataset: Dataset, split: str, task: str, episodes: Collection[str] | None = None) -> Inputs:
        """What the model sees of a task's episodes, or of those with these ids."""
        self.check_inputs(dataset, task)
        return self.spec.of(task).read(dataset, split, [task], episodes)

    def _scored(self, inputs: Inputs, rows: Tensor, dataset: Dataset, task: str) -> Tensor:
        """The reward of each step among the sorted ``rows``, and 0 for any other."""
        rewards, instruction = torch.zeros(inputs.steps.count), dataset.manifest.tasks[task].instruction
        blocks = list(inputs.steps.sequences(rows, CACHED_STEPS if inputs.frames is None else FRAME_CHUNK))
        read = map(inputs.__getitem__, blocks) if inputs.frames is None else in_threads(inputs.__getitem__, blocks)
        for block, named in zip(blocks, read, strict=True):
            rewards[block] = torch.from_numpy(self.input_rewards(named, task, instruction)).float()
        if not rewards.isfinite().all():
            raise PrefkitError(f"The reward model gives NaN or infinity for {task} in {dataset.root}. Train it again.")
        return rewards

    def _steps(self, inputs: Named, task: str, instruction: str | None) -> Tensor:
        task, (weight, added) = self._spelled(task), self._steering
        if weight and self.spec.by_aspect:
            names = " ".join(f"+{name}" for name in self.spec.reasons or ())
            raise PrefkitError(
                "This model learned from answers by aspect, and has no overall reward. "
                f"Say what is wanted with --by or --prefer, with + for more and - for less, as in {names!r}."
            )
        network, theta = self.network(task), self._direction(task, instruction)
        direction = weight * theta + added.to(theta)
        moved = {name: x.to(direction.device if name == "frames" else direction) for name, x in inputs.items()}
        rewards = network.rewards(moved, direction)
        rewards = rewards.sigmoid() if self.spec.bounded else rewards / self.spec.temperature(task)
        return rewards + weight * self.spec.offsets.get(task, 0)

    def network(self, task: str) -> RewardNetwork:
        """The one that scores ``task``."""
        task, separate = self._spelled(task), self.spec.separate_tasks
        if separate and task not in separate:
            raise PrefkitError(f"This bt run has models for {', '.join(separate)} only. For {task}, train bt-multi.")
        return self.encoders[separate.index(task) if separate else 0]  # type: ignore[return-value]

    def _spelled(self, task: str) -> str:
        return task if task in self.spec.instructions else task_name(task)

    def _direction(self, task: str, instruction: str | None) -> Tensor:
        if not self.spec.language_model:
            return self.task_embeddings[0]
        sentence = instruction or self.spec.instructions.get(task)
        if sentence is None:
            raise PrefkitError(
                f"The model knows {', '.join(self.spec.instructions)}. For {task}, give its instruction."
            )
        if sentence == self.spec.instructions.get(task):  # Tasks that share a sentence may not share their reasons.
            return self.task_embeddings[list(self.spec.instructions).index(task)]
        if sentence in (stored := list(self.spec.instructions.values())):
            return self.task_embeddings[stored.index(sentence)]
        if self.spec.readout == "reasons" and self._steering[0]:
            raise PrefkitError(
                f"This model scores a task along its training reasons, and it knows no task {sentence!r}. "
                "For a new task, train with --readout task."
            )
        if sentence not in self._embedded:
            check_readable([sentence], self.spec.language_model, tolerated=0)
            self._embedded[sentence] = embed_sentences([sentence], self.spec.language_model)[0]
        return self._embedded[sentence].to(self.task_embeddings)


def _each(change: Callable[[Any], Tensor], given: Any) -> Any:
    """``change`` of an array, of each in a dict by camera, or of nothing."""
    if isinstance(given, Mapping):
        return {camera: change(view) for camera, view in given.items()}
    return None if given is None else change(given)


def load_reward(run: str | os.PathLike[str]) -> RewardModel:
    """The reward model in a run's folder, on the CPU. ``.to(device)`` moves it, as any module."""
    finished = open_run(run, "reward")
    with torch.random.fork_rng(devices=[]):
        model = RewardModel(RewardSpec(**finished.config["model"]))
    model.load_state_dict({name: torch.from_numpy(array) for name, array in read_weights(finished).items()})
    return model.eval()


def covered_tasks(models: Sequence[RewardModel], dataset: Dataset) -> list[str]:
    """Those of the dataset that all ``models`` can score, of which there must be one."""
    if not (tasks := [task for task in dataset.tasks() if all(model.covers(task) for model in models)]):
        cause = "The run has no model for the tasks" if len(models) == 1 else "The runs share no task"
        raise PrefkitError(f"{cause} of {dataset.root}. Choose other data, or train bt-multi.")
    return tasks
