"""Minari's ``data`` folder: ``main_data.hdf5`` with a group for each episode, or a folder of Arrow for each."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
from pyarrow import dataset as arrow

from data_cards.base.errors import PrefkitError
from data_cards.base.files import read_json, refuse_lfs_pointer
from data_cards.exchange.formats.archive import ArrayArchive, Take, leaves, numbered, reading
from data_cards.format.facts import ActionSpace, discrete_space

METADATA, MAIN = "metadata.json", "main_data.hdf5"
"""Before Minari 0.5 the metadata are the attributes of the HDF5 file."""
_SUCCESS = ("success", "is_success")
_SENTENCES = ("mission", "instruction")
"""Text observations that state the task, as MiniGrid's does."""
_Arrays = dict[str, Any]


class Minari(ArrayArchive):
    title = "Minari"

    def __init__(self, path: Path, folder: Path, max_gb: float) -> None:
        """``folder`` is the ``data`` folder of the source at ``path``."""
        super().__init__(path, max_gb)
        self._folder = folder
        metadata = read_json(folder / METADATA, "Fetch the dataset again.") if (folder / METADATA).is_file() else {}
        self._storage, self._root = metadata.get("data_format", "hdf5"), None
        if self._storage == "hdf5":
            self.file = folder / MAIN
            with reading(str(self.file)):
                refuse_lfs_pointer(self.file)
                self._root = h5py.File(self.file, "r", locking=False)
            metadata = dict(self._root.attrs) | metadata
        self.name = metadata.get("dataset_id") or self.name
        self.environment = json.loads(metadata.get("env_spec") or "{}").get("id")
        self._spaces = {
            f"{kind}s": dict(_parts(json.loads(metadata[f"{kind}_space"]), kind)) if f"{kind}_space" in metadata else {}
            for kind in ("observation", "action")
        }
        acted = [space for space in self._spaces["actions"].values() if space["type"] != "Text"]
        self.facts.action_space = _action_space(acted) if acted else None
        if any(np.any(space.get("start", 0)) for space in acted):
            self.notes.append(
                "Discrete actions are counted from 0, and not from the start that the source's space has."
            )
        total = metadata.get("total_episodes")
        held = list(self._root or map(str, folder.iterdir()))  # One more than these is enough to be refused.
        numbers = numbered(held, "episode") if total is None else range(min(total, len(held) + 1))
        self.sentences = dict.fromkeys(numbers)
        if not (observed := self._spaces["observations"]) or any(name in observed for name in _SENTENCES):
            self.sentences = {number: self._sentence(number) for number in numbers}

    def close(self) -> None:
        if self._root is not None:
            self._root.close()

    def take(self, number: int) -> Take:
        stored, attributes = self._episode(number)
        rewards, infos = self.array(stored["rewards"]["rewards"]), stored.get("infos", {})
        flags = [name for name in _SUCCESS if name in infos and infos[name].size in (len(rewards), len(rewards) + 1)]
        self.pass_over(infos, *flags[:1], prefix="infos/")
        actions = {}
        for name, part in stored["actions"].items():
            if (space := self._spaces["actions"].get(name, {})).get("type") == "Text":
                self.unread.add(f"actions/{name}")
            else:
                actions[name] = self.array(part) - np.array(space["start"]) if "start" in space else part
        observations = {
            name: part for name, part in stored["observations"].items() if not (name in _SENTENCES and _is_text(part))
        }
        symbols = [name for name, space in self._spaces["observations"].items() if not _spans_bytes(space)]
        seed = attributes.get("seed")  # Minari 0.4 writes the text "None".
        return Take(
            self.file,
            self.joined_actions(actions) if actions else self.no_actions(len(rewards)),
            *self.observed(observations, symbols=symbols),
            rewards=rewards,
            successes=self.array(infos[flags[0]], slice(-len(rewards), None)) if flags else None,  # Not the reset's.
            terminated=bool(self.array(stored["terminations"]["terminations"])[-1:].any()),
            seed=int(seed) if isinstance(seed, int | np.integer) else None,
        )

    def _sentence(self, number: int) -> str | None:
        with reading(f"episode {number} of {self.path}"):
            observations = self._episode(number)[0]["observations"]
            texts = [text for name in _SENTENCES if _is_text(observations.get(name)) for text in observations[name]]
            return " ".join(dict.fromkeys(text.decode() for text in texts)) or None

    def _episode(self, number: int) -> tuple[dict[str, _Arrays], Mapping[str, Any]]:
        """The arrays of each column by their paths, in the order of its space; and the episode's attributes."""
        if self._root is None:
            stored, attributes = self._table(number), read_json(self.file / METADATA, "Fetch the dataset again.")
        else:
            group = self._root[f"episode_{number}"]
            stored, attributes = {}, group.attrs
            for column in group:
                found = leaves(group[column], _whole(column))
                stored[column] = {f"/{path}".replace("/_index_", "/")[1:]: array for path, array in found.items()}
        for column, parts in self._spaces.items():
            if parts:
                stored[column] = {name: stored[column][name] for name in parts}
        return stored, attributes

    def _table(self, number: int) -> dict[str, _Arrays]:
        """Every column has a row for each observation, so the last row of actions and rewards is padding."""
        self.file = self._folder / str(number)
        if not (files := sorted(self.file.glob(f"*.{self._storage}"))):
            raise PrefkitError(f"{self.file} has no {self._storage} file of episode {number}. Fetch the dataset again.")
        for file in files:
            refuse_lfs_pointer(file)
        table, stored = arrow.dataset(files, format=self._storage).to_table(use_threads=False), {}
        for column in table.column_names:
            rows = table[column] if column in ("observations", "infos") else table[column][:-1]
            spaces = self._spaces.get(column, {})
            stored[column] = {
                name: _from_arrow(part, spaces.get(name, {})) for name, part in _fields(rows, _whole(column))
            }
        return stored


