"""A trained policy. It needs NumPy alone, so that simulator workers need not load torch."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel

from data_cards.errors import PrefkitError
from data_cards.names import known_tasks
from data_cards.records import Floats
from trainer.runs import open_run, read_weights

if TYPE_CHECKING:
    from torch import nn


class PolicySpec(BaseModel):
    """What it takes to rebuild a policy from its weights, and to find its simulator."""

    tasks: list[str]
    observation_fields: list[str]
    action_fields: list[str]
    stds: list[float]
    """For each task, the standard deviation of the policy's Gaussian."""
    simulator: str
    """The generator of the training data."""
    simulator_settings: dict[str, int | float] = {}


@dataclass(frozen=True)
class Actor:
    """One task's mean action, from the state of a :class:`trainer.networks.MLP`."""

    weights: Mapping[str, Floats]

    def __call__(self, observation: Floats) -> Floats:
        w = self.weights
        features = (np.asarray(observation, dtype=np.float32) - w["standardize.mean"]) / w["standardize.scale"]
        for layer in ("hidden.0", "hidden.1"):
            features = np.maximum(features @ w[f"{layer}.weight"].T + w[f"{layer}.bias"], 0)
        mean = features @ w["output.weight"].T + w["output.bias"]
        return np.tanh(mean) if "squashed" in w else mean


class Policy:
    """A Gaussian policy for each of ``spec.tasks``. Where there is one task, ``task`` may be left out."""

    def __init__(self, spec: PolicySpec, weights: Mapping[str, Floats]) -> None:
        self.spec = spec
        self.actors = {
            task: Actor({k.removeprefix(f"{index}."): v for k, v in weights.items() if k.startswith(f"{index}.")})
            for index, task in enumerate(spec.tasks)
        }

    def __call__(self, observation: Floats, task: str | None = None) -> Floats:
        """The mean action (..., A) for observations (..., D). It is not clipped."""
        if np.shape(observation)[-1:] != (len(self.spec.observation_fields),):
            raise PrefkitError(
                f"This policy takes observations of {len(self.spec.observation_fields)} fields, "
                f"not of shape {np.shape(observation)}."
            )
        return self.actors[self._task(task)](observation)

    def gaussian(self, observation: Floats, task: str | None = None) -> tuple[Floats, float]:
        """The mean and standard deviation, as ``pref-gen metaworld --policy`` takes them."""
        return self(observation, task), self.spec.stds[self.spec.tasks.index(self._task(task))]

    def _task(self, task: str | None) -> str:
        if task is None and len(self.actors) > 1:
            raise PrefkitError(f"This run has a policy for each of {', '.join(self.actors)}. Name the task.")
        return self.spec.tasks[0] if task is None else known_tasks([task], self.actors)[0]


def as_policy(spec: PolicySpec, actors: Iterable["nn.Module"]) -> Policy:
    """A copy of each task's network, as it stands."""
    states = [actor.state_dict() for actor in actors]
    return Policy(
        spec, {f"{i}.{k}": v.cpu().numpy().copy() for i, state in enumerate(states) for k, v in state.items()}
    )


def load_policy(run: str | os.PathLike[str]) -> Policy:
    """The policy in a run's folder."""
    finished = open_run(run, "policy")
    return Policy(PolicySpec(**finished.config["model"]), read_weights(finished))
