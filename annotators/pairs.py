"""Choosing which segments to compare. Sides are fixed before anything is judged, so none favours the winner."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from annotators.segments import Segment, Segments
from data_cards import PrefkitError, TaskInfo
from data_cards.format.records import Episode, Floats, Ints

_SPARE_DRAWS = 10_000_000
"""Beyond four for each pair. Shuffling may then be far from its end, as when one episode has nearly all segments."""
_DISTANCES = 1 << 18
"""Held at a time."""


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
    if last < 0 and not episode.terminated:
        return []
    starts = range(0, len(episode), spacing) if episode.terminated else [*range(0, last, spacing), last]
    return [Segment(episode, task, start, min(length, len(episode) - start)) for start in starts]


def possible_pairs(segments: Iterable[Segment]) -> int:
    """How many distinct pairs have their two segments from different episodes."""
    return _pairs_across(Counter(segment.episode.episode_id for segment in segments).values())


def _pairs_across(sizes: Collection[int]) -> int:
    return (sum(sizes) ** 2 - sum(size**2 for size in sizes)) // 2


def queries_by_episode(groups: Sequence[Sequence[Segment]], count: int, rng: np.random.Generator) -> list[Segments]:
    """Up to ``count`` distinct pairs of episodes' segments, using each episode about equally often, however long."""
    sizes = np.array([len(group) for group in groups], dtype=int)
    firsts = sizes.cumsum() - sizes

    def one_of_each() -> Ints:
        order = rng.permutation(len(groups))
        drawn: Ints = firsts[order] + rng.integers(sizes[order])
        return drawn

    segments, episode = [segment for group in groups for segment in group], np.repeat(np.arange(len(groups)), sizes)
    return _draw(segments, episode, min(count, _pairs_across(sizes.tolist())), one_of_each, rng)


def random_queries(segments: Sequence[Segment], count: int, rng: np.random.Generator) -> list[Segments]:
    """``count`` distinct pairs of segments from different episodes, using the segments about equally often."""
    return _draw(segments, _episode_numbers(segments, count), count, lambda: rng.permutation(len(segments)), rng)


def _episode_numbers(segments: Sequence[Segment], count: int) -> Ints:
    """The number of each segment's episode, provided that they make ``count`` pairs."""
    numbers: dict[str, int] = {}
    episode = np.fromiter((numbers.setdefault(s.episode.episode_id, len(numbers)) for s in segments), dtype=int)
    if count > (possible := _pairs_across(np.bincount(episode).tolist())):
        raise PrefkitError(f"These segments make only {possible} pairs, not {count}. Ask for more episodes.")
    return episode


def _draw(
    segments: Sequence[Segment], episode: Ints, count: int, shuffled: Callable[[], Ints], rng: np.random.Generator
) -> list[Segments]:
    """Pair off the segments that ``shuffled`` numbers, again and again. ``episode`` numbers each one's episode."""
    chosen: dict[int, Segments] = {}
    draws = 4 * count + _SPARE_DRAWS
    while len(chosen) < count:
        if draws > 0:
            order = shuffled()
            a, b = order[: len(order) // 2 * 2].reshape(-1, 2).T
            draws -= len(a)
        else:
            a, b = _any_pairs(episode, count, rng)
        _take(chosen, count, segments, episode, a, b)
    return list(chosen.values())


def _any_pairs(episode: Ints, count: int, rng: np.random.Generator) -> Ints:
    """(2, count) distinct pairs, drawn by their numbers among all that are possible."""
    order, sizes = episode.argsort(kind="stable"), np.bincount(episode)
    later = len(episode) - np.repeat(sizes.cumsum(), sizes)  # Each segment's partners, in later episodes.
    ends = later.cumsum()
    numbers = rng.choice(ends[-1], count, replace=False)
    first = ends.searchsorted(numbers, side="right")
    return rng.permuted(order[np.stack([first, len(episode) - ends[first] + numbers])], axis=0)


def _take(
    chosen: dict[int, Segments], count: int, segments: Sequence[Segment], episode: Ints, a: Ints, b: Ints
) -> None:
    """Add the pairs that are new and are of two episodes, in order, until ``count`` are chosen."""
    across = episode[a] != episode[b]
    a, b = a[across], b[across]
    keys = np.minimum(a, b) * len(segments) + np.maximum(a, b)
    for key, one, other in zip(keys.tolist(), a.tolist(), b.tolist(), strict=True):
        if len(chosen) == count:
            return
        chosen.setdefault(key, (segments[one], segments[other]))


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
    episode = _episode_numbers(segments, count)
    chosen: dict[int, Segments] = {}
    done = 0
    while len(chosen) < count:
        ranks = min(max(2 * done, 2 * count // len(segments) + 2), len(segments))
        neighbours, distances = _nearest(starts, ranks)
        for rank in range(done, ranks):
            order = distances[:, rank].argsort(kind="stable")
            _take(chosen, count, segments, episode, order, neighbours[order, rank])
        done = ranks
    return list(chosen.values())


def _nearest(points: Floats, count: int) -> tuple[Ints, Floats]:
    """(points, count) each point's nearest ones, itself included, and their distances. Of equals, the first wins."""
    from scipy.spatial import KDTree  # Slow to import, and only online training needs it.

    places, place = np.unique(points, axis=0, return_inverse=True)
    order, sizes = (place := place.ravel()).argsort(kind="stable"), np.bincount(place)
    # Of many points in one place, only the first few can be anyone's nearest.
    kept = np.sort(order[np.arange(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes) < count])
    tree, open_places, asked = KDTree(points[kept]), np.arange(len(places)), count + 1
    neighbours, distances = np.zeros((len(places), count), int), np.zeros((len(places), count), points.dtype)
    while open_places.size:
        asked, unsure = min(asked, len(kept)), []
        for rows in np.array_split(open_places, -(-len(open_places) * asked // _DISTANCES)):
            reach, found = tree.query(places[rows], range(1, asked + 1))
            found = kept[np.sort(found, axis=1)]
            lengths = np.linalg.norm(places[rows, None] - points[found], axis=-1)
            best = lengths.argsort(axis=1, kind="stable")[:, :count]
            neighbours[rows], distances[rows] = (np.take_along_axis(each, best, 1) for each in (found, lengths))
            # The tree rounds in another way, and orders equals as it likes, so it must have looked further than this.
            unsure.append(rows[(reach[:, -1] <= distances[rows, -1] * (1 + 1e-5)) & (asked < len(kept))])
        open_places, asked = np.concatenate(unsure), 2 * asked
    return neighbours[place], distances[place]
