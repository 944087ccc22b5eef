from collections import Counter

import numpy as np
import pytest
from scipy import special, stats

from annotators import AnnotateSettings, annotate
from annotators.teachers.wordings import WORDINGS
from data_cards import Episode, Pair, TaskInfo, write_dataset
from datagen.metaworld.reward_terms import TERM_NAMES

KEYS = ["grasp", "lift", "success"]
TASK = TaskInfo(instruction="go", observation_fields=["x"], action_fields=["u"], reward_terms=KEYS)


def episode(terms, steps, seed):
    terms = np.tile(np.array(terms, dtype=float), (steps, 1))
    blank = {"observations": np.zeros((steps + 1, 1)), "actions": np.zeros((steps, 1))}
    return Episode(task="t", policy="p", seed=seed, rewards=terms.sum(1), reward_terms=terms, **blank)


@pytest.fixture
def explain(tmp_path_factory):
    """The oracle's labels for pairs of single steps, with the winner on each side in turn."""

    def run(winner, loser, count, **settings):
        episodes, pairs = [episode(winner, count, 0), episode(loser, count, 1)], []
        for n in range(count):
            a, b = (each.episode_id for each in episodes[:: 1 if n % 2 else -1])
            spans = {"episode_a": a, "start_a": n, "episode_b": b, "start_b": n, "length": 1}
            pairs.append(Pair(task="t", instruction="go", label=0.5, annotator="ann", **spans))
        dataset = write_dataset(tmp_path_factory.mktemp("reasons") / "d", {"train": episodes}, pairs, tasks={"t": TASK})
        return annotate(dataset, "why", AnnotateSettings(teacher="oracle", **settings)).pairs(labels="why")

    return run


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [1.0, 3.0])
def test_reason_frequencies_match_the_softmax(explain, temperature):
    pairs = explain([2, 0.5, 1], [0.5, 1, 0.5], 3000, reasons="softmax", reason_temperature=temperature)
    counts = Counter(pair.reason_key for pair in pairs)
    expected = 3000 * special.softmax(np.array([1.5, -0.5, 0.5]) / temperature)
    assert stats.chisquare([counts[key] for key in KEYS], expected).pvalue > 1e-4
    assert {(pair.reason_key, pair.reason) for pair in pairs} == {(key, s) for key in KEYS for s in WORDINGS[key]}


@pytest.mark.parametrize("reasons", ["softmax", "argmax"])
def test_a_huge_advantage_always_gives_the_reason(explain, reasons):
    assert {pair.reason_key for pair in explain([9e3, 5e3, 0], [9e3, 0, 1], 20, reasons=reasons)} == {"lift"}


@pytest.mark.slow
def test_sparse_reasons_are_a_subset_of_the_full_ones(explain):
    sparse, full = (explain([2, 1, 1], [1, 1, 1], 1000, reasons="softmax", reason_fraction=f) for f in (0.1, 1))
    kept = [(few, every) for few, every in zip(sparse, full, strict=True) if few.reason]
    assert stats.binomtest(len(kept), 1000, 0.1).pvalue > 0.01
    assert all(few == every for few, every in kept)


def test_a_tie_has_no_reason(explain):
    assert {(pair.label, pair.reason) for pair in explain([1, 0, 0], [0, 1, 0], 4, reasons="argmax")} == {(0.5, None)}


def test_every_term_has_six_wordings_of_its_own():
    groups = [WORDINGS[key] for key in {key for names in TERM_NAMES.values() for key in names}]
    sentences = [sentence for group in groups for sentence in group]
    assert len(set(sentences)) == len(sentences)
    assert min(map(len, groups)) >= 6
