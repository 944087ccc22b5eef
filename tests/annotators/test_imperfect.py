"""Each imperfect teacher against its definition, on returns whose rates are known in closed form."""

import math

import numpy as np
import pytest

from annotators import AnnotateSettings, Segment
from annotators.teachers.simulated import ImperfectTeacher
from data_cards import Episode, TaskInfo

TASK = TaskInfo(instruction="go", observation_fields=["x"], action_fields=["u"])
DRAWS = 4000


def segment(*rewards):
    zeros = np.zeros((len(rewards), 1))
    episode = Episode(task="t", policy="p", observations=zeros, actions=zeros, rewards=np.array(rewards, float))
    return Segment(episode, TASK, 0, len(rewards))


def labels(teacher, queries, mean_reward=0.5, **flags):
    """The labels of the teacher with that name, NaN for a skip."""
    judge = ImperfectTeacher(mean_reward, **AnnotateSettings(teacher=teacher, **flags).flaws)
    rng = np.random.default_rng(0)
    return np.array([np.nan if (j := judge(a, b, rng)) is None else j.label for a, b in queries])


def assert_rate(events, expected):
    assert abs(np.mean(events) - expected) <= 4 * math.sqrt(expected * (1 - expected) / len(events))


@pytest.fixture(scope="module")
def uniform():
    """Queries whose returns are uniform on 0-1, and the oracle's labels."""
    returns = np.random.default_rng(1).random((DRAWS, 2))
    return [(segment(a), segment(b)) for a, b in returns], (returns[:, 0] > returns[:, 1]).astype(float)


@pytest.mark.parametrize(
    ("teacher", "flags", "errors", "ties", "skips"),
    [
        ("mistake", {}, 0.1, 0, 0),
        ("mistake", {"mistake_rate": 0.35}, 0.35, 0, 0),
        # The threshold is t = share x 0.5. Both returns are under it with chance t², and within it of each other
        # with chance 1 - (1 - t)².
        ("skip", {}, 0, 0, 0.05**2),
        ("skip", {"skip_threshold": 1}, 0, 0, 0.25),
        ("equal", {}, 0, 1 - 0.95**2, 0),
        ("equal", {"equal_threshold": 1}, 0, 0.75, 0),
        ("myopic", {}, 0, 0, 0),
        # A skip comes before a tie, and a tie is never flipped.
        ("mistake", {"mistake_rate": 1, "equal_threshold": 1, "skip_threshold": 1}, 0.25, 0.5, 0.25),
    ],
)
def test_error_tie_and_skip_rates(uniform, teacher, flags, errors, ties, skips):
    queries, truth = uniform
    found = labels(teacher, queries, **flags)
    assert_rate(found == 1 - truth, errors)
    assert_rate(found == 0.5, ties)
    assert_rate(np.isnan(found), skips)


@pytest.mark.parametrize(
    ("flags", "gap"), [({}, 1), ({}, -2), ({}, 0), ({"beta": 0.1}, 5), ({"beta": 0}, 9), ({}, 700)]
)
def test_noisy_draws_from_bradley_terry(flags, gap):
    found = labels("noisy", [(segment(gap, 1), segment(1, 0))] * DRAWS, **flags)
    assert set(found) <= {0, 1}
    assert_rate(found == 1, 1 / (1 + math.exp(-flags.get("beta", 1) * gap)))


def test_myopic_weighs_the_last_step_fully():
    early, late = segment(10, 0, 0), segment(0, 0, 9)
    judgment = ImperfectTeacher(1, **AnnotateSettings(teacher="myopic").flaws)(early, late, np.random.default_rng(0))
    assert (judgment.label, judgment.score_a, judgment.score_b) == (0, pytest.approx(8.1), 9)
    assert labels("myopic", [(early, late)], discount=0.99) == [1]


def test_ties_and_skips_go_by_undiscounted_returns():
    assert labels("equal", [(segment(10, 0, 0), segment(0, 0, 10))], discount=0.1) == [0.5]
    assert labels("skip", [(segment(10, 0, 0), segment(0, 0, 0))], discount=0.01) == [1]


@pytest.mark.parametrize(("mean_reward", "share"), [(-6, 0.1), (-6, 2), (0, 0.1), (1, 0)])
def test_a_threshold_that_is_not_above_zero_skips_nothing(mean_reward, share):
    queries = [(segment(-20), segment(-30)), (segment(-3), segment(0))]
    assert list(labels("skip", queries, mean_reward=mean_reward, skip_threshold=share)) == [1, 0]


def test_thresholds_are_strict():
    query = [(segment(1), segment(0))]
    assert np.isnan(labels("skip", query, mean_reward=1, skip_threshold=1)).all()
    assert labels("equal", query, mean_reward=1, equal_threshold=1) == [1]
