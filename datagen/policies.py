"""Behaviour policies: what any simulator asks of one, and those that work in all."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from data_cards.base.errors import PrefkitError
from data_cards.base.plugins import code_digest, load_callable
from data_cards.format.records import Floats

_LARGEST = 1e36
"""Samples are drawn and stored as float32, which ends soon after this."""
_loaded_digest = functools.cache(code_digest)  # A worker imports a module once, so later edits do not reach it.


Gaussian = Callable[[Floats], tuple[Floats, Floats | float]]
"""Gives the mean and the standard deviation of the action to take in an observation."""


class BehaviorPolicy(Protocol):
    """A small, comparable description of a policy, which any worker can start."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    def start(self, task: str, rng: np.random.Generator) -> Gaussian:
        """The policy for one episode. Whatever it draws for that episode comes from ``rng``."""


@dataclass(frozen=True)
class RandomPolicy:
    name: str
    means: tuple[float, ...]
    stds: tuple[float, ...]

    @classmethod
    def within(cls, name: str, low: Floats, high: Floats) -> Self:
        """A standard deviation of half the range. An action without bounds counts as one between -1 and 1."""
        bounded = np.isfinite(low) & np.isfinite(high) & (low < high)
        low, high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
        return cls(name, tuple((low + high) / 2), tuple((high - low) / 2))

    @property
    def description(self) -> str:
        return "Gaussian noise around the middle of the action space."

    def start(self, task: str, rng: np.random.Generator) -> Gaussian:
        return lambda observation: (np.array(self.means), np.array(self.stds))


@dataclass(frozen=True)
class FixedPolicy:
    """A controller, with no noise that a float32 action could show."""

    act: Callable[[Floats], Floats]
    name: str = "learned"
    description: str = "A learned policy's mean action."

    def start(self, task: str, rng: np.random.Generator) -> Gaussian:
        return lambda observation: (self.act(observation), 1 / _LARGEST)


@dataclass(frozen=True)
class UserPolicy:
    """Calls ``callable(observation) -> (mean, std)``, adding ``task=`` if it has that parameter."""

    name: str
    width: int
    """Of an action."""
    digest: str | None = None
    """That of the code which the dataset records. A worker that finds other code refuses it."""

    @property
    def description(self) -> str:
        return "A Gaussian policy from the module that its name gives."

    def start(self, task: str, rng: np.random.Generator) -> Gaussian:
        function = load_callable(self.name)
        require_code(self.name, self.digest)
        if "task" in inspect.signature(function).parameters:
            function = functools.partial(function, task=task)

        return lambda seen: checked_gaussian(
            self.name, guarded(self.name, function, seen.astype(np.float32)), self.width
        )


def guarded(name: str, policy: Callable[[Any], object], observation: Any) -> object:
    """What a user's policy answers."""
    try:
        return policy(observation)
    except Exception as error:
        raise PrefkitError(f"The policy {name} raised {type(error).__name__}: {error}") from None


def checked_gaussian(name: str, answer: object, width: int) -> tuple[Floats, Floats]:
    shape = (width,)
    wanted = f"It should return (mean, std), with mean of shape {shape} and std a positive number or as many."
    try:
        mean, std = (np.asarray(part, dtype=np.float64) for part in answer)  # type: ignore[attr-defined]
    except (TypeError, ValueError, RuntimeError):
        raise PrefkitError(f"The policy {name} did not return two arrays. {wanted}") from None
    if mean.shape != shape or std.shape not in ((), shape):
        raise PrefkitError(f"The policy {name} returned shapes {mean.shape} and {std.shape}. {wanted}")
    if not (np.abs(mean).max() < _LARGEST and np.abs(std).max() < _LARGEST):
        raise PrefkitError(f"The policy {name} returned NaN, or a number past {_LARGEST:g}. {wanted}")
    if (std < 1 / _LARGEST).any():
        raise PrefkitError(f"The policy {name} returned a std of {std.min():g}. {wanted}")
    return mean, std


def require_code(reference: str, digest: str | None) -> None:
    """Refuse, in a worker, other code than the dataset records."""
    if digest is not None and _loaded_digest(reference) != digest:
        raise PrefkitError(
            f"A worker found other code for {reference} than this command began with. "
            "Undo the edit, or give every node the same files, and run the command again."
        )
