"""Arrays within a memory budget."""

import mmap
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_cards import PrefkitError, memory_budget
from data_cards.format.records import ARRAY_COLUMNS
from data_cards.store.scratch import concatenated, held_episodes


@contextmanager
def files_of_at_most(size):
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def is_mapped(array):
    return isinstance(array.base, mmap.mmap)


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=5), st.integers(0, 7), st.sampled_from([0, 1e-5, 1]))
def test_an_array_is_the_same_under_any_budget(lengths, width, gb):
    blocks = [np.random.default_rng(length).normal(size=(width, length)).T for length in lengths]
    expected = np.concatenate(blocks)
    with memory_budget(gb):
        whole = concatenated(iter(blocks), len(expected))
    np.testing.assert_array_equal(whole, expected, strict=True)
    assert is_mapped(whole) == (expected.nbytes > gb * 1e9)


def test_an_array_counts_for_as_long_as_it_lives_and_a_scratch_file_has_no_name(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with memory_budget(0.001):
        first, second = (concatenated(iter([np.ones(100_000)]), 100_000) for _ in range(2))
        assert (is_mapped(first), is_mapped(second), list((tmp_path / "prefkit").iterdir())) == (False, True, [])
        del first
        assert not is_mapped(concatenated(iter([second]), 100_000))


@pytest.mark.slow
def test_episodes_past_the_budget_are_the_same_episodes(metaworld_data):
    with memory_budget(0.00025):
        held = held_episodes(metaworld_data.iter_episodes())
    assert 0 < sum(e.observations.nbytes + e.sim_states.nbytes for e in held if not is_mapped(e.actions)) <= 250_000
    assert is_mapped(held[-1].actions)
    for ours, theirs in zip(held, metaworld_data.episodes(), strict=True):
        assert (ours.episode_id, ours.attributes) == (theirs.episode_id, theirs.attributes)
        for name in ARRAY_COLUMNS:
            np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name), strict=True)


@pytest.mark.slow
def test_an_export_is_the_same_under_any_budget_and_a_full_disk_names_the_fix(metaworld_data, command):
    export = "pref-gen", "export", metaworld_data.root, "--tasks", "pick-place", "--out"
    command(*export, "usual.npz")
    command(*export, "mapped.npz", "--memory-gb", 0)
    with np.load("usual.npz") as usual, np.load("mapped.npz") as mapped:
        np.testing.assert_equal(dict(mapped), dict(usual))
    with files_of_at_most(50_000):
        assert "XDG_CACHE_HOME" in command(*export, "full.npz", "--memory-gb", 0, fails=True)
        assert "Cannot write full.npz" in command(*export, "full.npz", fails=True)
    assert "no effect" in command(*export, "sheet", "--unlabelled", "--memory-gb", 1, fails=True)
    assert sorted(path.name for path in Path().iterdir()) == ["mapped.npz", "usual.npz"]


@pytest.mark.parametrize("gb", [-1, float("nan")])
def test_a_budget_is_a_number_from_zero(gb):
    with pytest.raises(PrefkitError, match="--memory-gb should be at least 0"), memory_budget(gb):
        pass
