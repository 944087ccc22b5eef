"""Arrays within a memory budget."""

import gc
import multiprocessing
import resource
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_cards import PrefkitError, memory_budget
from data_cards.format.schema import ARRAY_COLUMNS
from data_cards.store.scratch import concatenated, current_budget, held_episodes


@contextmanager
def files_of_at_most(size):
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=5), st.integers(0, 7), st.sampled_from([0, 1e-5, 1]))
def test_an_array_is_the_same_under_any_budget(lengths, width, gb):
    blocks = [np.random.default_rng(length).normal(size=(width, length)).T for length in lengths]
    expected = np.concatenate(blocks, dtype=np.float32)
    with memory_budget(gb):
        whole = concatenated(iter(blocks), expected.shape, np.float32)
        np.testing.assert_array_equal(whole, expected, strict=True)
        assert current_budget().used == (expected.nbytes if expected.nbytes <= gb * 1e9 else 0)
        del whole
        assert current_budget().used == 0


def test_episodes_past_the_budget_are_the_same_episodes(metaworld_data):
    with memory_budget(0.001):
        held = held_episodes(metaworld_data.iter_episodes())
        assert 0 < current_budget().used <= 250_000 < sum(e.observations.nbytes + e.sim_states.nbytes for e in held)
    for ours, theirs in zip(held, metaworld_data.episodes(), strict=True):
        assert (ours.episode_id, ours.attributes) == (theirs.episode_id, theirs.attributes)
        for name in ARRAY_COLUMNS:
            np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name), strict=True)


def test_a_scratch_file_has_no_name_and_its_pages_do_not_stay_resident(tmp_path, monkeypatch):
    def resident():
        return [each.rss for each in psutil.Process().memory_maps() if each.path.startswith(str(tmp_path))]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with memory_budget(0):
        whole = concatenated([np.ones(10**6)], (10**6,), np.float32)
    assert (whole.sum(), list(tmp_path.glob("prefkit/*"))) == (10**6, [])
    assert any(time.sleep(0.01) or resident() == [0] for _ in range(3000))

    def read_as_a_loaders_worker():
        assert whole.sum() == 10**6
        assert any(time.sleep(0.01) or resident() == [0] for _ in range(300))

    (worker := multiprocessing.get_context("fork").Process(target=read_as_a_loaders_worker)).start()
    worker.join()
    assert worker.exitcode == 0
    whole = None
    gc.collect()
    assert any(time.sleep(0.01) or resident() == [] for _ in range(3000))


def test_an_export_is_the_same_under_any_budget_and_a_full_disk_names_the_flag(metaworld_data, command):
    export = "pref-gen", "export", metaworld_data.root, "--tasks", "pick-place", "--out"
    command(*export, "usual.npz")
    command(*export, "mapped.npz", "--memory-gb", 0)
    with np.load("usual.npz") as usual, np.load("mapped.npz") as mapped:
        np.testing.assert_equal(dict(mapped), dict(usual))
    with files_of_at_most(50_000):
        assert "Raise --memory-gb" in command(*export, "full.npz", "--memory-gb", 0, fails=True)
        assert "Cannot write full.npz" in command(*export, "full.npz", fails=True)
    assert "no effect" in command(*export, "sheet", "--unlabelled", "--memory-gb", 1, fails=True)
    assert sorted(path.name for path in Path().iterdir()) == ["mapped.npz", "usual.npz"]


@pytest.mark.parametrize("gb", [-1, float("nan")])
def test_a_budget_is_a_number_from_zero(gb):
    with pytest.raises(PrefkitError, match="--memory-gb should be at least 0"), memory_budget(gb):
        pass
