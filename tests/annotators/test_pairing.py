import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from annotators.proposing import all_segments, disjoint_queries, neighbour_queries, random_queries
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
