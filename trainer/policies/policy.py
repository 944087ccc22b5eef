"""A trained policy, as it acts in an environment."""

import copy
import hashlib
import math
import os
import shlex
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from data_cards.base.console import notice
from data_cards.base.errors import PrefkitError
from data_cards.base.files import cache_folder, write_atomically
from data_cards.base.plugins import code_digest
from data_cards.base.settings import known_tasks
from data_cards.format.records import Floats
from trainer.policies.actors import Actor, MLPActor, PolicySpec, UserActor, built
from trainer.rewards.model import Views
from trainer.runs.folder import CLONE, WEIGHTS, open_run, read_weights

Look = Views | Callable[[], Views] | None
"""The uint8 frame (H, W, 3) of each camera by name, or of the only one; or what draws them when they are needed."""


class Controller:
    """One task's network as a simulator calls it: from each observation of an episode, the next action."""

    def __init__(self, spec: PolicySpec, weights: Mapping[str, Floats], network: Any = None) -> None:
        with torch.random.fork_rng(devices=[]):
            self.actor = UserActor(spec, built(network, spec)) if spec.network else MLPActor(spec)
        self.trainable = [weights.requires_grad for weights in self.actor.parameters()]
        self.actor.eval().requires_grad_(False)
        state = {name: torch.tensor(array) for name, array in weights.items()}
        self.actor.units = state.get("units")
        try:
            self.actor.load_state_dict(state)
        except RuntimeError as error:
            cause = " ".join(str(error).split()[6:])[:300]
            raise PrefkitError(f"The run's weights fit another network. Use the one it had. {cause}") from None
        self.spec, self.weights, self._planner = spec, weights, self.actor.planner()
        self.has_memory = self.actor.history * self.actor.chunk > 1 or type(self.actor).reset is not Actor.reset
        """Whether an action depends on earlier calls, so that each episode must begin with ``reset``."""
        self.cameras = spec.camera_sizes
        self._seen: list[dict[str, Tensor]] = []
        self._planned: deque[Floats] = deque()

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker is sent the arrays, and builds the network itself. A user's goes along: it may be a notebook's."""
        if isinstance(self.actor, UserActor):
            return _with_pickled, (self.spec, self.weights, cloudpickle.dumps(self.actor.network))
        return Controller, (self.spec, self.weights)

    def __call__(self, observation: Floats, frames: Look = None) -> Floats:
        if not self.spec.discrete_actions:
            return self._outputs(observation, frames)
        choices = [logits.argmax(-1) for logits in self.logits(observation, frames)]
        return choices[0] if isinstance(self.spec.discrete_actions, int) else np.stack(choices, -1)

    def reset(self, seed: int | None = None) -> None:
        """``seed`` decides what a network that samples will draw."""
        if seed is not None and self.spec.network:
            torch.default_generator.manual_seed(seed)
        self._seen, self._planned = [], deque()
        self.actor.reset()

    def logits(self, observation: Floats, frames: Look = None) -> list[Floats]:
        """Those of each part of a discrete action."""
        outputs, sizes = self._outputs(observation, frames), self.spec.action_sizes or []
        return np.split(outputs, np.cumsum(sizes[:-1]), axis=-1) if len(sizes) > 1 else [outputs]

    def _outputs(self, observation: Floats, frames: Look) -> Floats:
        state = torch.from_numpy(np.array(observation, np.float32))
        if self._planned and (planned := self._planned[0].shape[:-1]) != state.shape[:-1]:
            raise PrefkitError(f"This policy still has actions planned for a batch of {planned}. Call reset() first.")
        if len(self._planned) < self.actor.history:  # Otherwise no plan will look back as far as this step.
            seen = {"state": state}
            if self.spec.observation_columns is not None:
                seen = self.spec.observed(state, frames() if callable(frames) else frames)
            rows = math.prod(state.shape[:-1])
            seen = {name: each.reshape(rows, 1, *each.shape[state.ndim - 1 :]) for name, each in seen.items()}
            self._seen = [*(self._seen or [seen] * self.actor.history)[1:], seen]
        if not self._planned:
            seen = self._seen[0]
            if len(self._seen) > 1:
                seen = {name: torch.cat([step[name] for step in self._seen], 1) for name in seen}
            plan = self._planner(seen).numpy()
            self._planned.extend(plan.swapaxes(0, 1).reshape(-1, *state.shape[:-1], plan.shape[-1]))
        return self._planned.popleft()


def _with_pickled(spec: PolicySpec, weights: Mapping[str, Floats], network: bytes) -> Controller:
    return Controller(spec, weights, cloudpickle.loads(network))


class Policy:
    """A Gaussian or categorical policy for each of ``spec.tasks``. Where there is one, ``task`` may be left out."""

    def __init__(self, spec: PolicySpec, weights: Mapping[str, Floats], networks: Sequence[Any] = ()) -> None:
        self.spec, self.actors = spec, {}
        for index, task in enumerate(spec.tasks):
            own = {name.partition(".")[2]: array for name, array in weights.items() if name.startswith(f"{index}.")}
            self.actors[task] = Controller(spec.of(task), own, networks[index] if networks else None)

    def __call__(self, observation: Floats, task: str | None = None, *, frames: Look = None) -> Floats:
        """The mean action (..., A) for observations (..., D), unclipped; or the likeliest discrete one's number.

        A multi-discrete action has a number for each part, as (..., P). A policy that sees pixels needs ``frames``,
        which it scales to its own size. Observations may lack the columns that it does not read.
        """
        return self._controller(observation, task)(observation, frames)

    def reset(self) -> None:
        """Begin an episode. Only a network that has a memory, or plans several actions, needs it."""
        for controller in self.actors.values():
            controller.reset()

    def probabilities(self, observation: Floats, task: str | None = None, *, frames: Look = None) -> Floats:
        """(..., n) those of the discrete actions, as the ``--policy`` of ``pref-gen gym`` takes them.

        The parts of a multi-discrete action stand end to end, and each sums to 1.
        """
        if not self.spec.discrete_actions:
            raise PrefkitError("This policy's actions are continuous. Call gaussian() instead.")
        self._require_single_steps()
        parts = (each.astype(float) for each in self._controller(observation, task).logits(observation, frames))
        return np.concatenate([np.exp(part - np.logaddexp.reduce(part, axis=-1, keepdims=True)) for part in parts], -1)

    def gaussian(
        self, observation: Floats, task: str | None = None, *, frames: Look = None
    ) -> tuple[Floats, float | Floats]:
        """The mean and standard deviation, as a generator's ``--policy`` takes them.

        That is one number, unless some column's is more than twice another's. Then it has one for each.
        """
        if self.spec.discrete_actions:
            raise PrefkitError("This policy's actions are discrete. Call probabilities() instead.")
        self._require_single_steps()
        index = self.spec.tasks.index(self._task(task))
        columns = np.array(self.spec.column_stds[index] if self.spec.column_stds else [0])
        mean = self(observation, task, frames=frames)
        return mean, columns if columns.max() > 2 * columns.min() else self.spec.stds[index]

    def network(self, task: str | None = None) -> nn.Module:
        """A copy of the task's network as a PyTorch module, to move to any device, differentiate or train on.

        From observations (..., D) it gives the mean action (..., A), both in the dataset's units; or where actions are
        discrete, their logits (..., n). The Gaussian's standard deviations are in ``spec.column_stds``.
        After ``--network``, it is your own module with the run's weights.
        """
        actor = copy.deepcopy((controller := self.actors[self._task(task)]).actor)
        for weights, trainable in zip(actor.parameters(), controller.trainable, strict=True):
            weights.requires_grad_(trainable)
        return actor.network if isinstance(actor, UserActor) else actor

    def _require_single_steps(self) -> None:
        if self.spec.chunk > 1:  # A generator resets no policy, so a chunk would run on into the next episode.
            raise PrefkitError("This policy plans chunks, so a step has no distribution. Train one with --chunk 1.")

    def _controller(self, observation: Floats, task: str | None) -> Controller:
        controller = self.actors[self._task(task)]
        if getattr(observation, "requires_grad", False) or not getattr(observation, "is_cpu", True):
            raise PrefkitError("This call takes NumPy arrays. For gradients or another device, use policy.network().")
        width = len(controller.spec.observation_fields)
        if controller.spec.observation_columns is None and np.shape(observation)[-1:] != (width,):
            raise PrefkitError(f"This policy takes observations of {width} fields, not {np.shape(observation)}.")
        return controller

    def _task(self, task: str | None) -> str:
        if task is None and len(self.actors) > 1:
            raise PrefkitError(f"This run has a policy for each of {', '.join(self.actors)}. Name the task.")
        return self.spec.tasks[0] if task is None else known_tasks([task], self.actors)[0]


def as_policy(spec: PolicySpec, actors: Sequence[Actor]) -> Policy:
    """A copy of each task's network, as it stands."""
    weights = {name: each.cpu().numpy().copy() for name, each in nn.ModuleList(actors).state_dict().items()}
    return Policy(spec, weights, [actor.network for actor in actors if isinstance(actor, UserActor)])


