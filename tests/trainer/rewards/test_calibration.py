"""Calibration, and accuracy by reason and by annotator."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import trainer
from data_cards import write_dataset
from data_cards.card.user_text import UserText
from trainer.hub import _model_card
from trainer.rewards.metrics import breakdown, calibration


def test_a_true_probability_is_calibrated_and_an_overconfident_one_is_not():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, 50_000)
    labels = (rng.random(len(logits)) < expit(logits)).astype(float)
    assert calibration(logits, labels)["ece"] < 0.01
    assert calibration(logits, expit(logits))["ece"] == pytest.approx(0, abs=1e-12)
    excess = (expit(abs(3 * logits)) - expit(abs(logits))).mean()
    assert calibration(3 * logits, labels)["ece"] == pytest.approx(excess, abs=0.005)


def test_ties_and_soft_labels_count_as_their_probabilities():
    found = calibration(np.log([1, 4, 1 / 4, 1e300]), np.array([1, 0.5, 0.3, 0]))
    assert [(each["low"], each["pairs"], each["observed"]) for each in found["bins"]] == [
        (0.5, 1, 0.5),
        (0.8, 2, pytest.approx(0.6)),
        (0.95, 1, 0),
    ]
    assert (found["ece"], found["brier"]) == pytest.approx(((0 + 2 * 0.2 + 1) / 4, (0.25 + 0.09 + 0.01 + 1) / 4))


@given(st.lists(st.tuples(st.floats(-1e4, 1e4), st.sampled_from([0, 0.25, 0.5, 1]), st.booleans()), min_size=1))
def test_the_loss_is_torchs_and_no_figure_minds_which_side_is_a(rows):
    logits, labels, swapped = map(np.array, zip(*rows, strict=True))
    found = calibration(logits, labels)
    expected = torch.nn.functional.binary_cross_entropy_with_logits(torch.tensor(logits), torch.tensor(labels * 1.0))
    assert found["log_loss"] == pytest.approx(expected.item(), abs=1e-9)
    mirrored = calibration(np.where(swapped, -logits, logits), np.where(swapped, 1 - labels, labels))
    assert mirrored.pop("bins") == found.pop("bins")
    assert mirrored == pytest.approx(found)


def test_a_breakdown_of_free_text_stays_small_and_loses_no_pair():
    names = [f"{n % 50} {'word ' * 200}" for n in range(5000)] + [f"once {n}" for n in range(5000)] + [""] * 7
    found = breakdown(names, [1] * 5000 + [0] * 5007)
    assert len(json.dumps(found)) < 4000
    assert [group["pairs"] for group in found["groups"]] == [100] * 20
    assert (found["others"], found["none"]) == ({"accuracy": 3 / 8, "pairs": 8000}, {"accuracy": 0, "pairs": 7})


def test_results_single_out_a_contrary_annotator_and_reasons_reach_no_prediction(robot, command, tmp_path):
    plain, hostile = robot.write(), "<b>[x](y)|"

    def judged(name, reasons):
        pairs = [pair for split in plain.splits for pair in plain.pairs(split)]
        pairs = [replace(p, label=1 - p.label, annotator=hostile) if n % 10 == 0 else p for n, p in enumerate(pairs)]
        pairs = [replace(pair, reason=reasons(n, pair)) for n, pair in enumerate(pairs)]
        return write_dataset(tmp_path / name, {split: plain.episodes(split) for split in plain.splits}, pairs)

    data = judged("crowd", lambda n, pair: [None, "It is  near", "it is near", hostile][n % 4])
    command("pref-train", "rfp", "--data", data.root, "--steps", 100, "--hidden-size", 32, "--out", "run")
    printed = command("pref-train", "eval", "run")
    run, pairs = trainer.open_run("run"), data.pairs("validation")
    logits = trainer.load_reward(run).logits(data, pairs, split="validation")
    right = (logits > 0) == [pair.label == 1 for pair in pairs]
    usual, contrary = run.metrics["accuracy_by_annotator"]["validation"]["groups"]
    assert (contrary["name"], contrary["pairs"]) == (hostile, 12)
    assert (
        contrary["accuracy"] == pytest.approx(right[::10].mean())
        and contrary["accuracy"] < 0.3 < 0.8 < usual["accuracy"]
    )
    by_reason = run.metrics["accuracy_by_reason"]["validation"]
    assert [(group["name"], group["pairs"]) for group in by_reason["groups"]] == [("it is near", 60), (hostile, 30)]
    assert by_reason["none"]["accuracy"] == pytest.approx(right[::4].mean())
    brier = np.square(expit(logits) - [pair.label for pair in pairs]).mean()
    assert run.metrics["calibration"]["validation"]["brier"] == pytest.approx(brier)
    assert "Accuracy by annotator in validation" in printed and hostile in printed and f"{brier:.3f}" in printed
    card = _model_card(run, {}, "user/name", UserText(), None).decode()
    assert "### Reliability in validation" in card and r"| &lt;b&gt;\[x\](y)\| |" in card and hostile not in card
    telling = trainer.evaluate_reward(run, data=judged("telling", lambda n, pair: f"{pair.choice} wins"))
    assert all(telling[key] == run.metrics[key] for key in ("accuracy", "calibration", "accuracy_by_annotator"))
