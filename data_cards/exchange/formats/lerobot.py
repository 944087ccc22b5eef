"""LeRobot v2 and v3. In v2 an episode has files of its own, and in v3 episodes share them."""

import functools
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import yaml
from numpy.typing import NDArray
from PIL import Image

from data_cards.base.documents import check_yaml, parse_json, read_json
from data_cards.base.errors import PrefkitError
from data_cards.base.lfs import refuse_lfs_pointer
from data_cards.exchange.formats.archive import Archive, Array, Clip, Take
from data_cards.store.video import frame_count

INFO = "meta/info.json"
_MARKS = ("valid", "invalid")
"""GR00T's datasets list these among an episode's tasks."""
_READ = ("next.reward", "next.success", "episode_index", "frame_index")
_BOOKKEEPING = ("timestamp", "index", "task_index", "next.done")


class LeRobot(Archive):
    title = "LeRobot"

    def __init__(self, path: Path, max_gb: float) -> None:
        super().__init__(path, max_gb)
        self._info = read_json(path / INFO, "Fetch the dataset again.")
        if (version := str(self._info["codebase_version"])).partition(".")[0] not in ("v2", "v3"):
            raise PrefkitError(f"{path} is a LeRobot {version} dataset. Convert it to v2.1 or v3.0 with LeRobot.")
        self._shares_files, features = version.startswith("v3"), self._info["features"]
        self._action = [name for name in ("action", "actions") if name in features][:1]  # openpi has the latter.
        if not self._action and any("action" in name.lower() for name in features):
            raise PrefkitError(f"{path / INFO} has no feature called action. Its features: {', '.join(features)}.")
        kinds = {name: feature["dtype"] for name, feature in features.items()}
        self._videos, self._images = ([name for name in kinds if kinds[name] == kind] for kind in ("video", "image"))
        self._states = [
            name
            for name, feature in features.items()
            if name.startswith(("observation", "state"))
            and kinds[name] not in ("video", "image", "string")
            and len(feature["shape"]) < 2
        ]
        self._columns = [*self._action, *self._states, *self._images, *(name for name in _READ if name in features)]
        self.unread = set(features) - {*self._columns, *self._videos, *_BOOKKEEPING}
        self.column_names = {name: _names(features[name].get("names")) for name in self._states}
        self.column_names["action"] = _names(features[self._action[0]].get("names")) if self._action else []
        self.facts.fps, self.license = self._info["fps"], _license(path / "README.md")
        self.facts.absolute_actions = any(name.endswith(".pos") for name in self.column_names["action"])
        self._episodes = {row["episode_index"]: row for row in self._listed()}
        if len(self._episodes) < (total := self._info.get("total_episodes", 0)):
            raise PrefkitError(
                f"{path / INFO} counts {total} episodes, and meta lists {len(self._episodes)}. Fetch the dataset "
                "again, or if you took some out, correct total_episodes."
            )
        self.sentences = {number: _sentence(self._episodes[number]["tasks"]) for number in sorted(self._episodes)}
        self._table = functools.lru_cache(maxsize=1)(self._read_table)
        self._frame_count = functools.lru_cache(maxsize=len(self._videos))(frame_count)

    def take(self, number: int) -> Take:
        listed, file = self._episodes[number], self._file("data_path", number, "data")
        table = self._table(file)
        rows = table.filter(pc.equal(table["episode_index"], number)).sort_by("frame_index")
        if len(rows) != listed["length"]:
            raise PrefkitError(f"{file} has {len(rows)} rows of episode {number}, and meta lists {listed['length']}.")
        arrays = {name: _numbers(rows[name]) for name in self._columns if name not in self._images}
        cameras = {name: self._clip(name, number) for name in self._videos}
        cameras |= {name: Clip(len(rows), functools.partial(_images, rows[name]), file) for name in self._images}
        states = {name: arrays[name] for name in self._states}
        actions = arrays[self._action[0]] if self._action else self.no_actions(len(rows))
        return Take(file, actions, states, cameras, arrays.get("next.reward"), arrays.get("next.success"))

    def _listed(self) -> Iterator[dict[str, Any]]:
        if not self._shares_files:
            lines = (self.path / "meta/episodes.jsonl").read_text(encoding="utf-8").split("\n")
            yield from map(parse_json, filter(str.strip, lines))
        for file in sorted(self.path.glob("meta/episodes/*/*.parquet")) if self._shares_files else ():
            refuse_lfs_pointer(file)
            names = [name for name in pq.read_schema(file).names if not name.startswith("stats/")]
            yield from pq.read_table(file, columns=names).to_pylist()

    def _file(self, template: str, number: int, prefix: str, key: str = "") -> Path:
        place = {"episode_chunk": number // self._info.get("chunks_size", 1000), "episode_index": number}
        if self._shares_files:
            place = {name: self._episodes[number][f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}
        relative = PurePosixPath(self._info[template].format(video_key=key, **place))
        if relative.is_absolute() or ".." in relative.parts:
            raise PrefkitError(f"{self.path / INFO} names the file {relative}, which is outside the dataset.")
        if not (file := self.path / relative).is_file():
            raise PrefkitError(f"{file} is missing, and episode {number} needs it. Fetch the dataset again.")
        refuse_lfs_pointer(file)
        return file

    def _read_table(self, file: Path) -> pa.Table:
        return pq.read_table(file, columns=self._columns)

    def _clip(self, name: str, number: int) -> Clip:
        file, listed, fps = (
            self._file("video_path", number, f"videos/{name}", name),
            self._episodes[number],
            self._info["fps"],
        )
        first, stop = 0, self._frame_count(file)
        if self._shares_files:  # Unrounded, a timestamp can fall just before its frame, or just after.
            first, last = (round(listed[f"videos/{name}/{end}_timestamp"] * fps) for end in ("from", "to"))
            stop = min(last, stop)
        if stop - first != listed["length"]:
            raise PrefkitError(
                f"{file} has {max(stop - first, 0)} frames of episode {number}, and its table {listed['length']} rows."
            )
        return Clip(
            stop - first, functools.partial(_decoded, file, first, stop, fps if self._shares_files else None), file
        )


def _decoded(file: Path, first: int, stop: int, fps: float | None) -> Iterator[NDArray[np.uint8]]:
    """Frames are placed by their times at ``fps``, or without it by their order."""
    with av.open(file, format="mp4") as container:
        stream = container.streams.video[0]
        if first and fps and stream.time_base:
            container.seek(int((first - 0.5) / fps / stream.time_base), stream=stream)
        for count, frame in enumerate(container.decode(stream)):
            if (place := round(frame.time * fps) if fps else count) >= stop:
                break
            if place >= first:
                yield np.asarray(frame.to_ndarray(format="rgb24"), dtype=np.uint8)


def _images(column: pa.ChunkedArray) -> Iterator[NDArray[np.uint8]]:
    return (np.asarray(Image.open(io.BytesIO(cell["bytes"].as_py())).convert("RGB")) for cell in column)


def _numbers(column: pa.ChunkedArray) -> Array:
    return np.array(column.to_pylist(), dtype=np.float64)


def _names(given: Any) -> list[str]:
    """A list, or in older datasets a mapping that holds one."""
    names = next(iter(given.values()), None) if isinstance(given, Mapping) else given
    return list(map(str, names)) if isinstance(names, list) else []


def _sentence(tasks: list[str]) -> str | None:
    return " ".join(sorted(set(tasks) - set(_MARKS))) or None


def _license(card: Path) -> str | None:
    text = card.read_text(encoding="utf-8-sig", errors="replace") if card.is_file() else ""
    if not (header := re.match(r"(?s)\s*---\n(.*?)\n---", text)):
        return None
    check_yaml(header[1])
    given = (yaml.safe_load(header[1]) or {}).get("license") or []
    return ", ".join(map(str, given if isinstance(given, list) else [given])) or None
