import csv
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import bernoulli

import trainer
from annotators import AnnotateSettings, annotate
from data_cards import PrefkitError
from data_cards.card.dataset import edit_dataset
from data_cards.format.manifest import LabelSetInfo
from trainer.rewards.scores import disagreement, uncertainty


@pytest.fixture(scope="module")
def runs(metaworld_data, tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("runs"), {"data": str(metaworld_data.root), "steps": 3, "hidden_size": 8}
    return [trainer.train(trainer.BTMultiSettings(seed=seed, **flags), folder / str(seed)).path for seed in (0, 1)]


def test_scores_match_their_definitions():
    logits = np.random.default_rng(0).normal(0, 3, (3, 200))
    assert uncertainty(logits) == pytest.approx(bernoulli(expit(logits).mean(0)).entropy() / np.log(2))
    assert disagreement(logits) == pytest.approx(expit(logits).std(0))


def test_confident_pairs_keep_their_order_on_either_side():
    logits = np.array([[40.0, -50, 60, -70, 5000]])
    assert (np.diff(uncertainty(logits)) < 0).all()
    assert (np.diff(disagreement(np.vstack([logits, logits * 1.1]))) < 0).all()


@pytest.mark.slow
def test_one_run_puts_the_closest_calls_first(runs, metaworld_data):
    model, episodes = trainer.load_reward(runs[0]), metaworld_data.episodes()
    rewards = {e.episode_id: model.rewards(e.observations, e.actions, e.task) for e in episodes}
    gaps = {
        p.pair_id: abs(rewards[p.episode_a][p.start_a :][:32].sum() - rewards[p.episode_b][p.start_b :][:32].sum())
        for p in metaworld_data.pairs()
    }
    ranked = trainer.rank_pairs(runs[0])
    assert [gaps[pair.pair_id] for pair in ranked] == pytest.approx(sorted(gaps.values()), abs=1e-4)


@pytest.mark.slow
def test_labels_and_reasons_play_no_part(runs, metaworld_data, metaworld_copy):
    other = [replace(p, label=1 - p.label, reason="x", score_a=None, score_b=None) for p in metaworld_data.pairs()]
    with edit_dataset(metaworld_copy) as draft:
        draft.add_labels("other", LabelSetInfo(origin="import", annotator="x"), [("train", other[::-1])])
    assert trainer.rank_pairs(runs, data=metaworld_copy, labels="other") == trainer.rank_pairs(runs, by="disagreement")


@pytest.mark.slow
def test_the_command_writes_the_order_that_annotate_follows(cli, runs, metaworld_copy, tmp_path):
    cli("pref-train", "rank", *runs, "--tasks", "push-wall")
    rows = list(csv.DictReader((tmp_path / "order.csv").read_text().splitlines()))
    assert [row["task"] for row in rows] == ["push-wall"] * 60
    assert (np.diff([float(row["score"]) for row in rows]) <= 0).all()
    dataset = annotate(
        metaworld_copy, "top", AnnotateSettings(teacher="oracle", order=tmp_path / "order.csv", budget=9)
    )
    assert {pair.pair_id for pair in dataset.pairs("train", "top")} == {row["pair_id"] for row in rows[:9]}


@pytest.mark.slow
def test_bad_input(runs, tmp_path):
    (answers := tmp_path / "order.csv").write_text("pair_id,task,score,choice\n")
    for arguments, flags, message in (
        (runs[0], {"by": "disagreement"}, "two or more"),
        ([runs[0], runs[0]], {}, "same weights"),
        (tmp_path, {}, "no run at"),
        (runs, {"tasks": "push"}, "no pairs in train"),
        (runs, {"out": answers}, "Choose another --out"),
    ):
        with pytest.raises(PrefkitError, match=message):
            trainer.rank_pairs(arguments, **flags)
    assert answers.read_text() == "pair_id,task,score,choice\n"
