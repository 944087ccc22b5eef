"""Paths among an environment's arguments. A dataset stores a name for each, and this machine remembers its place."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from data_cards.base.errors import PrefkitError
from data_cards.base.files import cache_folder, write_atomically
from data_cards.base.text import local_folders

_STORED = re.compile(r"local-([0-9a-f]{12}):([^/\\]*)")


def with_names(arguments: Any) -> Any:
    """With ``local-KEY:robot.xml`` in place of ``/home/me/robot.xml``."""
    return _with_texts(arguments, _name)


def with_paths(arguments: Any) -> Any:
    """The reverse. Another machine finds each name in its current folder."""
    return _with_texts(arguments, _path)


def _name(text: str) -> str:
    if not any(local_folders(text)):
        return text
    key = hashlib.sha256(text.encode()).hexdigest()[:12]
    write_atomically(cache_folder() / "paths" / key, text.encode())
    last = re.split(r"[/\\]", text.rstrip("/\\"))[-1]
    return f"local-{key}:{'home' if last == Path.home().name else last}"


def _path(text: str) -> str:
    if not (stored := _STORED.fullmatch(text)):
        return text
    key, name = stored.groups()
    if (record := cache_folder() / "paths" / key).is_file():
        remembered = record.read_bytes().decode()
        if Path(remembered).exists() or not Path(name).exists():
            return remembered
    if not Path(name).exists():
        raise PrefkitError(
            f"The environment needs {name}, from the machine that made the dataset. "
            "Put that file or folder, or a link to it, in the current folder."
        )
    return str(Path(name).absolute())


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_with_texts(key, change): _with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
