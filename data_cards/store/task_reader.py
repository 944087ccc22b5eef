"""Reading a dataset task by task, at a cost that does not grow with the tasks."""

import functools
import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter

from data_cards.base.errors import PrefkitError
from data_cards.format import schema
from data_cards.format.folders import SPLITS, label_config
from data_cards.format.manifest import Manifest
from data_cards.format.records import Episode, Ints, Pair
from data_cards.format.schema import EncodedFile
from data_cards.store.reader import Dataset
from data_cards.store.writer import Draft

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

    def get(self, key: str, kind: Any, count: Callable[[], _Value]) -> _Value:
        """``count()``, or what it gave before. ``kind`` is its type, made of dataclasses and JSON values."""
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


_HELD_BYTES = 256 << 20
"""Of episode shards that several tasks share, and that are therefore kept for the next one."""
_ROWS = 20_000
_Read = tuple[str, tuple[str, ...] | None]
"""A shard, and the columns that were read of it."""


def iter_pairs(table: pa.Table) -> Iterator[Pair]:
    """A few at a time, as records take several times the memory of their table."""
    for start in range(0, len(table), _ROWS):
        yield from schema.table_to_pairs(table.slice(start, _ROWS))


class TaskReader:
    """The shards of episodes and of label sets are listed by task once, and one that tasks share is read once."""

    def __init__(self, dataset: Dataset, memo: Memo | None = None) -> None:
        self.dataset, self.memo = dataset, memo or Memo()
        self._paths: dict[tuple[str, str, str], list[str]] = defaultdict(list)
        self._shared: dict[_Read, tuple[pa.Table, dict[str, Ints]]] = {}
        self._held: dict[_Read, int] = {}
        manifest = dataset.manifest
        for config, split in itertools.product(("episodes", *map(label_config, dataset.label_sets)), dataset.splits):
            for path in manifest.shards(config, split):
                for task in dict.fromkeys(manifest.files[path].tasks or manifest.tasks):
                    self._paths[config, split, task].append(path)
        self.tasks = [task for task in manifest.tasks if self.splits(task)]
        """Those that have episodes."""

    def splits(self, task: str) -> list[str]:
        """Those in which ``task`` has episodes."""
        return [split for split in SPLITS if ("episodes", split, task) in self._paths]

    def checksums(self, config: str, task: str) -> list[str]:
        """They change whenever the rows of ``task`` in a folder do."""
        files = self.dataset.manifest.files
        return [path + files[path].sha256 for split in SPLITS for path in self._paths.get((config, split, task), ())]

    def columns(self, labels: str, splits: Sequence[str], task: str, names: Sequence[str]) -> list[list[Any]]:
        """The named columns of a label set, each as a list."""
        tables = [table for split in splits for table in self._tables(labels, split, task, tuple(names))]
        return [[value for table in tables for value in table[name].to_pylist()] for name in names]

    def pairs(self, labels: str, split: str, task: str) -> Iterator[Pair]:
        return (pair for table in self._tables(labels, split, task, None) for pair in iter_pairs(table))

    def episode_ids(self, task: str) -> dict[str, list[str]]:
        """By shard."""

        def read() -> dict[str, list[str]]:
            paths = (path for split in SPLITS for path in self._paths.get(("episodes", split, task), ()))
            return {path: self._rows(path, task, ("episode_id",))["episode_id"].to_pylist() for path in paths}

        return self.memo.get(key_of("episode ids", task, self.checksums("episodes", task)), dict[str, list[str]], read)

    def episodes(
        self, split: str, task: str, arrays: Collection[str] | None, ids: Container[str] | None = None
    ) -> Iterator[Episode]:
        """As :meth:`Dataset.iter_episodes`. With ``ids``, only those, and shards that have none are not read."""
        columns = tuple(schema.episode_columns(arrays))
        held = {} if ids is None else self.episode_ids(task)
        for path in self._paths.get(("episodes", split, task), ()):
            if ids is None:
                yield from self.dataset.read_episodes(path, self._rows(path, task, columns))
            elif rows := [row for row, name in enumerate(held[path]) if name in ids]:
                yield from self.dataset.read_episodes(path, self._rows(path, task, columns).take(rows))

    def _tables(self, labels: str, split: str, task: str, columns: tuple[str, ...] | None) -> Iterator[pa.Table]:
        return (self._rows(path, task, columns) for path in self._paths.get((label_config(labels), split, task), ()))

    def _rows(self, path: str, task: str, columns: tuple[str, ...] | None) -> pa.Table:
        if self.dataset.manifest.files[path].tasks == [task]:
            return self.dataset.read_table(path, None if columns is None else list(columns))
        if (read := (path, columns)) not in self._shared:
            table = self.dataset.read_table(path, None if columns is None else list(dict.fromkeys(("task", *columns))))
            rows = defaultdict(list)
            for row, name in enumerate(table["task"].to_pylist()):
                rows[name].append(row)
            if path.startswith("episodes/"):
                while self._held and sum(self._held.values()) + table.nbytes > _HELD_BYTES:
                    del self._shared[oldest := next(iter(self._held))], self._held[oldest]
                self._held[read] = table.nbytes
            self._shared[read] = table, {name: np.array(found) for name, found in rows.items()}
        table, by_task = self._shared[read]
        return table.take(by_task[task]) if task in by_task else table.slice(0, 0)
