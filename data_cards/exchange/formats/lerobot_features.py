"""Which of a LeRobot dataset's features are its actions, states, cameras and outcomes."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from data_cards.exchange.formats.archive import Array
from data_cards.exchange.formats.lerobot_frames import holds_depth

_ACTIONS = ("action", "actions", r"actions?[./].+", r"actions?_\w+|\w+_actions?")
"""The first of these that any name matches gives the actions, or their parts."""
_STATES = (
    r"(observation|obs\b|state|agent_pos|environment_state|robot_state|proprio|qpos|qvel).*"
    r"|(joint|gripper|cartesian)_(position|velocity)"
)
"""LeRobot's own names, and those that ``lerobot-eval`` and openpi write."""
_REWARDS = ("next.reward", "reward", "rewards")
_SUCCESSES = ("next.success", "success", "is_success", "is_episode_successful")
_BOOKKEEPING = ("episode_index", "frame_index", "timestamp", "task_index", "index", "next.done")
_MATRIX_NUMBERS = 24 * 24
"""An array of two or more dimensions with this many numbers is a picture or a point cloud, and no state."""


class Features:
    """Found from what ``info.json`` declares and from the table's first row, as the two often differ."""

    def __init__(self, declared: Mapping[str, Mapping[str, Any]], row: Mapping[str, Any]) -> None:
        self._declared, names = declared, [*{**declared, **row}]
        self._arrays = {name: np.asarray(row[name], dtype=object) for name in names if name in row}
        kinds = {name: feature["dtype"] for name, feature in declared.items() if not _is_depth(feature)}
        self.videos = [name for name in kinds if kinds[name] == "video"]
        self.images = [name for name in kinds if name in row and _is_camera(kinds[name], row[name])]
        numeric = [
            name
            for name, array in self._arrays.items()
            if array.size
            and isinstance(array.flat[0], int | float)
            and (array.ndim < 2 or array.size < _MATRIX_NUMBERS)
            and not _is_depth(declared.get(name, {}))
        ]
        # These two are read even from a table that lacks them, which is then refused.
        usable = [n for n in names if n in numeric or (n in ("action", "observation.state") and n in declared)]
        self.states = [name for name in usable if re.fullmatch(_STATES, name)]
        others = [name for name in usable if name not in self.states]
        self.actions = next(filter(None, ([name for name in others if re.fullmatch(p, name)] for p in _ACTIONS)), [])
        scalars = [name for name in numeric if self._arrays[name].size == 1]
        self.reward, self.success = (next((n for n in kind if n in scalars), "") for kind in (_REWARDS, _SUCCESSES))
        self.endings = ["next.done", "next.truncated"] if {"next.done", "next.truncated"} <= set(scalars) else []
        self.numbers = [*self.actions, *self.states, *filter(None, (self.reward, self.success)), *self.endings]
        self.bookkeeping = [name for name in _BOOKKEEPING[:4] if name in row]
        self.unread = set(names) - {*self.numbers, *self.videos, *self.images, *_BOOKKEEPING}

    def column_names(self, name: str) -> list[str]:
        return _flat_names(self._declared.get(name, {}).get("names"))

    def action_names(self) -> list[str]:
        if len(self.actions) == 1:
            return self.column_names(self.actions[0])
        names = []
        for part in self.actions:
            width, given = self._arrays[part].size, self.column_names(part)
            short = re.sub(r"^actions?[./_]", "", part)
            names += [f"{short}.{column}" for column in (given if len(given) == width else range(width))]
        return names


def numbers(table: pa.Table, name: str) -> Array:
    """A column as (rows, width), in which integers stay integers. A missing number is NaN."""
    values = table[name].combine_chunks()
    values = getattr(values, "storage", values)  # The datasets library wraps matrices in types of its own.
    while hasattr(values, "value_lengths"):
        if values.null_count or len(values.value_lengths().unique()) > 1:
            raise ValueError(f"the rows of {name} differ in length")
        values = values.flatten()
    array = values.to_numpy(zero_copy_only=False)
    return array.astype(np.int64 if array.dtype.kind in "biu" else np.float64).reshape(len(table), -1)


def _is_depth(feature: Mapping[str, Any]) -> bool:
    info = {**(feature.get("video_info") or {}), **(feature.get("info") or {})}
    deep = re.match(r"gray(1\d|f)", str(info.get("video.pix_fmt")))
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map") or deep)


def _is_camera(kind: str, cell: Any) -> bool:
    if kind == "image":
        return not holds_depth(cell)
    shape = np.shape(cell) if kind == "uint8" else ()
    return len(shape) == 3 and 3 in (shape[0], shape[2]) and int(np.prod(shape)) >= _MATRIX_NUMBERS


def _flat_names(given: Any) -> list[str]:
    """From a list, from lists inside a list or a mapping, or from a mapping of each name to its column."""
    if isinstance(given, Mapping):
        columns = all(isinstance(value, int) for value in given.values())
        given = sorted(given, key=given.__getitem__) if columns else list(given.values())
    if isinstance(given, list):
        return [name for item in given for name in _flat_names(item)]
    return [] if given is None else [str(given)]
