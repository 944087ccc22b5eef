"""Figures that were counted from a dataset's shards, kept so that the next card counts only what has changed."""

import functools
import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from typing import Any, Self, TypeVar

from pydantic import TypeAdapter

from data_cards.base.errors import PrefkitError
from data_cards.format.manifest import Manifest
from data_cards.store.draft import Draft
from data_cards.store.reader import Dataset
from data_cards.store.shards import EncodedFile

_FILE = "assets/card-figures-"
"""They are a file of the dataset, so that a download has them too."""
_CODE = f"prefkit {metadata.version('prefkit')}"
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
    def load(cls, dataset: Dataset) -> Self:
        """Empty where the file is missing, is damaged, or was written by another version."""
        for path in _files(dataset.manifest):
            with suppress(PrefkitError, ValueError, LookupError, TypeError):
                return cls(json.loads(dataset.read_file(path))[_CODE])
        return cls()

    def save(self, draft: Draft) -> None:
        """Keep the entries that were asked for, in a file that is named after them."""
        content = json.dumps({_CODE: dict(sorted(self._used.items()))}).encode()
        forget_figures(draft)
        with suppress(PrefkitError):  # They are then counted again.
            draft.add_file(EncodedFile(f"{_FILE}{hashlib.sha256(content).hexdigest()[:8]}.json", content))


def forget_figures(draft: Draft) -> None:
    for path in _files(draft.manifest):
        draft.remove_file(path)


def _files(manifest: Manifest) -> list[str]:
    return [path for path in manifest.files if path.startswith(_FILE)]


def key_of(*parts: object) -> str:
    """A key made of JSON values."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def folder_key(manifest: Manifest, config: str) -> str:
    """It changes with the rows of a folder, and with what the manifest says of their tasks."""
    shards = [(path, manifest.files[path].sha256) for path in manifest.shards(config)]
    return key_of(shards, [(task, info.model_dump_json()) for task, info in manifest.tasks.items()])
