"""``--network``: a user's own module as a policy's network. It reads and acts in the dataset's units."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from data_cards.base.errors import PrefkitError, brief
from data_cards.base.plugins import load_callable
from trainer.core.loop import seeded
from trainer.core.networks import IGNORED
from trainer.policies.actors import Actor, Inputs, PolicySpec

_CPU = torch.device("cpu")
_EVALUATED = nn.modules.batchnorm._NormBase, nn.modules.dropout._DropoutNd, nn.MultiheadAttention
"""Not the whole network, since a recurrent layer has no gradient in eval mode on a GPU."""


@dataclass(frozen=True)
class NetworkShapes:
    """What the factory of [your own network](networks.md) is told of a task."""

    state: int
    """The columns of ``inputs["state"]``."""
    actions: int
    """Those of an action. Discrete actions have one for each choice."""
    chunk: int
    frames: tuple[int, int] | None
    """The height and width of ``inputs["frames"]``, with the cameras side by side."""
    features: int
    """The columns of ``inputs["features"]``, from ``--image-encoder``."""


def built(source: Any, spec: PolicySpec) -> nn.Module:
    """A module of our own, from ``module:factory``, a factory or a module."""
    if isinstance(source, str) and source.startswith("<"):
        raise PrefkitError(f"The network {source} was given in Python. Give it again, as network= or --network.")
    made = load_callable(source) if isinstance(source, str) else source
    actions = sum(spec.action_sizes or [len(spec.action_fields)])
    shapes = NetworkShapes(len(spec.columns), actions, spec.chunk, spec.frame_size, spec.image_features)
    try:
        if not isinstance(made, nn.Module):
            made = made(shapes) if inspect.signature(made).parameters else made()
        made = copy.deepcopy(made)  # A factory may hand out one module again and again.
    except Exception as error:
        raise PrefkitError(f"The network {spec.network} cannot be made: {_cause(error)}") from error
    if not isinstance(made, nn.Module):
        raise PrefkitError(f"{spec.network} should give a torch.nn.Module, not a {type(made).__name__}.")
    return made.cpu().float()


def looks_trained(source: Any, spec: PolicySpec) -> bool:
    """Whether most of a factory's weights do not follow from the seed."""
    drawn = []
    for seed in (0, 1):
        with seeded(seed, _CPU):
            drawn.append([weights for weights in built(source, spec).parameters() if weights.ndim > 1])
    return sum(a.numel() * (1 if a.equal(b) else -1) for a, b in zip(*drawn, strict=True)) > 0


class UserActor(Actor):
    """A user's ``network``, whose actions are converted to and from the units that are learned."""

    def __init__(self, spec: PolicySpec, network: Any, *, trained: bool = False) -> None:
        super().__init__(spec)
        self._trained = trained
        self.network, self.chunk, self.history = network, spec.chunk, getattr(network, "history", 1)
        self.has_log_prob = callable(getattr(network, "log_prob", None))
        self._has_loss = callable(getattr(network, "loss", None))
        self.register_buffer("conversion", None, persistent=False)
        if not callable(getattr(network, "act", None)):
            raise PrefkitError(f"The network {spec.network} lacks act(inputs). Give it that method.")
        if not (self.has_log_prob or self._has_loss):
            raise PrefkitError(
                f"The network {spec.network} lacks both log_prob(inputs, actions) and loss(inputs, actions). "
                "Give it one of those methods."
            )
        if not isinstance(self.history, int) or self.history < 1:
            raise PrefkitError(f"The history of {spec.network} should be 1 or more steps, not {self.history!r}.")

    def train(self, mode: bool = True) -> Self:
        """A network that came trained keeps its batch statistics, and its likelihoods are taken without dropout."""
        super().train(mode)
        for module in self.network.modules() if self._trained else ():
            if isinstance(module, _EVALUATED):
                module.eval()
        return self

    def learn_in(self, origin: Tensor, unit: Tensor) -> None:
        """Until :meth:`set_units`, its actions are ``(the network's - origin) / unit``."""
        self.conversion = torch.stack([origin, unit])

    def set_units(self, origin: Tensor, unit: Tensor) -> None:
        self.conversion = None  # type: ignore[assignment]

    def fit_scales(self, columns: Mapping[str, Tensor]) -> None:
        if hasattr(self.network, "fit_scales"):
            self.network.fit_scales(columns["state"])

    def reset(self) -> None:
        if hasattr(self.network, "reset"):
            self.network.reset()

    def act(self, inputs: Inputs) -> Tensor:
        if self.conversion is None:
            return self._call("act", inputs)
        self.reset()  # A batch in training belongs to no episode.
        return (self._call("act", inputs) - self.conversion[0]) / self.conversion[1]

    def loss(self, inputs: Inputs, actions: Tensor) -> Tensor:
        if self._has_loss:
            return self._call("loss", inputs, self._stored(actions))
        return -self._call("log_prob", inputs, self._stored(actions)) / self.chunk

    def log_prob(self, inputs: Inputs, actions: Tensor, stds: Tensor) -> Tensor:
        """The spread is the network's own. A density changes with the units of what it is a density of."""
        unit = self.conversion[1]
        stretch = unit.where(unit < IGNORED, 1).log().sum()
        return self._call("log_prob", inputs, self._stored(actions)) / self.chunk + stretch

    def check(self, inputs: Inputs, actions: Tensor) -> None:
        """Try each part on a batch, so that a fault is named before training."""
        with torch.no_grad():
            found = {"act": self.eval().act(inputs)}
        for part in ("loss", "log_prob"):
            if callable(getattr(self.network, part, None)):
                found[part] = self._call(part, inputs, self._stored(actions))
        for part, values in found.items():
            if not values.isfinite().all():
                raise PrefkitError(f"The {part} of {self.spec.network} gives NaN or infinity on the dataset's steps.")
            if part != "act" and not values.requires_grad:
                raise PrefkitError(
                    f"The {part} of {self.spec.network} has no gradient. Unfreeze some weights, and detach nothing."
                )

    def _stored(self, actions: Tensor) -> Tensor:
        origin, unit = self.conversion
        return origin + unit * (unit < IGNORED) * actions

    def _call(self, part: str, inputs: Inputs, *actions: Tensor) -> Tensor:
        shape: tuple[int, ...] = (len(inputs["state"]),)
        if part == "act":
            shape += self.chunk, sum(self.spec.action_sizes or [len(self.spec.action_fields)])
        try:
            result = getattr(self.network, part)(dict(inputs), *actions)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            shapes = ", ".join(f"{name} {tuple(each.shape)}" for name, each in inputs.items())
            raise PrefkitError(f"The {part} of {self.spec.network} failed on {shapes}: {_cause(error)}") from error
        if not isinstance(result, Tensor) or result.shape != shape:
            found = tuple(result.shape) if isinstance(result, Tensor) else f"a {type(result).__name__}"
            meaning = "batch, --chunk, action" if part == "act" else "one number for each sample"
            raise PrefkitError(
                f"The {part} of {self.spec.network} should give a tensor of shape {shape} ({meaning}), not {found}."
            )
        return result


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {brief(error)}"
