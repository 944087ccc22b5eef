"""The reward model: r = φ · θ, with φ a sum of learned step embeddings and θ the task's sentence."""

import os
from collections.abc import Sequence

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from data_cards.errors import PrefkitError
from data_cards.names import task_name
from data_cards.reader import Dataset
from data_cards.records import Floats, Pair
from trainer.networks import MLP
from trainer.runs import open_run, read_weights
from trainer.sentences import embed_sentences
from trainer.steps import Steps

_STEP_SCALE = 1 / 16
"""Keeps the first sums over a segment near the range where the Bradley-Terry loss has a slope."""
_CHUNK = 16_384


class RewardSpec(BaseModel):
    """What it takes to rebuild a model from its weights."""

    observation_fields: list[str]
    action_fields: list[str]
    hidden_size: int
    language_model: str
    embedding_size: int
    instructions: dict[str, str]
    """Each task whose sentence is stored with the weights, held-out ones included."""
    separate_tasks: list[str] | None = None
    """The tasks, in order, where each has an encoder of its own."""


class Encoder(nn.Module):
    """φ. The last layer is linear, so steps are pooled before it."""

    def __init__(self, spec: RewardSpec) -> None:
        super().__init__()
        self.body = MLP(len(spec.observation_fields) + len(spec.action_fields), [spec.hidden_size] * 2, None)
        self.head = nn.Linear(spec.hidden_size, spec.embedding_size, bias=False)

    def forward(self, inputs: Tensor, weights: Tensor) -> Tensor:
        """(..., E) from the inputs (..., T, I) of each step and its weight (..., T) in the sum."""
        return self.head((weights[..., None] * self.body(inputs)).sum(-2) * _STEP_SCALE)

    def step_rewards(self, inputs: Tensor, task: Tensor) -> Tensor:
        """(T,) from inputs (T, I) and θ."""
        direction = task @ self.head.weight * _STEP_SCALE
        return torch.cat([self.body(chunk) @ direction for chunk in inputs.split(_CHUNK)])


class RewardModel(nn.Module):
    """A trained reward. Nothing that predicts takes a reason, since a reason is written knowing the label."""

    task_embeddings: Tensor

    def __init__(self, spec: RewardSpec) -> None:
        super().__init__()
        self.spec = spec
        self.encoders = nn.ModuleList(Encoder(spec) for _ in spec.separate_tasks or [None])
        self.register_buffer("task_embeddings", torch.zeros(len(spec.instructions), spec.embedding_size))
        self._embedded: dict[str, Tensor] = {}

    def covers(self, task: str) -> bool:
        """Whether the model can score ``task``. Single-task BT knows only those it was trained on."""
        return self.spec.separate_tasks is None or task in self.spec.separate_tasks

    def rewards(self, observations: Floats, actions: Floats, task: str, *, instruction: str | None = None) -> Floats:
        """(T,) the reward of each action (T, A) in its observation (T or T + 1, D).

        A task that the training data did not name needs its ``instruction``.
        """
        observations, actions = np.asarray(observations), np.asarray(actions)
        widths = len(self.spec.observation_fields), len(self.spec.action_fields)
        if (observations.shape[1:], actions.shape[1:]) != ((widths[0],), (widths[1],)) or not (
            0 <= len(observations) - len(actions) <= 1
        ):
            raise PrefkitError(
                f"This reward model takes observations (T, {widths[0]}) and actions (T, {widths[1]}), "
                f"not {observations.shape} and {actions.shape}."
            )
        inputs = np.concatenate([observations[: len(actions)], actions], axis=1, dtype=np.float32)
        return self._rewards(torch.from_numpy(inputs), task, instruction).numpy()

    def step_rewards(self, dataset: Dataset, split: str, task: str) -> dict[str, Floats]:
        """The rewards (T,) of each episode of a task, by id."""
        steps, rewards = self._score(dataset, split, task)
        return {episode: rewards[rows.start : rows.stop].numpy() for episode, rows in steps.rows.items()}

    def logits(self, dataset: Dataset, pairs: Sequence[Pair], split: str = "train") -> Floats:
        """(N,) the predicted reward of each pair's segment a, minus that of b."""
        logits = np.zeros(len(pairs))
        for task in dict.fromkeys(pair.task for pair in pairs):
            chosen = [index for index, pair in enumerate(pairs) if pair.task == task]
            steps, rewards = self._score(dataset, split, task)
            starts, lengths = steps.segments([pairs[index] for index in chosen])
            running = torch.cat([torch.zeros(1), rewards]).cumsum(0, dtype=torch.float64)
            totals = running[starts + lengths[:, None]] - running[starts]
            logits[chosen] = (totals[:, 0] - totals[:, 1]).numpy()
        return logits

    def check_inputs(self, dataset: Dataset, task: str) -> None:
        """Refuse data whose observations or actions are not the ones that the model was trained on."""
        info = dataset.manifest.tasks[task]
        for kind, ours, theirs in (
            ("observations", self.spec.observation_fields, info.observation_fields),
            ("actions", self.spec.action_fields, info.action_fields),
        ):
            if ours != theirs:
                raise PrefkitError(
                    f"The reward model reads {kind} of {len(ours)} fields ({', '.join(ours[:3])}, ...), and {task} in "
                    f"{dataset.root} has {len(theirs)} ({', '.join(theirs[:3])}, ...). "
                    "Use a model that was trained on data from the same simulator."
                )

    def _score(self, dataset: Dataset, split: str, task: str) -> tuple[Steps, Tensor]:
        self.check_inputs(dataset, task)
        steps = Steps(dataset.episodes(split, tasks=[task], arrays=["observations"]), torch.device("cpu"))
        return steps, self._rewards(step_inputs(steps), task, dataset.manifest.tasks[task].instruction)

    @torch.no_grad()
    def _rewards(self, inputs: Tensor, task: str, instruction: str | None) -> Tensor:
        task = task if task in self.spec.instructions else task_name(task)
        separate = self.spec.separate_tasks
        if separate and task not in separate:
            raise PrefkitError(f"This bt run has models for {', '.join(separate)} only. For {task}, train bt-multi.")
        encoder = self.encoders[separate.index(task) if separate else 0]
        direction = self._direction(task, instruction)
        return encoder.step_rewards(inputs.to(direction.device), direction).cpu()  # type: ignore[operator]

    def _direction(self, task: str, instruction: str | None) -> Tensor:
        sentence = instruction or self.spec.instructions.get(task)
        if sentence is None:
            raise PrefkitError(
                f"The model knows {', '.join(self.spec.instructions)}. For {task}, give its instruction."
            )
        if sentence in (stored := list(self.spec.instructions.values())):
            return self.task_embeddings[stored.index(sentence)]
        if sentence not in self._embedded:
            self._embedded[sentence] = embed_sentences([sentence], self.spec.language_model)[0]
        return self._embedded[sentence].to(self.task_embeddings.device)


def step_inputs(steps: Steps) -> Tensor:
    """(N, I) what the encoder sees of each step."""
    return torch.cat([steps.column("observations"), steps.column("actions")], dim=1)


def load_reward(run: str | os.PathLike[str]) -> RewardModel:
    """The reward model in a run's folder, on the CPU."""
    finished = open_run(run, "reward")
    with torch.random.fork_rng(devices=[]):
        model = RewardModel(RewardSpec(**finished.config["model"]))
    model.load_state_dict({name: torch.from_numpy(array) for name, array in read_weights(finished).items()})
    return model.eval()
