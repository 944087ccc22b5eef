"""LeRobot v2 and v3. In v2 an episode has files of its own, and in v3 episodes share them."""

import functools
import glob
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from data_cards.base.errors import PrefkitError
from data_cards.base.files import parse_json, read_json, refuse_lfs_pointer
from data_cards.card.user_text import read_user_text
from data_cards.exchange.formats.archive import Archive, Array, Clip, Take, chosen_cameras, reading
from data_cards.exchange.formats.lerobot_features import (
    Features,
    cell_frame,
    frame_times,
    inside,
    kept_video,
    numbers,
    video_frames,
)

INFO = "meta/info.json"
_MARKS = ("valid", "invalid")
"""GR00T's datasets list these among an episode's tasks."""
_ROBOT_STATES = re.compile(
    r"(observation\.)?(state|agent_pos|robot_state|proprio|(joint|gripper|cartesian)_(position|velocity))"
    r"([./]((left|right)_)?(arm|joint|gripper|hand|finger|wrist|head|torso|waist|leg|base"
    r"|eef?|tcp|end_effector|qpos|qvel|cartesian)s?([_./].+)?)?"
)
"""Any other part of a state may be an object's or a goal's."""
_ON_TIME = 1e-3
"""Seconds between a row and its frame that are only rounding."""


