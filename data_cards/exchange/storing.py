"""What both ways of bringing data in share: records cut into shards, and a task with unnamed columns."""

from collections.abc import Iterator, Mapping, Sequence

from data_cards.format.folders import DEFAULT_LABELS
from data_cards.format.manifest import TaskInfo
from data_cards.format.records import Episode, Pair
from data_cards.format.schema import ARRAY_COLUMNS
from data_cards.store.shards import EncodedFile, encode_episodes, encode_pairs, encode_videos

SHARD_BYTES = 32 << 20
SHARD_PAIRS = 100_000


def episode_files(
    split: str, episodes: Sequence[Episode], first_index: int = 0, videos: Mapping[str, bytes] | None = None
) -> Iterator[EncodedFile]:
    for index, batch in enumerate(_batches(episodes, videos or {}), first_index):
        yield encode_episodes(split, index, batch)
        if videos:
            yield encode_videos(split, index, {episode.episode_id: videos[episode.episode_id] for episode in batch})


def pair_files(split: str, pairs: Sequence[Pair], first_index: int = 0) -> Iterator[EncodedFile]:
    for index, start in enumerate(range(0, len(pairs), SHARD_PAIRS), first_index):
        yield encode_pairs(DEFAULT_LABELS, split, index, pairs[start : start + SHARD_PAIRS])


def numbered_task(instruction: str, episode: Episode) -> TaskInfo:
    """A task whose columns, as wide as ``episode``'s, have numbers for names."""
    terms = episode.reward_terms
    return TaskInfo(
        instruction=instruction,
        observation_fields=[f"observation_{i}" for i in range(episode.observations.shape[1])],
        action_fields=[f"action_{i}" for i in range(episode.actions.shape[1])],
        reward_terms=None if terms is None else [f"term_{i}" for i in range(terms.shape[1])],
    )


def _batches(episodes: Sequence[Episode], videos: Mapping[str, bytes]) -> Iterator[Sequence[Episode]]:
    start = size = 0
    for stop, episode in enumerate(episodes, 1):
        arrays = (getattr(episode, name) for name in ARRAY_COLUMNS)
        size += sum(4 * array.size for array in arrays if array is not None) + len(videos.get(episode.episode_id, b""))
        if size >= SHARD_BYTES or stop == len(episodes):
            yield episodes[start:stop]
            start, size = stop, 0
