"""Figures that were counted from a dataset's shards, kept so that the next card counts only what has changed."""

import functools
import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from data_cards.base.errors import PrefkitError
from data_cards.base.files import STATE_FOLDER, write_atomically
from data_cards.format.manifest import Manifest

_FILE = f"{STATE_FOLDER}/figures"
_CODE = f"prefkit {metadata.version('prefkit')}".encode()
_Value = TypeVar("_Value")
_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


class Memo:
    """A key holds all that its value was counted from, with shards as their checksums. So no entry is ever stale."""

    def __init__(self, stored: dict[str, Any] | None = None) -> None:
        self._stored = stored or {}
        self._used: dict[str, Any] = {}

    def has(self, key: str) -> bool:
        return key in self._stored

    def get(self, key: str, kind: type[_Value], count: Callable[[], _Value]) -> _Value:
        """``count()``, or what it gave before. ``kind`` is made of dataclasses and JSON values."""
        if key not in self._stored:
            self._stored[key] = json.loads(json.dumps(count(), default=vars))
        self._used[key] = self._stored[key]
        value: _Value = _adapter(kind).validate_python(self._used[key])
        return value

    @classmethod
    def load(cls, root: Path) -> "Memo":
        """Empty where the file is missing, is damaged, or was written by another version."""
        with suppress(OSError):
            seal, _, content = (root / _FILE).read_bytes().partition(b"\n")
            if seal == _seal(content):
                return cls(json.loads(content))
        return cls()

    def save(self, root: Path) -> None:
        """Keep the entries that were asked for. Where that fails, they are counted again."""
        content = json.dumps(self._used).encode()
        with suppress(PrefkitError):
            write_atomically(root / _FILE, _seal(content) + b"\n" + content)


def forget_figures(root: Path) -> None:
    Memo().save(root)


def key_of(*parts: object) -> str:
    """A key made of JSON values."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def folder_key(manifest: Manifest, config: str) -> str:
    """It changes with the rows of a folder, and with what the manifest says of their tasks."""
    shards = [(path, manifest.files[path].sha256) for path in manifest.shards(config)]
    return key_of(shards, [(task, info.model_dump_json()) for task, info in manifest.tasks.items()])


def _seal(content: bytes) -> bytes:
    return hashlib.sha256(_CODE + content).hexdigest().encode()
