"""Making users' text safe to pass on: without their machine's paths, and never as a formula in a spreadsheet."""

import re
from collections.abc import Iterator
from typing import Any

_NAME = r"""[^/\\'",<>\s]+(?: [^/\\'",<>\s.~-][^/\\'",<>\s]*){0,8}"""
"""A folder's name may have spaces, but no word of it begins as a flag or another path does."""
_ROOT = rf"(?<![\w./\\)\]>-])(?:(?:~[\w.-]*|\.\.)/|/(?={_NAME}/)|[A-Za-z]:\\+)"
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


_MARKED = ("=", "+", "-", "@", "\t", "\r", "'")
"""What a spreadsheet takes for the start of a formula, and the mark itself, so that escaping can be undone."""


def escape_cell(text: str) -> str:
    """Put one apostrophe before text that a spreadsheet would evaluate, or that starts with an apostrophe."""
    return f"'{text}" if text.startswith(_MARKED) else text


def unescape_cell(cell: str) -> str:
    """Undo :func:`escape_cell`. An apostrophe that it would not have written, as in ``'tis``, stays."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_MARKED) else cell
