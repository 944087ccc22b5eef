"""The Arrow schemas of the format, and conversion between records and tables."""

import hashlib
import json
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.base.files import parse_json
from data_cards.format import folders
from data_cards.format.facts import Facts
from data_cards.format.folders import SPLITS, label_config
from data_cards.format.manifest import FileInfo
from data_cards.format.records import ARRAY_COLUMNS, Episode, Grade, Pair, Query, episode_problems, pair_problems

_VECTOR = pa.list_(pa.float32())
_MATRIX = pa.list_(_VECTOR)
_Row = TypeVar("_Row", bound=Query)

PAIRS = pa.schema(
    {
        "pair_id": pa.string(),
        "task": pa.string(),
        "instruction": pa.string(),
        "episode_a": pa.string(),
        "start_a": pa.int32(),
        "episode_b": pa.string(),
        "start_b": pa.int32(),
        "length": pa.int32(),
        "label": pa.float64(),
        "score_a": pa.float64(),
        "score_b": pa.float64(),
        "reason": pa.string(),
        "reason_key": pa.string(),
        "annotator": pa.string(),
        "length_b": pa.int32(),
        "votes": pa.list_(pa.float64()),
        "aspect": pa.string(),
    }
)
QUERIES = pa.schema(column for column in PAIRS if column.name in Query.__dataclass_fields__)
GRADES = pa.schema(
    {
        "episode_id": pa.string(),
        "task": pa.string(),
        "grade": pa.float64(),
        "reason": pa.string(),
        "annotator": pa.string(),
    }
)
EPISODES = pa.schema(
    {
        "episode_id": pa.string(),
        "task": pa.string(),
        "policy": pa.string(),
        "seed": pa.int64(),
        "success": pa.bool_(),
        "success_step": pa.int32(),
        "terminated": pa.bool_(),
        "observations": _MATRIX,
        "actions": _MATRIX,
        "rewards": _VECTOR,
        "reward_terms": _MATRIX,
        "raw_actions": _MATRIX,
        "policy_means": _MATRIX,
        "policy_stds": _MATRIX,
        "log_probs": _VECTOR,
        "value_steps": pa.list_(pa.int32()),
        "values": _VECTOR,
        "sim_states": _MATRIX,
        "attributes": pa.string(),
    }
)
_LARGE_SEED = "large_seed"
"""The attribute that holds a seed of 2^63 or more, as half of Minari's are. The column ``seed`` is then null."""

_VIDEO_FEATURES = {
    "episode_id": {"dtype": "string", "_type": "Value"},
    "video": {"_type": "Video", "decode": False},
}
VIDEOS = pa.schema(
    {"episode_id": pa.string(), "video": pa.struct({"bytes": pa.binary(), "path": pa.string()})},
    # With decoding off, `load_dataset` reads rows without torchcodec.
    metadata={"huggingface": json.dumps({"info": {"features": _VIDEO_FEATURES}})},
)


REQUIRED = {*QUERIES.names, *VIDEOS.names, "label", "grade", "annotator", "policy", "observations", "actions"}
REQUIRED -= {"length_b"}
"""Any other column may be missing from a file, and is then null."""


def schema_of(config: str) -> pa.Schema:
    """The schema of the files in a dataset's folder ``config``. That of an unknown folder is empty."""
    families = {folders.DEFAULT_LABELS: PAIRS, "videos": VIDEOS, "grades": GRADES}
    single = {"episodes": EPISODES, folders.QUERIES: QUERIES}
    return single.get(config) or families.get(config.partition("_")[0], pa.schema([]))


def episode_columns(arrays: Collection[str] | None) -> list[str]:
    """The columns of scalars, with ``actions`` and the named ``arrays``, or with all arrays."""
    if unknown := set(arrays or ()) - set(ARRAY_COLUMNS):
        raise unknown_name("array column", min(unknown), ARRAY_COLUMNS)
    skipped = set() if arrays is None else set(ARRAY_COLUMNS) - {"actions", *arrays}
    return [name for name in EPISODES.names if name not in skipped]


def pairs_to_table(pairs: Sequence[Query | Grade], columns: pa.Schema = PAIRS) -> pa.Table:
    return pa.table({name: [getattr(pair, name) for pair in pairs] for name in columns.names}, schema=columns)


