"""An environment's observations or actions, as the columns that a model was trained on."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from data_cards.base.errors import PrefkitError
from data_cards.format.records import Floats
from data_cards.format.spaces import space_fields


def column_reader(space: Any, fields: Sequence[str], what: str) -> Callable[[Any], Floats]:
    """An array that has the model's width is taken as it is, and a Dict's parts are matched to ``fields`` by name."""
    if isinstance(space, spaces.Dict):
        places = {name: place for place, name in enumerate(space_fields(space, what))}
        wanted = [name.replace("/", ".") for name in fields]
        if missing := [name for name in wanted if name not in places]:
            raise PrefkitError(
                f"This reward model reads {missing[0]}, and the environment's {what} has {', '.join(space)}. "
                "Wrap the environment so that it gives a flat array, in the order of the dataset's fields."
            )
        order = [places[name] for name in wanted]
        return lambda value: np.asarray(spaces.flatten(space, value))[order]
    if isinstance(space, spaces.Space) and space.shape != (len(fields),) and _flat_width(space) == len(fields):
        return lambda value: np.array(spaces.flatten(space, value))
    if space.shape is None or math.prod(space.shape) != len(fields):
        raise PrefkitError(f"This reward model takes {what}s of {len(fields)} fields, and the environment has {space}.")
    return lambda value: np.array(value).ravel()


def _flat_width(space: spaces.Space[Any]) -> int | None:
    try:
        return spaces.flatdim(space)
    except (NotImplementedError, ValueError):
        return None
