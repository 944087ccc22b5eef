"""Reading a dataset task by task, at a cost that does not grow with the tasks."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from data_cards.format import schema
from data_cards.format.folders import SPLITS, label_config
from data_cards.format.records import Episode, Ints, Pair
from data_cards.store.memo import Memo, key_of
from data_cards.store.reader import Dataset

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