def _whole(column: str) -> str:
    """The name of a column that has no parts."""
    return column.removesuffix("s") if column in ("observations", "actions") else column


def _parts(space: Mapping[str, Any], whole: str, path: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The plain spaces in a serialized Dict or Tuple, with a Dict's parts in order of name for an observation.

    An action's stay in the order in which Gymnasium flattens them.
    """
    if (inner := space.get("subspaces")) is None:
        yield path[1:] or whole, space
        return
    keys = list(inner) if isinstance(inner, Mapping) else range(len(inner))
    for key in sorted(keys) if whole == "observation" else keys:
        yield from _parts(inner[key], whole, f"{path}/{key}")


def _fields(column: pa.ChunkedArray, whole: str, path: str = "") -> Iterator[tuple[str, pa.ChunkedArray]]:
    if not pa.types.is_struct(column.type):
        yield path[1:] or whole, column
        return
    for field, part in zip(column.type, column.flatten(), strict=True):
        yield from _fields(part, whole, f"{path}/{field.name}")


def _from_arrow(column: pa.ChunkedArray, space: Mapping[str, Any]) -> Any:
    """The array that the HDF5 storage would hold."""
    if pa.types.is_fixed_size_list(column.type):
        values = column.combine_chunks().flatten().to_numpy(zero_copy_only=False)
        return values.reshape(len(column), *space.get("shape", np.shape(space.get("nvec", 0)) or [-1]))
    if pa.types.is_binary(column.type):
        return np.fromiter((np.frombuffer(cell, np.uint8) for cell in column.to_pylist()), h5py.vlen_dtype(np.uint8))
    if pa.types.is_string(column.type):
        return np.array(column.cast(pa.binary()).to_pylist(), h5py.string_dtype())
    return column.to_numpy()


def _is_text(array: Any) -> bool:
    return array is not None and h5py.check_string_dtype(array.dtype) is not None


def _spans_bytes(space: Mapping[str, Any]) -> bool:
    """Whether a space could be a picture's. A grid of symbols has other bounds."""
    return bool(np.all(np.equal(space.get("low", 0), 0)) and np.all(np.equal(space.get("high", 255), 255)))


def _action_space(parts: list[Mapping[str, Any]]) -> ActionSpace:
    """A box if any part is one. A discrete part is then a column that runs from 0."""
    low: list[float | None] = []
    high: list[Any] = []
    for part in parts:
        if part["type"] == "Box":
            low += np.ravel(part["low"]).tolist()
            high += np.ravel(part["high"]).tolist()
        else:
            sizes = np.full(part["n"], 2) if part["type"] == "MultiBinary" else part.get("nvec") or part["n"]
            low += [0] * np.size(sizes)
            high += (np.ravel(sizes) - 1).tolist()
    if any(part["type"] == "Box" for part in parts):
        return ActionSpace(kind="box", low=low, high=high)
    return discrete_space([last + 1 for last in high])
