"""Choosing which segments to compare. Sides are fixed before anything is judged, so none favours the winner."""

from collections.abc import Sequence

import numpy as np

from annotators.segments import Segment, Segments
from data_cards.base.errors import PrefkitError
from data_cards.format.manifest import TaskInfo
from data_cards.format.records import Episode


def all_segments(episodes: Sequence[Episode], task: TaskInfo, length: int, spacing: int) -> list[Segment]:
    """Every segment of ``length`` steps that starts on a multiple of ``spacing``."""
    return [
        Segment(episode, task, start, length)
        for episode in episodes
        for start in range(0, len(episode) - length + 1, spacing)
    ]


def windows(episode: Episode, task: TaskInfo, length: int, spacing: int) -> list[Segment]:
    """As :func:`all_segments`, and also the shorter ones that a termination ends. Nothing is earned after it."""
    last = len(episode) - length  # An episode may pay on its final step, so a window ends there.
    starts = range(0, len(episode), spacing) if episode.terminated else [*range(0, last, spacing), last] * (last >= 0)
    return [Segment(episode, task, start, min(length, len(episode) - start)) for start in starts]


def queries_by_episode(groups: Sequence[Sequence[Segment]], count: int, rng: np.random.Generator) -> list[Segments]:
    """Up to ``count`` distinct pairs of episodes' segments, using each episode about equally often, however long."""
    sizes = np.array([len(group) for group in groups], dtype=int)
    count = min(count, (int(sizes.sum()) ** 2 - int((sizes**2).sum())) // 2)
    chosen: dict[frozenset[tuple[int, int]], Segments] = {}
    while len(chosen) < count:
        order = rng.permutation(len(groups))
        drawn = list(zip(order.tolist(), rng.integers(sizes[order]).tolist(), strict=True))
        for a, b in zip(drawn[::2], drawn[1::2], strict=False):
            if len(chosen) < count:
                chosen.setdefault(frozenset((a, b)), (groups[a[0]][a[1]], groups[b[0]][b[1]]))
    return list(chosen.values())


def random_queries(segments: Sequence[Segment], count: int, rng: np.random.Generator) -> list[Segments]:
    """``count`` distinct pairs of segments from different episodes, using the segments about equally often."""
    _, episode, sizes = np.unique([s.episode.episode_id for s in segments], return_inverse=True, return_counts=True)
    possible = (len(segments) ** 2 - int((sizes**2).sum())) // 2
    if count > possible:
        raise PrefkitError(f"These segments make only {possible} pairs, not {count}. Ask for more episodes.")
    chosen: dict[frozenset[int], Segments] = {}
    while len(chosen) < count:
        order = rng.permutation(len(segments)).tolist()
        for a, b in zip(order[::2], order[1::2], strict=False):
            if episode[a] != episode[b] and len(chosen) < count:
                chosen.setdefault(frozenset((a, b)), (segments[a], segments[b]))
    return list(chosen.values())


def disjoint_queries(segments: Sequence[Segment], count: int, rng: np.random.Generator) -> list[Segments]:
    """``count`` pairs of segments from different episodes, with each segment in one pair at most."""
    queries: list[Segments] = []
    waiting: list[Segment] = []  # All of one episode.
    for segment in (segments[index] for index in rng.permutation(len(segments))):
        if waiting and waiting[-1].episode is not segment.episode:
            queries.append((waiting.pop(), segment))
        else:
            waiting.append(segment)
        if len(queries) == count:
            return queries
    raise PrefkitError(f"These segments make only {len(queries)} disjoint pairs, not {count}. Ask for more episodes.")


def neighbour_queries(segments: Sequence[Segment], count: int, fields: Sequence[int]) -> list[Segments]:
    """``count`` pairs that start alike in the observation ``fields``, from different episodes.

    Each segment meets its nearest neighbour, then its second nearest, and so on. An answer is then about the actions
    rather than the states, and no region holds only losers. From such a region a contrastive loss would push a policy
    away without limit.
    """
    starts = np.array([segment.episode.observations[segment.start, fields] for segment in segments])
    distances = np.linalg.norm(starts[:, None] - starts, axis=-1)
    chosen: dict[frozenset[int], Segments] = {}
    for neighbours in distances.argsort(axis=1, kind="stable").T:
        for a, b in sorted(enumerate(neighbours.tolist()), key=lambda pair: distances[pair]):
            if segments[a].episode is not segments[b].episode:
                chosen.setdefault(frozenset((a, b)), (segments[a], segments[b]))
            if len(chosen) == count:
                return list(chosen.values())
    raise PrefkitError(f"These segments make only {len(chosen)} pairs, not {count}. Ask for more episodes.")