def table_to_pairs(table: pa.Table) -> list[Pair]:
    return _table_to_rows(table, Pair)


def table_to_queries(table: pa.Table) -> list[Query]:
    return _table_to_rows(table, Query)


def _table_to_rows(table: pa.Table, kind: type[_Row]) -> list[_Row]:
    """Filled a column at a time, which is several times quicker than calling ``kind`` for each row."""
    rows = [object.__new__(kind) for _ in range(len(table))]
    for name in kind.__dataclass_fields__:
        deque(map(getattr(kind, name).__set__, rows, _values(table[name])), maxlen=0)
    return [row if row.pair_id and row.length_b != row.length else replace(row) for row in rows]


def _values(column: pa.ChunkedArray) -> list[Any]:
    values: list[Any] = column.to_pylist()
    if pa.types.is_list(column.type):
        return [None if items is None else tuple(items) for items in values]
    if pa.types.is_string(column.type):  # Rows share one copy of a task, a sentence or an episode's id.
        return list(map(dict[Any, Any]().setdefault, values, values))
    return values


def take_rows(table: pa.Table, rows: Sequence[int]) -> pa.Table:
    """As ``table.take(rows)``, which loads pandas."""
    return table.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(np.array(rows, np.int64))]))


def videos_to_table(videos: Mapping[str, bytes]) -> pa.Table:
    files = [{"bytes": mp4, "path": f"{episode_id}.mp4"} for episode_id, mp4 in videos.items()]
    return pa.table({"episode_id": list(videos), "video": files}, schema=VIDEOS)


def episodes_to_table(episodes: Sequence[Episode]) -> pa.Table:
    episodes = list(map(_with_storable_seed, episodes))
    columns: dict[str, Any] = {}
    for column in EPISODES:
        values = [getattr(episode, column.name) for episode in episodes]
        if column.name == "attributes":
            values = [json.dumps(value, sort_keys=True) for value in values]
        columns[column.name] = _list_array(values, column.type) if column.name in ARRAY_COLUMNS else values
    return pa.table(columns, schema=EPISODES)


def _with_storable_seed(episode: Episode) -> Episode:
    if episode.seed is None or episode.seed < 2**63:
        return episode
    return replace(episode, seed=None, attributes=episode.attributes | {_LARGE_SEED: episode.seed})


def table_to_episodes(table: pa.Table) -> list[Episode]:
    """Episodes whose arrays are read-only views of the table's buffers. Absent columns are ``None``."""
    columns: dict[str, list[Any]] = {"observations": [None] * len(table)}
    for name in set(table.column_names) & set(EPISODES.names):
        column = table[name]
        columns[name] = (
            [v for part in column.chunks for v in _views(part)] if name in ARRAY_COLUMNS else column.to_pylist()
        )
    columns["attributes"] = [_attributes(text) for text in columns["attributes"]]
    seeds = zip(columns["attributes"], columns.get("seed") or [None] * len(table), strict=True)
    columns["seed"] = [attributes.pop(_LARGE_SEED, seed) for attributes, seed in seeds]
    return [Episode(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]


def _attributes(text: str | None) -> dict[str, Any]:
    try:
        if not isinstance(found := parse_json(text or "{}"), dict):
            raise ValueError("it is not a JSON object")
    except ValueError as error:
        raise ValueError(f"an episode's attributes cannot be read, as {error}") from None
    return found


def _offsets(lengths: Any) -> pa.Array:
    return pa.array(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32))


def _list_array(arrays: Sequence[NDArray[Any] | None], kind: pa.DataType) -> pa.Array:
    present = [np.asarray(array) for array in arrays if array is not None]
    if not present:
        return pa.nulls(len(arrays), kind)
    dtype = np.int32 if kind.value_type == pa.int32() else np.float32
    values = pa.array(np.concatenate([array.ravel() for array in present]).astype(dtype))
    if kind == _MATRIX:
        widths = np.repeat([array.shape[1] for array in present], [len(array) for array in present])
        values = pa.ListArray.from_arrays(_offsets(widths), values)
    lengths = [0 if array is None else len(array) for array in arrays]
    return pa.ListArray.from_arrays(_offsets(lengths), values, mask=pa.array([a is None for a in arrays]))


