"""What both ways of bringing data in share: records cut into shards, and a task with unnamed columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from data_cards.format.facts import Facts
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.manifest import TaskInfo
from data_cards.format.records import Episode, Pair, Query
from data_cards.format.schema import ARRAY_COLUMNS, rare_columns
from data_cards.store.shards import EncodedFile, encode_episodes, encode_pairs, encode_queries, encode_videos

SHARD_BYTES = 32 << 20
SHARD_PAIRS = 100_000
_Videos = Mapping[str, Mapping[str, bytes]]
"""For each camera's folder, the MP4 of each episode."""


def episode_files(
    split: str,
    episodes: Sequence[Episode],
    first_index: int = 0,
    videos: _Videos | None = None,
    facts: Facts | None = None,
) -> Iterator[EncodedFile]:
    for index, batch in enumerate(_batches(episodes, videos or {}), first_index):
        yield encode_episodes(split, index, batch, facts)
        for config, clips in (videos or {}).items():
            yield encode_videos(split, index, {e.episode_id: clips[e.episode_id] for e in batch}, config)


def pair_files(splits: Mapping[str, Sequence[Pair]], first_index: int = 0) -> Iterator[EncodedFile]:
    return _row_files(partial(encode_pairs, DEFAULT_LABELS), splits, first_index)


def query_files(splits: Mapping[str, Sequence[Query]]) -> Iterator[EncodedFile]:
    return _row_files(encode_queries, splits, 0)


def _row_files(
    encode: Callable[..., EncodedFile], splits: Mapping[str, Sequence[Query]], first_index: int
) -> Iterator[EncodedFile]:
    rare = {column for rows in splits.values() for column in rare_columns(rows)}
    for split, rows in splits.items():
        for index, start in enumerate(range(0, len(rows), SHARD_PAIRS), first_index):
            yield encode(split, index, rows[start : start + SHARD_PAIRS], rare)


def numbered_task(instruction: str, episode: Episode) -> TaskInfo:
    """A task whose columns, as wide as ``episode``'s, have numbers for names."""
    terms = episode.reward_terms
    return TaskInfo(
        instruction=instruction,
        observation_fields=[f"observation_{i}" for i in range(episode.observations.shape[1])],
        action_fields=[f"action_{i}" for i in range(episode.actions.shape[1])],
        reward_terms=None if terms is None else [f"term_{i}" for i in range(terms.shape[1])],
    )


def _batches(episodes: Sequence[Episode], videos: _Videos) -> Iterator[Sequence[Episode]]:
    start = size = 0
    for stop, episode in enumerate(episodes, 1):
        arrays = (getattr(episode, name) for name in ARRAY_COLUMNS)
        size += sum(4 * array.size for array in arrays if array is not None)
        size += sum(len(clips[episode.episode_id]) for clips in videos.values())
        if size >= SHARD_BYTES or stop == len(episodes):
            yield episodes[start:stop]
            start, size = stop, 0
