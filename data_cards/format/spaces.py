"""Gymnasium's spaces as the columns of a dataset."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from data_cards.base import limits
from data_cards.base.errors import PrefkitError
from data_cards.format.facts import ActionSpace
from data_cards.format.records import Floats

NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def leaves(space: spaces.Space[Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, spaces.Space[Any]]]:
    """The parts of a space, with their dotted names, in the order in which they are flattened."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(part, (*path, str(key)))
    else:
        yield ".".join(path), space


def space_fields(space: spaces.Space[Any], whole: str) -> list[str]:
    """``whole`` names a space that has no parts."""
    return [f"{name or whole}_{n}" for name, leaf in leaves(space) for n in range(spaces.flatdim(leaf))]


class ActionColumns:
    """An environment's actions as a dataset stores them: a column for each number, with choices counted from 0."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self._space, parts = space, list(leaves(space))
        if not parts or not all(isinstance(leaf, NUMERIC) for _, leaf in parts):
            raise PrefkitError(f"The action space {space} has no columns. Wrap the environment to take numbers.")
        least, most = np.concatenate([_bounds(leaf) for _, leaf in parts], axis=1)
        widths = [math.prod(leaf.shape or ()) for _, leaf in parts]
        self.whole = np.repeat([np.dtype(leaf.dtype).kind != "f" for _, leaf in parts], widths)
        """Which columns are choices."""
        self._first = np.where(self.whole, least, 0)
        self.low, self.high = least - self._first, most - self._first
        if (choices := (self.high[self.whole] + 1).sum()) > limits.DISCRETE_ACTIONS:
            raise PrefkitError(
                f"The action space {space} has {choices:,.0f} choices, past the limit of {limits.DISCRETE_ACTIONS:,}. "
                "If its numbers are amounts, wrap the environment to take a Box of floats."
            )
        self.sizes = [int(last) + 1 for last in self.high] if self.whole.all() else None
        self.fields = [f"{name or 'action'}_{n}" for (name, _), w in zip(parts, widths, strict=True) for n in range(w)]
        if isinstance(space, spaces.Discrete):
            self.fields, self.stored = ["action"], ActionSpace(kind="discrete", n=int(space.n))
        elif self.sizes:
            self.stored = ActionSpace(kind="multi_discrete", sizes=self.sizes)
        else:
            self.stored = ActionSpace(kind="box", low=self.low.tolist(), high=self.high.tolist())

    def columns(self, action: Any) -> Floats:
        """(A,) from an action of the environment."""
        return (flat_numbers(self._space, action) - self._first).astype(np.float32)

    def nearest(self, columns: Floats) -> Floats:
        """(A,) within the bounds, and whole where they are choices."""
        within: Floats = np.minimum(np.maximum(columns, self.low), self.high)
        return np.rint(within, out=within, where=self.whole)

    def action(self, columns: Floats) -> Any:
        """The environment's action that is nearest to ``columns`` (A,)."""
        return _nested(self._space, iter((self.nearest(columns) + self._first).tolist()))


def _bounds(leaf: Any) -> Floats:
    """(2, width), in float64."""
    if isinstance(leaf, spaces.Box):
        least, most = leaf.low, leaf.high
    elif isinstance(leaf, spaces.MultiBinary):
        least, most = np.zeros(leaf.shape), np.ones(leaf.shape)
    else:
        least, most = leaf.start, leaf.start + (leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec) - 1
    return np.array([least, most], np.float64).reshape(2, -1)


def flat_numbers(space: spaces.Space[Any], value: Any) -> Floats:
    """Those of every part of a ``value`` of ``space``, without any text."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return np.concatenate([flat_numbers(part, value[key]) for key, part in parts])
    return np.ravel(value) if isinstance(space, NUMERIC) else np.zeros(0)


def _nested(space: Any, numbers: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Discrete):
        return int(next(numbers))
    if isinstance(space, NUMERIC):
        return np.fromiter(numbers, space.dtype, math.prod(space.shape or ())).reshape(space.shape or ())
    if isinstance(space, spaces.Dict):
        return {key: _nested(part, numbers) for key, part in space.items()}
    return tuple(_nested(part, numbers) for part in space)
