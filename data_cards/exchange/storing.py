"""What all ways of bringing data in share: records cut into shards, and a task with unnamed columns."""

import hashlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from data_cards.exchange.source import Recording
from data_cards.format.facts import Facts
from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.manifest import FileInfo, LabelSetInfo, Manifest
from data_cards.format.records import Pair, Query
from data_cards.format.schema import ARRAY_COLUMNS, rare_columns
from data_cards.store.shards import EncodedFile, encode_episodes, encode_pairs, encode_queries, encode_videos

SHARD_BYTES = 32 << 20
SHARD_PAIRS = 100_000
_LEAN_WEIGHTS = (8, 2)
"""What a byte of arrays, and of video, counts as in ``lean`` shards. Encoding arrays takes ten times their size."""


def episode_files(
    recordings: Iterable[Recording], first_index: int = 0, facts: Facts | None = None, *, lean: bool = False
) -> Iterator[EncodedFile]:
    """Shards of sound recordings, each as soon as it is full. Their videos are keyed by the camera's folder."""
    indexes: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(first_index))
    for batch in _batches(recordings, *(_LEAN_WEIGHTS if lean else (1, 1))):
        split, index = batch[0].split, next(indexes[batch[0].split])
        yield encode_episodes(split, index, [recording.episode for recording in batch], facts)
        for config in batch[0].videos:
            yield encode_videos(split, index, {r.episode.episode_id: r.videos[config] for r in batch}, config)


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


def given_labels(pairs: Iterable[Pair]) -> LabelSetInfo:
    """The manifest's entry for labels that came with a user's episodes."""
    return LabelSetInfo(origin="import", annotator=", ".join(sorted({str(pair.annotator) for pair in pairs})))


def content_hash(manifest: Manifest, files: Iterable[FileInfo]) -> str:
    """It stands in for a generator's settings, and tells a repeated call from one with other data."""
    content = manifest.model_dump_json(exclude={"versions"}) + "".join(file.sha256 for file in files)
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def _batches(recordings: Iterable[Recording], of_arrays: int, of_videos: int) -> Iterator[list[Recording]]:
    waiting: dict[str, list[Recording]] = {}
    sizes: Counter[str] = Counter()
    for recording in recordings:
        split, arrays = recording.split, (getattr(recording.episode, name) for name in ARRAY_COLUMNS)
        waiting.setdefault(split, []).append(recording)
        sizes[split] += of_arrays * sum(4 * a.size for a in arrays if a is not None)
        sizes[split] += of_videos * sum(map(len, recording.videos.values()))
        if sizes[split] >= SHARD_BYTES:
            del sizes[split]
            yield waiting.pop(split)
    yield from waiting.values()