def _numbers(array: pa.Array) -> NDArray[Any]:
    """A read-only view. Arrow's own loads pandas, which is slow, so it is left to make NaN of missing numbers."""
    if array.null_count or not len(array):
        return np.asarray(array)
    kind = np.dtype(np.int32 if array.type == pa.int32() else np.float32)
    return np.frombuffer(memoryview(array.buffers()[1]).toreadonly(), kind, len(array), array.offset * kind.itemsize)


def _views(column: pa.ListArray) -> list[NDArray[Any] | None]:
    offsets = _numbers(column.offsets).tolist()
    missing = [not row.is_valid for row in column]
    nested = pa.types.is_list(column.type.value_type)
    row_offsets = _numbers(column.values.offsets) if nested else None
    flat = _numbers(column.values.values if nested else column.values)
    widths = np.diff([] if row_offsets is None else row_offsets)
    uniform = (widths == widths[:1]).all()
    views: list[NDArray[Any] | None] = []
    for start, stop, null in zip(offsets[:-1], offsets[1:], missing, strict=True):
        if null:
            views.append(None)
        elif row_offsets is None:
            views.append(flat[start:stop])
        else:
            if start == stop or (not uniform and np.ptp(widths[start:stop])):
                raise ValueError("an episode holds an empty matrix, or rows of unequal width")
            views.append(flat[row_offsets[start] : row_offsets[stop]].reshape(stop - start, -1))
    return views


ROW_GROUP_BYTES = 32 << 20
"""The Hub's viewer reads whole row groups, so they are sized by bytes."""


@dataclass(frozen=True)
class EncodedFile:
    path: str
    """Relative to the dataset's folder."""
    content: bytes
    rows: int | None = None
    tasks: list[str] | None = None

    def info(self) -> FileInfo:
        digest = hashlib.sha256(self.content).hexdigest()
        return FileInfo(sha256=digest, size=len(self.content), rows=self.rows, tasks=self.tasks)


@dataclass(frozen=True)
class Shard:
    """The files that one unit of work made, and the events that it tallied."""

    files: Sequence[EncodedFile]
    counts: Mapping[str, int] = field(default_factory=dict)


def encode_episodes(split: str, index: int, episodes: Sequence[Episode], facts: Facts | None = None) -> EncodedFile:
    for episode in episodes:
        if problem := next(episode_problems(episode, facts), None):
            raise PrefkitError(f"Cannot store an episode of {episode.task} by {episode.policy}: {problem}.")
    return encode_table("episodes", split, index, episodes_to_table(episodes))


def encode_pairs(labels: str, split: str, index: int, pairs: Sequence[Pair]) -> EncodedFile:
    return encode_table(label_config(labels), split, index, _pair_table(pairs, PAIRS))


def encode_queries(split: str, index: int, queries: Sequence[Query]) -> EncodedFile:
    return encode_table(folders.QUERIES, split, index, _pair_table(queries, QUERIES))


def encode_videos(split: str, index: int, videos: Mapping[str, bytes], config: str = "videos") -> EncodedFile:
    """``videos`` maps an episode's id to an MP4 whose frame t is observation t. ``config`` is their camera's."""
    return encode_table(config, split, index, videos_to_table(videos))


def _pair_table(pairs: Sequence[Query], columns: pa.Schema) -> pa.Table:
    for pair in pairs:
        if problem := next(pair_problems(pair), None):
            raise PrefkitError(f"Cannot store pair {pair.pair_id}: {problem}.")
    return pairs_to_table(pairs, columns)


def encode_table(config: str, split: str, index: int, table: pa.Table) -> EncodedFile:
    if split not in SPLITS:
        raise unknown_name("split", split, SPLITS)
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        compression="zstd",
        use_dictionary=config != "episodes",
        write_page_index=True,
        row_group_size=max(1, len(table) * ROW_GROUP_BYTES // max(table.nbytes, ROW_GROUP_BYTES)),
    )
    tasks = table["task"].unique().to_pylist() if "task" in table.column_names else None
    return EncodedFile(f"{config}/{split}-{index:05d}.parquet", sink.getvalue().to_pybytes(), len(table), tasks)