def load_policy(run: str | os.PathLike[str], *, clone: bool = False, network: Any = None) -> Policy:
    """The policy in a run's folder; or with ``clone``, the plain clone that it started from.

    A run of [your own network](networks.md) imports ``module:factory`` only if it was trained on this machine.
    Otherwise give that name, a factory or a module as ``network``. A module is copied, and stays as it is.
    """
    finished = open_run(run, "policy")
    if clone and not (finished.path / CLONE).exists():
        raise PrefkitError(f"{run} has no clone: it was trained from scratch, or by an older prefkit.")
    weights = read_weights(finished, CLONE if clone else WEIGHTS)
    implied = {"hidden_size": finished.config["settings"]["hidden_size"], "squashed": "0.squashed" in weights}
    spec = PolicySpec(**implied | finished.config["model"])
    if network is not None and not spec.network:
        raise PrefkitError(f"{run} has the built-in network. Leave out --network.")
    if spec.network and network is None:
        if not (spec.network.startswith("<") or _receipt(finished.path, spec).exists()):
            raise PrefkitError(
                f"{run} was not trained here, and loading it would run the code {spec.network!r}. If you have it "
                f"and trust it, add --network {shlex.quote(spec.network)}, or in Python network={spec.network!r}."
            )
        network = spec.network
        if (stored := finished.config.get("plugins", {}).get(network)) and stored != code_digest(network):
            notice(f"warning: {network} was edited since {run} was trained, so the policy may act differently.")
    return Policy(spec, weights, [network] * len(spec.tasks))


def trust(folder: Path, spec: PolicySpec) -> None:
    """Note that this machine's user named the run's network. The note is outside the run, which may be anyone's."""
    with suppress(PrefkitError, OSError):  # Without it, loading only asks for the name again.
        write_atomically(_receipt(folder, spec), b"")


def _receipt(folder: Path, spec: PolicySpec) -> Path:
    named = f"{spec.network} ".encode() + (folder / WEIGHTS).read_bytes()
    return cache_folder() / "networks" / hashlib.sha256(named).hexdigest()
