"""A policy's network: what prefkit asks of one, the built-in one with its image encoder, and a user's own."""

import copy
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, linear

from data_cards.base.errors import PrefkitError, brief
from data_cards.base.plugins import load_callable
from trainer.core.inputs import InputFields
from trainer.core.loop import seeded
from trainer.core.networks import IGNORED, MLP, FrameEncoder, feature_trunk, input_limit

CODES = 32
"""How many numbers the encoder makes of a step's frames."""
_OUTLINE = 4
"""An outline has a pixel for each square of so many."""
_DECODER_WIDTH = 128
_EVALUATED = nn.modules.batchnorm._NormBase, nn.modules.dropout._DropoutNd, nn.MultiheadAttention
"""Not the whole network, since a recurrent layer has no gradient in eval mode on a GPU."""
Inputs = Mapping[str, Tensor]
"""By name, the latest steps (B, history, ...). An episode's first stands in for earlier ones.

They are the ``state``'s columns that are read, and with cameras, uint8 ``frames`` or a pretrained model's ``features``.
"""


class PolicySpec(InputFields):
    """What it takes to rebuild a policy from its weights, and to find its simulator."""

    tasks: list[str]
    hidden_size: int
    chunk: int = 1
    camera_sizes: dict[str, tuple[int, int]] = Field(default_factory=dict)
    """The height and width at which the frames of each of ``cameras`` were stored."""
    network: str | None = None
    """The name of a user's own, which is never imported for that alone: a stored run may name anything."""
    squashed: bool = False
    """Whether the built-in one's actions pass through tanh."""
    stds: list[float] = Field(default_factory=list)
    """For each task, the standard deviation of the policy's Gaussian: the geometric mean of ``column_stds``."""
    column_stds: list[list[float]] | None = None
    """For each task, that of each action column."""
    simulator: str = ""
    """The training data's, if it names one."""
    simulator_settings: dict[str, Any] = Field(default_factory=dict)

    def with_stds(self, column_stds: list[list[float]]) -> Self:
        varying = [[std for std in stds if std] or [0] for stds in column_stds]
        means = [float(f"{np.exp(np.log(stds).mean()) if stds[0] else 0:.6g}") for stds in varying]
        return self.model_copy(update={"stds": means, "column_stds": column_stds})


class Actor(nn.Module, ABC):
    """One task's network. Training, evaluation, saving and loading ask nothing else of it.

    It sees ``history`` steps, and gives the next ``chunk`` actions, which are then taken one by one. With ``act``
    alone, it is a Gaussian of fixed spread, or where actions are discrete a categorical, whose samples are one-hot.
    """

    history = chunk = 1
    has_log_prob = True
    units: Tensor | None

    def __init__(self, spec: PolicySpec, *args: Any, **named: Any) -> None:
        super().__init__(*args, **named)
        self.spec = spec
        self.register_buffer("units", None)

    @abstractmethod
    def act(self, inputs: Inputs) -> Tensor:
        """(B, chunk, A) the mean actions, or the logits of discrete ones."""

    def reset(self) -> None:
        """Forget the last episode, before it is rolled out in another."""

    def loss(self, inputs: Inputs, actions: Tensor) -> Tensor:
        """(B,) what cloning ``actions`` (B, chunk, A) minimises, as a mean over the chunk."""
        outputs = self.act(inputs)
        if sizes := self.spec.action_sizes:
            log_probs = torch.cat([part.log_softmax(-1) for part in outputs.split(sizes, -1)], -1)
            return -(actions * log_probs).sum(-1).mean(-1)
        return (outputs - actions).square().sum(-1).mean(-1)

    def log_prob(self, inputs: Inputs, actions: Tensor, stds: Tensor) -> Tensor:
        """(B,) as a mean over the chunk, where the data suggests a spread of ``stds`` (A,)."""
        if self.spec.action_sizes:
            return -self.loss(inputs, actions)
        errors = (actions - self.act(inputs)) / stds
        return (-0.5 * errors.square() - (stds * math.sqrt(2 * math.pi)).log()).sum(-1).mean(-1)

    def expected(self, outputs: Tensor) -> Tensor:
        """The mean sample, from the ``outputs`` of ``act``."""
        sizes = self.spec.action_sizes
        return torch.cat([part.softmax(-1) for part in outputs.split(sizes, -1)], -1) if sizes else outputs

    def fit_scales(self, columns: Mapping[str, Tensor]) -> None:
        """Take note of the range of the training steps' ``state`` (N, D)."""

    def set_units(self, origin: Tensor, unit: Tensor) -> None:
        """Once it is trained, make its policy take the action ``origin + unit × act``."""
        self.units = torch.stack([origin, unit])

    def planner(self) -> Callable[[Inputs], Tensor]:
        """``act``, in the dataset's units, for use once training is over."""
        units = self.units
        return self.act if units is None else lambda inputs: units[0] + units[1] * self.act(inputs)

    def forward(self, observations: Tensor, frames: Any = None) -> Tensor:
        """The first action (..., A) of episodes that start at ``observations`` (..., D) and their ``frames``."""
        states = torch.as_tensor(observations).to(next(self.parameters()))
        if self.spec.observation_columns is None and states.shape[-1:] != (width := len(self.spec.columns),):
            raise PrefkitError(
                f"This policy takes observations of {width} fields, not of shape {tuple(states.shape)}. "
                "If they come from a PairDataset, give that keep_leaking=True, so that it keeps all fields."
            )
        steps, seen = states.shape[:-1], self.spec.observed(states, frames)
        latest = {name: each.reshape(steps.numel(), 1, *each.shape[len(steps) :]) for name, each in seen.items()}
        actions = self.planner()({name: each.repeat_interleave(self.history, 1) for name, each in latest.items()})
        return actions[:, 0].reshape(*steps, actions.shape[-1])


