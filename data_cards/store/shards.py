"""Records encoded as the bytes of a dataset's files, so that any process or machine can make them."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq

from data_cards.base.errors import PrefkitError, unknown_name
from data_cards.format import schema
from data_cards.format.facts import Facts
from data_cards.format.folders import QUERIES, SPLITS, label_config
from data_cards.format.invariants import episode_problems, pair_problems
from data_cards.format.manifest import FileInfo
from data_cards.format.records import Episode, Pair, Query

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
    return encode_table("episodes", split, index, schema.episodes_to_table(episodes))


def encode_pairs(labels: str, split: str, index: int, pairs: Sequence[Pair]) -> EncodedFile:
    return encode_table(label_config(labels), split, index, _pair_table(pairs, schema.PAIRS))


def encode_queries(split: str, index: int, queries: Sequence[Query]) -> EncodedFile:
    return encode_table(QUERIES, split, index, _pair_table(queries, schema.QUERIES))


def encode_videos(split: str, index: int, videos: Mapping[str, bytes], config: str = "videos") -> EncodedFile:
    """``videos`` maps an episode's id to an MP4 whose frame t is observation t. ``config`` is their camera's."""
    return encode_table(config, split, index, schema.videos_to_table(videos))


def _pair_table(pairs: Sequence[Query], columns: pa.Schema) -> pa.Table:
    for pair in pairs:
        if problem := next(pair_problems(pair), None):
            raise PrefkitError(f"Cannot store pair {pair.pair_id}: {problem}.")
    return schema.pairs_to_table(pairs, columns)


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
