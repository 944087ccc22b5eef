"""Finding the folders of a user's machine in what is about to be published."""

import re
from collections.abc import Iterator
from typing import Any

_NAME = r"""[^/\\'",\s]+(?: [^/\\'",\s.~-][^/\\'",\s]*){0,8}"""
"""A folder's name may have spaces, but no word of it begins as a flag or another path does."""
_ROOT = rf"(?<![\w./\\:)\]>-])(?:(?:~[\w.-]*|\.\.)/|/(?={_NAME}/)|[A-Za-z]:\\+)"
_FOLDERS = re.compile(rf"(?:{_ROOT}|(?<=\bsb3:)|(?<=\bvlm/)/|(?<=\bfile://)/)(?:(?:{_NAME})?[/\\])*")
"""All of a path but its last name. A relative path cannot be told from a Hub id, unless it is a checkpoint's."""


def without_paths(value: Any) -> Any:
    """A JSON value in whose texts and keys each path is cut down to its last name."""
    if isinstance(value, dict):
        return {without_paths(key): without_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(without_paths, value))
    return _FOLDERS.sub("", value) if isinstance(value, str) else value


def local_folders(value: Any) -> Iterator[str]:
    """The folders that :func:`without_paths` would cut from a JSON value."""
    if isinstance(value, str):
        yield from filter(None, _FOLDERS.findall(value))
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from local_folders(item)