class Encoder(nn.Module):
    """The reward models' encoder, or one layer on a pretrained model's features.

    It reads how they differ from the usual, in which a small object stands out from a fixed camera's background.
    """

    usual: Tensor
    spread: Tensor

    def __init__(self, spec: InputFields) -> None:
        super().__init__()
        size = spec.frame_size
        self._name, shape = ("frames", (*size, 3)) if size else ("features", (spec.image_features,))
        self.network = FrameEncoder(size, "flatten", CODES) if size else feature_trunk(spec.image_features, CODES)
        self.register_buffer("usual", torch.zeros(shape))
        self.register_buffer("spread", torch.ones(()))

    def fit(self, sample: Tensor) -> None:
        self.usual.copy_(sample.mean(0))
        self.spread.copy_((sample - sample.mean(0)).std().clamp(min=1e-3))

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """(..., CODES)."""
        return self.network(self._unusual(inputs))

    def outline(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """What a decoder should redraw from the codes: a coarse copy of the frame, or the features themselves."""
        values = self._unusual(inputs)
        if self._name == "features":
            return values
        return avg_pool2d(values.flatten(0, 1).permute(0, 3, 1, 2), _OUTLINE).reshape(*values.shape[:2], -1)

    def _unusual(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return (inputs[self._name] - self.usual).div_(self.spread)


def new_decoder(spec: InputFields) -> nn.Module:
    """From the state's columns and the codes to an outline. So the codes need not tell where the robot is."""
    outputs = 3 * math.prod(side // _OUTLINE for side in spec.frame_size) if spec.frame_size else spec.image_features
    inputs = len(spec.columns) + CODES
    return nn.Sequential(nn.Linear(inputs, _DECODER_WIDTH), nn.ReLU(), nn.Linear(_DECODER_WIDTH, outputs))


class MLPActor(Actor, MLP):
    """Two hidden layers, from the present state and an ``encoder``'s codes of any frames to a chunk of actions.

    Once the encoder is frozen, training gives it those ``codes`` in place of the frames.
    """

    def __init__(self, spec: PolicySpec) -> None:
        outputs = spec.chunk * sum(spec.action_sizes or [len(spec.action_fields)])
        width = len(spec.columns) + (CODES if spec.sees_frames else 0)
        super().__init__(spec, width, [spec.hidden_size] * 2, outputs, unit_free=spec.unit_free)
        self.register_buffer("squashed", torch.tensor(True) if spec.squashed else None)
        self.chunk, self.encoder = spec.chunk, Encoder(spec) if spec.sees_frames else None

    def act(self, inputs: Inputs) -> Tensor:
        outputs = MLP.forward(self, self._numbers(inputs)).unflatten(-1, (self.chunk, -1))
        return outputs.tanh() if self.spec.squashed else outputs

    def _numbers(self, inputs: Inputs) -> Tensor:
        if self.encoder is None:
            return inputs["state"][:, -1]
        return torch.cat([inputs["state"], inputs["codes"] if "codes" in inputs else self.encoder(inputs)], -1)[:, -1]

    def fit_scales(self, columns: Mapping[str, Tensor]) -> None:
        if self.spec.columns:
            self.standardize.fit(columns["state"])

    def features(self, inputs: Inputs) -> Tensor:
        """(B, F) by which a linear model can tell situations apart."""
        return self.hidden[0](self.standardize(self._numbers(inputs))).relu()

    @torch.no_grad()
    def set_units(self, origin: Tensor, unit: Tensor) -> None:
        """They go into the last layer, so that the stored weights act in the dataset's units, unless tanh follows."""
        if self.spec.squashed:
            super().set_units(origin, unit)
            return
        weight, bias = self.output.parameters()
        weight.mul_(unit.repeat(self.chunk)[:, None])
        bias.mul_(unit.repeat(self.chunk)).add_(origin.repeat(self.chunk))

    def planner(self) -> Callable[[Inputs], Tensor]:
        """A rollout asks for one step at a time, of which looking up submodules would take most."""
        if self.encoder or self.chunk > 1:
            return super().planner()
        mean, scale, limit = self.standardize.mean, self.standardize.scale, input_limit(self.spec.unit_free)
        first, second, last = (tuple(layer.parameters()) for layer in (*self.hidden, self.output))
        units = self.units

        def plan(inputs: Inputs) -> Tensor:
            features = linear(((inputs["state"] - mean) / scale).clamp(-limit, limit), *first).relu_()
            outputs = linear(linear(features, *second).relu_(), *last)
            outputs = outputs.tanh() if self.spec.squashed else outputs
            return outputs if units is None else units[0] + units[1] * outputs

        return plan


def new_critic(spec: PolicySpec, width: int) -> MLP:
    """A network from inputs (..., ``width``) to one number (..., 1), such as a reward or a value."""
    return MLP(width, [spec.hidden_size] * 2, 1, unit_free=spec.unit_free)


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
        with seeded(seed, torch.device("cpu")):
            drawn.append([weights for weights in built(source, spec).parameters() if weights.ndim > 1])
    return sum(a.numel() * (1 if a.equal(b) else -1) for a, b in zip(*drawn, strict=True)) > 0


class UserActor(Actor):
    """A user's ``network``, whose actions are converted to and from the units that are learned."""

    def __init__(self, spec: PolicySpec, network: Any, *, trained: bool = False) -> None:
        super().__init__(spec)
        self._trained = trained
        self.network, self.chunk, self.history = network, spec.chunk, getattr(network, "history", 1)
        self._losses = [part for part in ("loss", "log_prob") if callable(getattr(network, part, None))]
        self.has_log_prob = "log_prob" in self._losses
        self.register_buffer("conversion", None, persistent=False)
        if not callable(getattr(network, "act", None)):
            raise PrefkitError(f"The network {spec.network} lacks act(inputs). Give it that method.")
        if not self._losses:
            raise PrefkitError(
                f"The network {spec.network} lacks both log_prob and loss. Give it one of those methods."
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
        if "loss" in self._losses:
            return self._call("loss", inputs, actions)
        return -self._call("log_prob", inputs, actions) / self.chunk

    def log_prob(self, inputs: Inputs, actions: Tensor, stds: Tensor) -> Tensor:
        """The spread is the network's own. A density changes with the units of what it is a density of."""
        unit = self.conversion[1]
        stretch = unit.where(unit < IGNORED, 1).log().sum()
        return self._call("log_prob", inputs, actions) / self.chunk + stretch

    def check(self, inputs: Inputs, actions: Tensor) -> None:
        """Try each part on a batch, so that a fault is named before training."""
        with torch.no_grad():
            found = {"act": self.eval().act(inputs)}
        found |= {part: self._call(part, inputs, actions) for part in self._losses}
        for part, values in found.items():
            if not values.isfinite().all():
                raise PrefkitError(f"The {part} of {self.spec.network} gives NaN or infinity on the dataset's steps.")
            if part != "act" and not values.requires_grad:
                raise PrefkitError(f"The {part} of {self.spec.network} has no gradient. Check for detach or freezing.")

    def _call(self, part: str, inputs: Inputs, *actions: Tensor) -> Tensor:
        """A method of the network, which gets any ``actions`` in the dataset's units."""
        shape: tuple[int, ...] = (len(inputs["state"]),)
        if part == "act":
            shape += self.chunk, sum(self.spec.action_sizes or [len(self.spec.action_fields)])
        else:
            origin, unit = self.conversion
            actions = (origin + unit * (unit < IGNORED) * actions[0],)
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
            raise PrefkitError(f"The {part} of {self.spec.network} should have shape {shape} ({meaning}), not {found}.")
        return result


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {brief(error)}"
