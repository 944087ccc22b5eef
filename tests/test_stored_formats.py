"""What a release stored must open in every later one. Never remake these fixtures; a new format adds a folder."""

import json
from pathlib import Path

import pytest

import data_cards
import trainer

FORMAT_1 = Path(__file__).resolve().parent / "fixtures" / "format-1"


def test_a_format_1_dataset_and_its_runs_open_whole():
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    dataset = data_cards.open_dataset(FORMAT_1 / "dataset")
    assert data_cards.validate(dataset) == []
    assert [pair.pair_id for pair in dataset.pairs()] == expected["pair_ids"]
    assert {name: [pair.label for pair in dataset.pairs(labels=name)] for name in dataset.label_sets} == expected[
        "labels"
    ]
    logits = trainer.load_reward(FORMAT_1 / "reward").logits(dataset, dataset.pairs())
    assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-5)
    action = trainer.load_policy(FORMAT_1 / "policy")(dataset.episodes()[0].observations[0])
    assert action.tolist() == pytest.approx(expected["action"], abs=1e-5)
