"""The names of the columns into which Gymnasium flattens a space."""

from collections.abc import Iterator
from typing import Any

from gymnasium import spaces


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
