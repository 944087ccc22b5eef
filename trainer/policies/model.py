"""A trained policy. It needs NumPy alone, so that simulator workers need not load torch."""

import itertools
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import Field

from data_cards.base.errors import PrefkitError
from data_cards.base.settings import known_tasks
from data_cards.format.records import Floats
from trainer.core.columns import ModelFields, input_limit
from trainer.runs.folder import CLONE, WEIGHTS, open_run, read_weights

if TYPE_CHECKING:
    from torch import nn


class PolicySpec(ModelFields):
    """What it takes to rebuild a policy from its weights, and to find its simulator."""

    tasks: list[str]
    stds: list[float] = Field(default_factory=list)
    """For each task, the standard deviation of the policy's Gaussian: the geometric mean of ``column_stds``."""
    column_stds: list[list[float]] | None = None
    """For each task, that of each action column."""
    simulator: str
    """The training data's, if it names one."""
    simulator_settings: dict[str, Any] = Field(default_factory=dict)

    def with_stds(self, column_stds: list[list[float]]) -> Self:
        varying = [[std for std in stds if std] or [0] for stds in column_stds]
        means = [float(f"{np.exp(np.log(stds).mean()) if stds[0] else 0:.6g}") for stds in varying]
        return self.model_copy(update={"stds": means, "column_stds": column_stds})


@dataclass(frozen=True)
class Actor:
    """One task's mean action, or its likeliest discrete one, from the state of a :class:`trainer.core.networks.MLP`."""

    weights: Mapping[str, Floats]
    limit: float = input_limit(unit_free=False)
    discrete: int | list[int] | None = None
    """As ``ModelFields.discrete_actions``."""

    def __call__(self, observation: Floats) -> Floats:
        if not self.discrete:
            return self.outputs(observation)
        choices = [logits.argmax(-1) for logits in self.logits(observation)]
        return choices[0] if isinstance(self.discrete, int) else np.stack(choices, -1)

    def logits(self, observation: Floats) -> list[Floats]:
        """Those of each part of a discrete action."""
        return np.split(self.outputs(observation), np.cumsum(self.discrete or 0)[:-1], axis=-1)

    def outputs(self, observation: Floats) -> Floats:
        w = self.weights
        with np.errstate(over="ignore"):
            features = (np.asarray(observation, dtype=np.float32) - w["standardize.mean"]) / w["standardize.scale"]
        features = features.clip(-self.limit, self.limit)
        for layer in itertools.takewhile(
            lambda name: f"{name}.weight" in w, map("hidden.{}".format, itertools.count())
        ):
            features = np.maximum(features @ w[f"{layer}.weight"].T + w[f"{layer}.bias"], 0)
        mean = features @ w["output.weight"].T + w["output.bias"]
        return np.tanh(mean) if "squashed" in w else mean


class Policy:
    """A Gaussian or categorical policy for each of ``spec.tasks``. Where there is one, ``task`` may be left out."""

    def __init__(self, spec: PolicySpec, weights: Mapping[str, Floats]) -> None:
        self.spec = spec
        self.actors = {
            task: Actor(
                {k.removeprefix(f"{index}."): v for k, v in weights.items() if k.startswith(f"{index}.")},
                input_limit(spec.unit_free),
                spec.discrete_actions,
            )
            for index, task in enumerate(spec.tasks)
        }

    def __call__(self, observation: Floats, task: str | None = None) -> Floats:
        """The mean action (..., A) for observations (..., D), unclipped; or the likeliest discrete one's number.

        A multi-discrete action has a number for each part, as (..., P).
        """
        return self._actor(observation, task)(observation)

    def probabilities(self, observation: Floats, task: str | None = None) -> Floats:
        """(..., n) those of the discrete actions, as the ``--policy`` of ``pref-gen gym`` takes them.

        The parts of a multi-discrete action stand end to end, and each sums to 1.
        """
        if not self.spec.discrete_actions:
            raise PrefkitError("This policy's actions are continuous. Ask for its gaussian.")
        parts = (logits.astype(np.float64) for logits in self._actor(observation, task).logits(observation))
        return np.concatenate([np.exp(part - np.logaddexp.reduce(part, axis=-1, keepdims=True)) for part in parts], -1)

    def network(self, task: str | None = None) -> "nn.Module":
        """A copy of the task's network as a PyTorch module, to move to any device, differentiate or train on.

        From observations (..., D) it gives the mean action (..., A), both in the dataset's units; or where actions are
        discrete, their logits (..., n). The Gaussian's standard deviations are in ``spec.column_stds``.
        """
        from trainer.policies.network import PolicyNetwork

        return PolicyNetwork(self.actors[self._task(task)].weights, unit_free=self.spec.unit_free).eval()

    def _actor(self, observation: Floats, task: str | None) -> Actor:
        task = self._task(task)
        if getattr(observation, "requires_grad", False) or not getattr(observation, "is_cpu", True):
            raise PrefkitError("This call computes in NumPy. For gradients or another device, use policy.network().")
        if np.shape(observation)[-1:] != (width := len(self.spec.of(task).observation_fields),):
            raise PrefkitError(
                f"This policy takes observations of {width} fields, not of shape {np.shape(observation)}."
            )
        return self.actors[task]

    def gaussian(self, observation: Floats, task: str | None = None) -> tuple[Floats, float | Floats]:
        """The mean and standard deviation, as a generator's ``--policy`` takes them.

        That is one number, unless some column's is more than twice another's. Then it has one for each.
        """
        if self.spec.discrete_actions:
            raise PrefkitError("This policy's actions are discrete. Ask for its probabilities.")
        index = self.spec.tasks.index(self._task(task))
        columns = np.array(self.spec.column_stds[index] if self.spec.column_stds else [0])
        return self(observation, task), columns if columns.max() > 2 * columns.min() else self.spec.stds[index]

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


def load_policy(run: str | os.PathLike[str], *, clone: bool = False) -> Policy:
    """The policy in a run's folder; or with ``clone``, the plain clone that it started from."""
    finished = open_run(run, "policy")
    if clone and "diagnostics" not in finished.metrics:
        raise PrefkitError(f"{run} has no clone: it was trained online, or by a prefkit that kept none.")
    return Policy(PolicySpec(**finished.config["model"]), read_weights(finished, CLONE if clone else WEIGHTS))
