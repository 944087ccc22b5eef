"""``pref-gen ranking``, against closed forms and simulated truths, and the pairs that the page chooses for it."""

import csv
import itertools
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import expit

from annotators import import_labels, merge_labels, rank_by_answers
from annotators.ranking import standings
from data_cards import Episode, Pair, PrefkitError, write_dataset
from data_cards.store.catalog import catalog

pytestmark = pytest.mark.slow
BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def episode(number, task="lift", policy="p"):
    arrays = {"observations": np.full((3, 1), number), "actions": np.zeros((2, 1))}
    return Episode(task=task, policy=policy, attributes={"source_index": number}, **arrays)


def pair(a, b, label):
    same = {"instruction": "Go.", "start_a": 0, "start_b": 0, "length": 2, "annotator": "me"}
    return Pair(task=a.task, episode_a=a.episode_id, episode_b=b.episode_id, label=label, **same)


def write(root, episodes, answers=()):
    pairs = [pair(episodes[a], episodes[b], label) for a, b, label in answers]
    return write_dataset(root / "data", {"train": episodes}, pairs, tasks={e.task: "Go." for e in episodes})


@pytest.mark.parametrize("label", [1, 0.7, 0.5, 0])
def test_one_answer_has_the_score_and_interval_of_the_closed_form(tmp_path, label):
    rows = rank_by_answers(write(tmp_path, [episode(0), episode(1)], [(0, 1, label)]))
    score = brentq(lambda s: label - expit(2 * s) - s / 4, -9, 9)
    reach = 2.3 / np.sqrt(4 * expit(2 * score) * expit(-2 * score) + 2 / 4)
    first = next(row for row in rows if row.source_index == 0)
    assert (first.score, first.low, first.high) == pytest.approx((score, score - reach, score + reach), abs=0.003)
    assert [row.rank for row in rows] == ([1, 1] if label == 0.5 else [1, 2])


def test_tasks_and_unlinked_groups_stay_apart_and_text_stays_text(tmp_path, command):
    episodes = [*map(episode, range(6)), episode(6, "push", "=cmd()"), episode(7, "push")]
    write(tmp_path, episodes, [(0, 1, 1), (2, 1, 0), (3, 4, 0), (6, 7, 1)])
    printed = command("pref-gen", "ranking", "data")
    assert "1 of the 8" in command.notices and "never compared" in command.notices and "pref-train bt" in printed
    rows = {int(row["source_index"]): row for row in csv.DictReader(Path("ranking.csv").read_text().splitlines())}
    assert [(n, row["rank"], row["group"]) for n, row in rows.items()] == [
        *[(0, "1", "1"), (4, "2", "2"), (1, "3", "1"), (3, "4", "2"), (2, "5", "1")],
        *[(6, "1", "1"), (7, "2", "1")],
    ]
    assert (rows[6]["policy"], rows[1]["answers"], float(rows[2]["score"]) < 0) == ("'=cmd()", "2", True)
    assert len(json.loads(command("pref-gen", "ranking", "data", "--per", "policy", "--json"))["ranking"]) == 3
    Path("mine.csv").write_text("episode,grade\n")
    assert "--out" in command("pref-gen", "ranking", "data", "--out", "mine.csv", fails=True)


def test_a_grade_counts_once_and_comparisons_order_equal_grades(tmp_path):
    root = write(tmp_path, list(map(episode, range(40))), [(0, 5, 0)]).root
    (tmp_path / "g.csv").write_text("episode,grade\n" + "".join(f"{n},{1 + n % 5}\n" for n in range(40)))
    rows = rank_by_answers(import_labels(root, "g", tmp_path / "g.csv"), "g")
    assert [(row.rank, row.grade, row.answers) for row in rows] == [(1 + n // 8 * 8, 5 - n // 8, 1) for n in range(40)]
    assert rows[0].low < rows[8].score  # One grade cannot tell a 5 from a 4 for sure, though 64 pairs say so.
    rows = rank_by_answers(merge_labels(root, "both", "g,pairs"), "both")
    assert (rows[-8].source_index, rows[-1].source_index) == (5, 0)
    with pytest.raises(PrefkitError, match="--labels"):
        rank_by_answers(root)
    with pytest.raises(PrefkitError, match="one policy"):
        rank_by_answers(root, "g", per="policy")


@pytest.mark.parametrize("answers", [70, 400])
def test_intervals_cover_the_true_scores(tmp_path, answers):
    episodes, rng, covered = list(map(episode, range(40))), np.random.default_rng(0), []
    known = catalog(write(tmp_path, episodes))
    for _ in range(20):
        truth, met = rng.normal(0, 2, 40), (rng.choice(40, 2, replace=False) for _ in range(answers))
        pairs = [pair(episodes[a], episodes[b], float(rng.logistic() < truth[a] - truth[b])) for a, b in met]
        covered += [row.low < truth[row.source_index] - truth.mean() < row.high for row in standings(known, pairs, [])]
    assert 0.93 < np.mean(covered) < 0.985


def test_policies_are_told_apart_by_their_episodes_and_not_by_the_number_of_pairs(tmp_path):
    episodes, rng = [episode(n, policy="ab"[n % 2]) for n in range(24)], np.random.default_rng(0)
    known, apart = catalog(write(tmp_path, episodes)), {}
    for lead in (0, 3):
        apart[lead] = 0
        for _ in range(20):
            truth = rng.normal(size=24) + lead * (np.arange(24) % 2)
            met = itertools.combinations(range(24), 2)
            pairs = [pair(episodes[a], episodes[b], float(truth[a] > truth[b])) for a, b in met]
            best, other = standings(known, pairs, [], "policy")
            apart[lead] += best.low > other.high and (best.policy == "b" or not lead)
    assert apart[0] <= 1 and apart[3] >= 18


def test_chosen_pairs_find_more_of_the_worst_episodes_than_random_ones():
    recorded = json.loads((BENCHMARKS / "results/chosen-pairs.json").read_text())
    fresh = runpy.run_path(str(BENCHMARKS / "chosen_pairs.py"))["measure"](range(100, 110))
    for results in (recorded, fresh):
        assert np.mean(results["chosen"]) > np.mean(results["random"])
