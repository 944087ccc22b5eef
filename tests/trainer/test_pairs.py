"""The one sampler of pairs, against sums that are taken by hand."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from data_cards import Episode, Pair
from trainer.core.steps import PairSampler, Steps

LENGTHS = st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=4)


def sampler(lengths, **options):
    """Each segment lies in an episode of its own, between two steps that it must not read. Those earn 1e30."""
    rng, episodes, pairs = np.random.default_rng(0), [], []
    for both in lengths:
        for length in both:
            arrays = {"observations": np.zeros((length + 3, 1)), "actions": rng.normal(size=(length + 2, 1))}
            episodes.append(Episode(task="t", policy="p", rewards=np.r_[1e30, rng.random(length), 1e30], **arrays))
        a, b = (episode.episode_id for episode in episodes[-2:])
        sides = {"episode_a": a, "start_a": 1, "episode_b": b, "start_b": 1, "length": both[0], "length_b": both[1]}
        pairs.append(Pair(task="t", instruction="t", **sides, label=1, annotator="t"))
    steps = Steps(episodes, torch.device("cpu"))
    sums = np.reshape([episode.rewards[1:-1].sum(dtype=float) for episode in episodes], (-1, 2))
    return PairSampler(pairs, steps, **options), steps.column("rewards"), sums


@given(LENGTHS)
def test_each_side_is_summed_over_its_own_steps_and_scaled_as_asked(lengths):
    sides = np.array(lengths)
    to_all = sides.mean() / sides if np.diff(sides).any() else 1
    for options, scales in (({"summed": True}, 1), ({"by_pair": True}, sides.mean(1)[:, None] / sides), ({}, to_all)):
        pairs, rewards, sums = sampler(lengths, **options)
        rows, weights = pairs.rows()
        np.testing.assert_allclose(pairs.sums(rewards), sums)
        np.testing.assert_allclose((rewards[rows] * weights).sum(-1), sums * scales, rtol=1e-4)


@given(LENGTHS, st.integers(0, 9), st.booleans())
def test_sampled_and_framed_rows_stay_in_order_in_their_segment_and_stand_for_all_of_it(lengths, samples, framed):
    pairs, rewards, _ = sampler(lengths, summed=True)
    rows, weights = pairs.rows(samples=samples, framed=framed)
    assert (rewards[rows] < 1).all()
    assert (rows.diff() >= 0).all()
    assert not framed or torch.isin(rows, pairs.framed_rows()).all()
    np.testing.assert_allclose(weights.sum(-1), lengths, rtol=1e-5)


def test_sampled_steps_estimate_the_sum_over_all_steps():
    torch.manual_seed(0)
    pairs, rewards, sums = sampler([(21, 21), (3, 10)], summed=True)
    rows, weights = pairs.rows(torch.arange(2).repeat(20_000), 4)
    np.testing.assert_allclose((rewards[rows] * weights).sum(-1).view(-1, 2, 2).mean(0), sums, atol=0.1)