class LeRobot(Archive):
    title = "LeRobot"

    def __init__(self, path: Path, max_gb: float) -> None:
        super().__init__(path, max_gb)
        self._info = info = read_json(path / INFO, "Fetch the dataset again.")
        self.version = str(info["codebase_version"]).lstrip("v")
        if (major := self.version.partition(".")[0]) not in ("2", "3"):
            raise PrefkitError(f"{path} is a LeRobot {info['codebase_version']} dataset. Convert it to v2.1 or v3.0.")
        if (storage := info.get("storage_format")) not in (None, "lerobot"):
            raise PrefkitError(f"{path} is stored as {storage}. Import the Parquet dataset that it was made from.")
        self._shares_files = major == "3"
        self._episodes = {row["episode_index"]: row for row in self._records("episodes")}
        if len(self._episodes) < (total := info.get("total_episodes", 0)):
            raise PrefkitError(
                f"{path / INFO} counts {total} episodes, and meta lists {len(self._episodes)}. Fetch the dataset "
                "again, or if you took some out, correct total_episodes."
            )
        if not self._episodes:
            raise PrefkitError(f"{path} holds no episodes.")
        self._row_counts, self._files = functools.cache(_row_counts), functools.cache(self._find_files)
        with reading(f"episode {min(self._episodes)} of {(file := self._files(min(self._episodes))[0])}"):
            first = next(pq.ParquetFile(file).iter_batches(1), None)
            self._features = features = Features(info["features"], first.to_pylist()[0] if first else {})
        self._table = functools.lru_cache(maxsize=1 + len(features.images))(_read_table)
        self._frame_times = functools.lru_cache(maxsize=len(features.videos))(frame_times)
        self._starts = functools.cache(self._find_starts)
        self.unread = features.unread
        self.robot_states = [name for name in features.states if _ROBOT_STATES.fullmatch(name)]
        self.column_names = {name: features.column_names(name) for name in features.states}
        self.column_names["action"] = features.action_names()
        self.facts.fps, self.license = info["fps"], _license(path / "README.md")
        self.facts.absolute_actions = any(name.endswith(".pos") for name in self.column_names["action"])
        self._check_lengths()
        tasks = {row["task_index"]: text for row in self._records("tasks") if (text := _task_text(row))}
        self.sentences = {number: self._sentence(number, tasks) for number in sorted(self._episodes)}

    def take(self, number: int) -> Take:
        features, file = self._features, self._files(number)[0]
        rows = self._rows(number, features.numbers)
        with reading(f"episode {number} of {file}"):
            arrays = {name: numbers(rows, name) for name in features.numbers}
        cameras = {name: self._video(name, number, rows) for name in features.videos}
        for name in features.images:
            cameras[name] = Clip(len(rows), functools.partial(self._images, name, number), file)
        parts = [arrays[name] for name in features.actions]
        successes, success = arrays.get(features.success), None
        if successes is not None and not np.isfinite(successes).all():
            raise PrefkitError(f"Episode {number} of {file} lacks a value of {features.success}. Fill it in.")
        if successes is not None and successes.all() and features.success != "next.success":
            successes, success = None, True  # The episode's flag, repeated in each row, does not say when.
        ending = [bool(arrays[name][-1, 0]) for name in features.endings]
        return Take(
            file,
            np.hstack(parts) if parts else self.no_actions(len(rows)),
            {name: arrays[name] for name in features.states},
            cameras,
            rewards=arrays.get(features.reward),
            successes=successes,
            success=success,
            terminated=ending == [True, False] if ending else None,
        )

    def video_patterns(self, cameras: Sequence[str] | None) -> list[str]:
        """The files of the videos that an import keeps, as patterns for the Hub."""
        kept = chosen_cameras([*self._features.videos, *self._features.images], cameras)
        places = (
            self._info["video_path"].replace("{video_key}", name) for name in self._features.videos if name in kept
        )
        return [re.sub(r"\{.*?\}", "*", glob.escape(place)) for place in places]

    def frame_numbers(self) -> dict[int, Array]:
        """Each episode's ``index`` column, which numbers the frames of the whole dataset."""
        found, first = {}, 0
        for number in self.sentences:
            if "index" in self._info["features"]:
                found[number] = numbers(self._rows(number, ["index"]), "index").ravel()
            else:
                found[number] = first + np.arange(len(self._rows(number, ())))
            first += len(found[number])
        return found

    def _check_lengths(self) -> None:
        found = {n: sum(self._row_counts(file)[n] for file in self._files(n)) for n in sorted(self._episodes)}
        stale = sum(found.values()) == self._info.get("total_frames")  # No row is lost, so only the list can be wrong.
        for number, count in found.items():
            if not count or (count != self._episodes[number]["length"] and not stale):
                raise PrefkitError(
                    f"{self._files(number)[0]} has {count} rows of episode {number}, and meta lists "
                    f"{self._episodes[number]['length']}. Fetch the dataset again, or if you cut rows, correct meta."
                )

    def _sentence(self, number: int, tasks: dict[int, str]) -> str | None:
        """What the rows' ``task_index`` names, in their order, or failing that what the list of episodes says."""
        said = self._episodes[number].get("tasks") or []
        if "task_index" in self._features.bookkeeping:
            indexes = numbers(self._rows(number, ()), "task_index").ravel().tolist()
            said = [tasks[index] for index in indexes] if tasks.keys() >= set(indexes) else said
        runs = itertools.groupby([said] if isinstance(said, str) else said)
        return " ".join(text for text, _ in runs if text and text not in _MARKS) or None

    def _records(self, name: str) -> Iterator[dict[str, Any]]:
        """The rows of the list of episodes or of tasks."""
        patterns = (f"{name}.parquet", f"{name}/*/*.parquet") if self._shares_files else (f"{name}.jsonl",)
        for file in sorted(file for pattern in patterns for file in self.path.glob(f"meta/{pattern}")):
            refuse_lfs_pointer(file)
            with reading(str(file)):
                if self._shares_files:
                    columns = [column for column in pq.read_schema(file).names if not column.startswith("stats/")]
                    yield from pq.read_table(file, columns=columns).to_pylist()
                else:
                    yield from map(parse_json, filter(str.strip, file.read_text(encoding="utf-8-sig").split("\n")))

    def _file(self, template: str, number: int, prefix: str, key: str = "") -> Path:
        place = {"episode_chunk": number // self._info.get("chunks_size", 1000), "episode_index": number}
        if self._shares_files:
            place = {name: int(self._episodes[number][f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}
        return inside(self.path, self._info[template].format(video_key=key, **place))

    def _find_files(self, number: int) -> list[Path]:
        """Those that hold an episode's rows. LeRobot never looks at which file v3 lists, so that can be wrong."""
        file = self._file("data_path", number, "data")
        with reading(f"episode {number} of {file}"):
            count = self._row_counts(file)[number] if file.is_file() else 0
        if self._shares_files and count != self._episodes[number]["length"]:
            found = []
            for other in sorted(self.path.glob("data/*/*.parquet")):
                with reading(f"{other}, which may hold episode {number}"):
                    found += [other] if self._row_counts(other)[number] else []
            if found:
                return found
        if not file.is_file():
            raise PrefkitError(f"{file} is missing, and episode {number} needs it. Fetch the dataset again.")
        return [file]

    def _rows(self, number: int, names: Sequence[str]) -> pa.Table:
        columns, tables = (*self._features.bookkeeping, *names), []
        for file in self._files(number):
            with reading(f"episode {number} of {file}"):
                table = self._table(file, columns)
                tables.append(table.filter(pc.equal(table["episode_index"], number)))
        rows = pa.concat_tables(tables)
        return rows.sort_by("frame_index") if "frame_index" in columns else rows

    def _images(self, name: str, number: int) -> Iterator[NDArray[np.uint8]]:
        return (cell_frame(cell.as_py(), self.path) for cell in self._rows(number, [name])[name])

    def _video(self, name: str, number: int, rows: pa.Table) -> Clip:
        file = self._file("video_path", number, f"videos/{name}", name)
        times = functools.cache(functools.partial(self._times, file, name, number, rows))
        return Clip(
            len(rows), lambda: video_frames(file, times()), file, times, lambda *how: kept_video(file, times(), *how)
        )

    def _times(self, file: Path, name: str, number: int, rows: pa.Table) -> Array:
        """When each row's frame is shown in ``file``."""
        refuse_lfs_pointer(file)
        if not file.is_file():
            raise PrefkitError(
                f"{file} is missing, and episode {number} needs it. "
                "Fetch the dataset again, or name the cameras that you have with --cameras."
            )
        shown, fps, listed = self._frame_times(file), self._info["fps"], self._episodes[number]
        stamped = "timestamp" in rows.column_names
        wanted = numbers(rows, "timestamp")[:, 0] if stamped else np.arange(len(rows)) / fps
        own = shown
        if self._shares_files:
            start, stop = listed[f"videos/{name}/from_timestamp"], listed.get(f"videos/{name}/to_timestamp") or 0
            wanted, own = wanted + start, shown[slice(*np.searchsorted(shown, np.array([start, stop]) - 0.25 / fps))]
            if start + 0.5 / fps < stop and round(stop * fps) in self._starts(name)[file]:  # The next episode's frames.
                shown = shown[shown < stop - 0.25 / fps]
        found = _nearest(shown, wanted) if len(shown) else np.full(len(rows), np.inf)
        on_time = np.ptp(wanted) > 0 and np.abs(found - wanted).max() < _ON_TIME
        if len(own) == len(rows) and not on_time:  # A frame for each row, which another clock stamped.
            return own
        if (missed := np.flatnonzero(~(np.abs(found - wanted) <= 0.5 / fps))).size:
            raise PrefkitError(
                f"{file} has no frame at {wanted[missed[0]]:.3f} s, for step {missed[0]} of episode {number}. "
                "Fetch the dataset again, or name its other cameras with --cameras."
            )
        return found

    def _find_starts(self, name: str) -> dict[Path, set[int]]:
        """The steps at which episodes begin, in each of a camera's shared videos."""
        starts: dict[Path, set[int]] = {}
        for number, listed in self._episodes.items():
            step = round(listed[f"videos/{name}/from_timestamp"] * self._info["fps"])
            starts.setdefault(self._file("video_path", number, f"videos/{name}", name), set()).add(step)
        return starts


def _nearest(shown: Array, wanted: Array) -> Array:
    """For each time in ``wanted``, the nearest one in ``shown``, which increases."""
    return shown[np.searchsorted((shown[1:] + shown[:-1]) / 2, wanted)]


def _read_table(file: Path, columns: Sequence[str]) -> pa.Table:
    return pq.ParquetFile(file).read(columns).select(columns)


def _row_counts(file: Path) -> Counter[int]:
    """How many rows of each episode a table holds."""
    refuse_lfs_pointer(file)
    table = _read_table(file, ["episode_index"])
    return Counter(numbers(table, "episode_index").ravel().tolist() if len(table) else ())


def _task_text(row: dict[str, Any]) -> str:
    """In v3 the sentence is pandas' index, which may have any name or none."""
    texts = (row.get("__index_level_0__"), row.get("task"), *row.values())
    return next((text for text in texts if isinstance(text, str)), "")


def _license(card: Path) -> str | None:
    given = read_user_text(card).metadata.get("license") or []
    return ", ".join(map(str, given if isinstance(given, list) else [given])) or None
