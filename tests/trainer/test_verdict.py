"""Folds by episode, and the verdict on held-out pairs. The learner here is a ridge regression."""

import itertools

import numpy as np
import pytest
from scipy.stats import binomtest

from data_cards import Pair
from trainer.runs.verdict import beats_chance, episode_folds, judge, verdict_sentence


def pairs_of(sides, labels=None, task="lift"):
    shared = {"task": task, "instruction": task, "start_a": 0, "start_b": 0, "length": 1, "annotator": "test"}
    return [
        Pair(episode_a=f"{task}{a}", episode_b=f"{task}{b}", label=float(label), pair_id="any", **shared)
        for (a, b), label in zip(sides, np.ones(len(sides)) if labels is None else labels, strict=True)
    ]


def some_sides(episodes, count):
    return np.random.default_rng(0).permutation(list(itertools.combinations(range(episodes), 2)))[:count]


@pytest.mark.parametrize(("episodes", "count"), [(30, 50), (60, 100), (30, 435), (400, 200)])
def test_no_held_out_pair_shares_an_episode_with_those_trained_on(episodes, count):
    pairs = pairs_of(some_sides(episodes, count)) + pairs_of(some_sides(40, 60), task="push")
    folds = episode_folds(pairs)
    for fold in folds:
        trained, held = ({e for n in places for e, _, _ in pairs[n].spans} for places in (fold.trained, fold.held))
        assert not trained & held
        assert (fold.trained < count).sum() >= 0.4 * count
        assert (fold.trained >= count).sum() >= 0.4 * 60
    held = np.concatenate([fold.held for fold in folds])
    assert len(set(held)) == len(held) >= 0.75 * len(pairs)


def test_an_episode_that_is_in_every_pair_leaves_nothing_to_hold_out():
    pairs = pairs_of([(0, other) for other in range(1, 60)])
    assert episode_folds(pairs) == []
    assert judge(pairs, np.full(59, np.nan), cross_validated=True)["verdict"] == "too few labels to tell"


@pytest.mark.parametrize(
    ("episodes", "count", "kind", "least", "most"),
    [(60, 100, "coins", 0, 3), (30, 435, "grades", 0, 5), (60, 100, "true", 90, 100)],
)
def test_chance_is_seldom_called_skill_and_skill_seldom_missed(episodes, count, kind, least, most):
    rng, sides, called = np.random.default_rng(1), some_sides(episodes, count), 0
    folds = episode_folds(pairs_of(sides))
    for _ in range(100):
        gaps = np.subtract(*rng.normal(size=(episodes, 4))[sides.T])
        seen, logits = gaps[:, :3], np.full(count, np.nan)
        kinds = {"coins": rng.random(count) < 0.5, "grades": gaps[:, 3] > 0}
        labels = kinds.get(kind, (gaps[:, 0] > 0) ^ (rng.random(count) < 0.1))
        for fold in folds:
            logits[fold.held] = seen[fold.held] @ np.linalg.lstsq(seen[fold.trained], labels[fold.trained] - 0.5, 0)[0]
        called += beats_chance(judge(pairs_of(sides, labels), logits, cross_validated=True))
    assert least <= called <= most


def test_random_scores_seldom_beat_chance_on_success_flags_with_few_failures():
    sides = np.array(list(itertools.product(range(3, 60), range(3))))
    pairs, scores = pairs_of(sides), np.random.default_rng(0).normal(size=(400, 60))
    called = [beats_chance(judge(pairs, np.subtract(*each[sides.T]), cross_validated=False)) for each in scores]
    assert np.mean(called) < 0.025
    assert beats_chance(judge(pairs, np.ones(len(pairs)), cross_validated=True))


def test_the_interval_of_independent_pairs_is_wilsons_and_ties_are_left_out():
    pairs = pairs_of(np.arange(140).reshape(70, 2), [1] * 45 + [0] * 15 + [0.5] * 10)
    found = judge(pairs, np.ones(70), cross_validated=False)
    assert found["held_out"]["interval"] == pytest.approx(binomtest(45, 60).proportion_ci(method="wilson"), abs=1e-4)
    assert all(part in verdict_sentence(found) for part in ("better than chance", "75%", "63% to 84%", "60 held-out"))


def test_a_run_without_a_verdict_is_not_called_better_than_chance():
    old = {"accuracy": {"train": {"lift": 1.0}}}
    assert not beats_chance(old)
    assert "not shown to beat chance" in verdict_sentence(old)
