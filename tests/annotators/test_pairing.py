import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from annotators.pairs import (
    all_segments,
    disjoint_queries,
    neighbour_queries,
    possible_pairs,
    queries_by_episode,
    random_queries,
)
from data_cards import Episode, PrefkitError


def segments(episodes, each):
    blank = {"observations": np.zeros((each + 1, 1)), "actions": np.zeros((each, 1))}
    return all_segments([Episode(task="t", policy="p", seed=n, **blank) for n in range(episodes)], None, 1, 1)


@given(st.integers(2, 5), st.integers(1, 4), st.integers(0, 99))
def test_random_queries_can_exhaust_the_distinct_pairs(episodes, each, seed):
    possible, rng = episodes * (episodes - 1) // 2 * each**2, np.random.default_rng(seed)
    queries = random_queries(segments(episodes, each), possible, rng)
    assert len({frozenset((s.episode.seed, s.start) for s in query) for query in queries}) == possible
    assert all(a.episode is not b.episode for a, b in queries)
    with pytest.raises(PrefkitError, match=f"only {possible} pairs"):
        random_queries(segments(episodes, each), possible + 1, rng)


@given(st.integers(3, 9), st.integers(1, 6), st.integers(0, 99))
def test_one_spare_episode_is_enough_for_disjoint_queries(episodes, each, seed):
    count = (episodes - 1) * each // 2
    queries = disjoint_queries(segments(episodes, each), count, np.random.default_rng(seed))
    assert len({(s.episode.seed, s.start) for query in queries for s in query}) == 2 * count
    assert all(a.episode is not b.episode for a, b in queries)


def test_neighbour_queries_take_the_nearest_starts_first():
    places = [0, 10, 0.1, 20, 10.3, 20.2]
    episodes = [
        Episode(task="t", policy="p", observations=np.full((3, 1), x), actions=np.zeros((2, 1))) for x in places
    ]
    queries = neighbour_queries(all_segments(episodes, None, 2, 2), 3, [0])
    assert [sorted(s.episode.observations[0, 0] for s in query) for query in queries] == [
        [0, 0.1],
        [20, 20.2],
        [10, 10.3],
    ]
    assert all(a.episode is not b.episode for a, b in neighbour_queries(all_segments(episodes, None, 1, 1), 60, [0]))


def distinct(pairs, count):
    """The first ``count`` of ``pairs`` that are of two episodes and new."""
    chosen = {}
    for a, b in pairs:
        if len(chosen) == count:
            break
        if a.episode is not b.episode:
            chosen.setdefault(frozenset((a, b)), (a, b))
    return list(chosen.values())


def uneven(sizes, starts=None):
    """The segments of episodes of these sizes."""
    starts = np.zeros((sum(sizes), 1)) if starts is None else starts
    parts = np.split(starts, np.cumsum(sizes)[:-1])
    episodes = [Episode(task="t", policy="p", seed=n, observations=x, actions=x) for n, x in enumerate(parts)]
    return [all_segments([episode], None, 1, 1) for episode in episodes]


SIZES = st.lists(st.integers(1, 9), min_size=2, max_size=6)


@given(SIZES, st.floats(0, 1), st.integers(0, 99))
def test_a_seed_gives_the_pairs_of_plain_shuffling(sizes, share, seed):
    groups = uneven(sizes)
    flat = list(itertools.chain(*groups))
    assert possible_pairs(flat) == len(distinct(itertools.combinations(flat, 2), None))
    count = round(share * possible_pairs(flat))

    def paired_off(shuffle):
        rng = np.random.default_rng(seed)
        while order := shuffle(rng):
            yield from zip(order[::2], order[1::2], strict=False)

    def one_of_each(rng):
        order = rng.permutation(len(groups))
        return [groups[i][j] for i, j in zip(order, rng.integers(np.array(sizes)[order]), strict=True)]

    expected = distinct(paired_off(lambda rng: [flat[i] for i in rng.permutation(len(flat))]), count)
    assert random_queries(flat, count, np.random.default_rng(seed)) == expected
    assert queries_by_episode(groups, count, np.random.default_rng(seed)) == distinct(paired_off(one_of_each), count)


def test_one_episode_with_nearly_all_segments_does_not_stall_the_drawing(monkeypatch):
    monkeypatch.setattr("annotators.pairs._SPARE_DRAWS", 0)
    groups = uneven([1, 3000, 2])
    flat, shuffles = list(itertools.chain(*groups)), []

    class Counting(np.random.Generator):
        def permutation(self, x):
            shuffles.append(x)
            return super().permutation(x)

    for count in (4000, 9002):
        queries = random_queries(flat, count, Counting(np.random.PCG64(0)))
        assert len(queries) == len(distinct(queries, None)) == count
        assert 0.45 < np.mean([a.episode.seed == 1 for a, _ in queries]) < 0.55
    assert len(shuffles) < 40  # Shuffling alone would take tens of thousands.


@given(SIZES, st.floats(0, 1), st.sampled_from([1, 3, 1000]), st.integers(0, 99))
@settings(deadline=None)
def test_neighbours_are_those_of_the_full_table_of_distances(sizes, share, grid, seed):
    """On a coarse grid, many starts are the same or equally far apart."""
    starts = np.random.default_rng(seed).integers(grid, size=(sum(sizes), 3)).astype(np.float32) / 7
    flat = list(itertools.chain(*uneven(sizes, starts)))
    distances, count = np.linalg.norm(starts[:, None] - starts, axis=-1), round(share**3 * possible_pairs(flat))
    ranks = distances.argsort(axis=1, kind="stable").T.tolist()
    ordered = [(flat[a], flat[b]) for rank in ranks for a, b in sorted(enumerate(rank), key=distances.__getitem__)]
    assert neighbour_queries(flat, count, [0, 1, 2]) == distinct(ordered, count)
