from collections import Counter

import numpy as np
import pytest
from scipy import special, stats

from annotators.segments import Segment
from annotators.settings import ReasonSettings
from annotators.teachers.reasons import reason_annotator
from annotators.teachers.simulated import EXACT_TEACHERS
from annotators.teachers.teacher import label_queries
from annotators.teachers.wordings import WORDINGS
from data_cards import Episode
from data_cards.format.manifest import TaskInfo
from datagen.metaworld.reward_terms import TERM_NAMES

KEYS = ["grasp", "lift", "success"]
TASK = TaskInfo(instruction="go", observation_fields=["x"], action_fields=["u"], reward_terms=KEYS)


def segment(terms, number):
    terms = np.array([terms], dtype=float)
    blank = {"observations": np.zeros((2, 1)), "actions": np.zeros((1, 1))}
    return Segment(
        Episode(task="t", policy="p", seed=number, rewards=terms.sum(1), reward_terms=terms, **blank), TASK, 0, 1
    )


def explain(winner, loser, count, **settings):
    """Labelled pairs, with the winner on each side in turn."""
    queries = [(segment(winner, n), segment(loser, n))[:: 1 if n % 2 else -1] for n in range(count)]
    reasons = reason_annotator(ReasonSettings(**settings))
    return label_queries(queries, EXACT_TEACHERS["oracle"], annotator="oracle", reasons=reasons)


@pytest.mark.parametrize("temperature", [1.0, 3.0])
def test_reason_frequencies_match_the_softmax(temperature):
    pairs = explain([2, 0.5, 1], [0.5, 1, 0.5], 3000, reasons="softmax", reason_temperature=temperature)
    counts = Counter(pair.reason_key for pair in pairs)
    expected = 3000 * special.softmax(np.array([1.5, -0.5, 0.5]) / temperature)
    assert stats.chisquare([counts[key] for key in KEYS], expected).pvalue > 0.01
    assert {(pair.reason_key, pair.reason) for pair in pairs} == {(key, s) for key in KEYS for s in WORDINGS[key]}


@pytest.mark.parametrize("reasons", ["softmax", "argmax"])
def test_a_huge_advantage_always_gives_the_reason(reasons):
    assert {pair.reason_key for pair in explain([9e3, 5e3, 0], [9e3, 0, 1], 20, reasons=reasons)} == {"lift"}


def test_sparse_reasons_are_a_subset_of_the_full_ones():
    sparse, full = (explain([2, 1, 1], [1, 1, 1], 1000, reasons="softmax", reason_fraction=f) for f in (0.1, 1))
    kept = [(few, every) for few, every in zip(sparse, full, strict=True) if few.reason]
    assert stats.binomtest(len(kept), 1000, 0.1).pvalue > 0.01
    assert all(few == every for few, every in kept)


def test_a_tie_has_no_reason():
    assert {(pair.label, pair.reason) for pair in explain([1, 0, 0], [0, 1, 0], 4, reasons="argmax")} == {(0.5, None)}


def test_every_term_has_six_wordings_of_its_own():
    groups = [WORDINGS[key] for key in {key for names in TERM_NAMES.values() for key in names}]
    sentences = [sentence for group in groups for sentence in group]
    assert len(set(sentences)) == len(sentences)
    assert min(map(len, groups)) >= 6
