"""An environment's observations or actions, as the columns that a model was trained on."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from data_cards.base.errors import PrefkitError
from data_cards.format.records import Floats
from data_cards.format.spaces import NUMERIC, ActionColumns, leaves, space_fields
from trainer.core.fields import ModelFields


def column_reader(space: Any, fields: Sequence[str], what: str) -> Callable[[Any], Floats]:
    """An array that has the model's width is taken as it is, and a Dict's parts are matched to ``fields`` by name."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        # An import stores a choice as its number, and a rollout stores it one-hot.
        parts = {name: math.prod(leaf.shape or ()) for name, leaf in leaves(space) if isinstance(leaf, NUMERIC)}
        plain = [f"{name}_{n}" for name, width in parts.items() for n in range(width)]
        if isinstance(space, spaces.Tuple) and len(plain) == len(fields):
            return partial(_numbers, space)
    if isinstance(space, spaces.Dict):
        if {name.replace("/", ".") for name in fields} <= {*plain}:
            order = _places(fields, plain, space, what)
            return lambda value: _numbers(space, value)[order]
        order = _places(fields, space_fields(space, what), space, what)
        return lambda value: np.asarray(spaces.flatten(space, value))[order]
    if isinstance(space, spaces.Space) and space.shape != (len(fields),) and _flat_width(space) == len(fields):
        return lambda value: np.array(spaces.flatten(space, value))
    if space.shape is None or math.prod(space.shape) != len(fields):
        raise PrefkitError(f"This reward model takes {what}s of {len(fields)} fields, and the environment has {space}.")
    return lambda value: np.array(value).ravel()


def action_reader(space: Any, spec: ModelFields) -> Callable[[Any], Floats]:
    """As :func:`column_reader`, with each number clipped to its bounds, and each choice counted from 0."""
    fields, sizes = spec.action_fields, spec.action_sizes
    if sizes is None and not isinstance(space, spaces.Dict | spaces.Tuple):
        read = column_reader(space, fields, "action")
        return lambda action: read(np.clip(action, space.low, space.high) if isinstance(space, spaces.Box) else action)
    layout = ActionColumns(space)
    by_name = isinstance(space, spaces.Dict)
    order = _places(fields, layout.fields, space, "action") if by_name else list(range(len(layout.fields)))
    if sizes and sizes != (layout.sizes and [layout.sizes[place] for place in order]):
        raise PrefkitError(f"This reward model takes one of {' × '.join(map(str, sizes))} actions, not {space}.")
    if len(order) != len(fields):
        raise PrefkitError(f"This reward model takes actions of {len(fields)} fields, and the environment has {space}.")
    return lambda action: layout.nearest(layout.columns(action))[order]


def _places(fields: Sequence[str], names: list[str], space: spaces.Dict, what: str) -> list[int]:
    places, wanted = {name: place for place, name in enumerate(names)}, [name.replace("/", ".") for name in fields]
    if missing := [name for name in wanted if name not in places]:
        raise PrefkitError(
            f"This reward model reads {missing[0]}, and the environment's {what} has {', '.join(space)}. "
            "Wrap the environment so that it gives a flat array, in the order of the dataset's fields."
        )
    return [places[name] for name in wanted]


def _numbers(space: spaces.Space[Any], value: Any) -> Floats:
    """Those of every part, without any text."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return np.concatenate([_numbers(part, value[key]) for key, part in parts])
    return np.ravel(value) if isinstance(space, NUMERIC) else np.zeros(0)


def _flat_width(space: spaces.Space[Any]) -> int | None:
    try:
        return spaces.flatdim(space)
    except (NotImplementedError, ValueError):
        return None
