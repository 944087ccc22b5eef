"""A user's own Gaussian policy, named as ``module:callable``."""

import functools
import inspect
from dataclasses import dataclass

import numpy as np

from data_cards.errors import PrefkitError
from data_cards.plugins import code_digest, load_callable
from data_cards.records import Floats
from datagen.metaworld.behavior import Gaussian
from datagen.metaworld.tasks import ACTION_FIELDS

_SHAPE = (len(ACTION_FIELDS),)
_LARGEST = 1e36
"""Samples are drawn and stored as float32, which ends soon after this."""
_loaded_digest = functools.cache(code_digest)  # A worker imports a module once, so later edits do not reach it.


@dataclass(frozen=True)
class UserPolicy:
    """Calls ``callable(observation) -> (mean, std)``, adding ``task=`` if it has that parameter."""

    name: str
    digest: str | None = None
    """That of the code which the dataset records. A worker that finds other code refuses it."""

    @property
    def description(self) -> str:
        return "A Gaussian policy from the module that its name gives."

    def start(self, task: str, rng: np.random.Generator) -> Gaussian:
        function = load_callable(self.name)
        if self.digest is not None and _loaded_digest(self.name) != self.digest:
            raise PrefkitError(
                f"A worker found other code for {self.name} than this command began with. "
                "Undo the edit, or give every node the same files, and run the command again."
            )
        if "task" in inspect.signature(function).parameters:
            function = functools.partial(function, task=task)

        def act(observation: Floats) -> tuple[Floats, Floats]:
            try:
                answer = function(observation.astype(np.float32))
            except Exception as error:
                raise PrefkitError(f"The policy {self.name} raised {type(error).__name__}: {error}") from None
            return self._checked(answer)

        return act

    def _checked(self, answer: object) -> tuple[Floats, Floats]:
        wanted = f"It should return (mean, std), with mean of shape {_SHAPE} and std a positive number or as many."
        try:
            mean, std = (np.asarray(part, dtype=np.float64) for part in answer)  # type: ignore[attr-defined]
        except (TypeError, ValueError, RuntimeError):
            raise PrefkitError(f"The policy {self.name} did not return two arrays. {wanted}") from None
        if mean.shape != _SHAPE or std.shape not in ((), _SHAPE):
            raise PrefkitError(f"The policy {self.name} returned shapes {mean.shape} and {std.shape}. {wanted}")
        if not (np.abs(mean).max() < _LARGEST and np.abs(std).max() < _LARGEST):
            raise PrefkitError(f"The policy {self.name} returned NaN, or a number past {_LARGEST:g}. {wanted}")
        if (std < 1 / _LARGEST).any():
            raise PrefkitError(f"The policy {self.name} returned a std of {std.min():g}. {wanted}")
        return mean, std
