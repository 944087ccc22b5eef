"""A format-2 dataset must open in every later release. Never remake its fixture."""

from pathlib import Path

import numpy as np
import pytest

import data_cards

ROOT = Path(__file__).resolve().parents[1] / "fixtures" / "format-2" / "dataset"


def test_a_format_2_dataset_has_the_same_values():
    dataset = data_cards.open_dataset(ROOT)
    facts, episodes = dataset.manifest.facts, dataset.episodes()
    assert (dataset.manifest.format_version, data_cards.validate(dataset)) == (2, [])
    assert (facts.fps, facts.log_prob_kind) == (50, "categorical")
    assert facts.action_space == data_cards.ActionSpace(kind="discrete", n=3)
    assert [(e.episode_id, e.actions[:, 0].tolist(), e.terminated, e.attributes) for e in episodes] == [
        ("e40e6c2677cb9b7d94d0", [0, 1], True, {"source_index": 0}),
        ("84d49831c790e5aa8c0d", [1, 2, 0, 1], False, {"source_index": 1}),
        ("cb941c7233ea6cee8dde", [2, 0, 1], True, {"source_index": 2}),
    ]
    assert episodes[0].observations.tolist() == [[0, 0.25], [0.5, 0.75], [1, 1.25]]
    np.testing.assert_allclose(np.exp(episodes[1].log_probs), [1 / 3] * 4, rtol=1e-6)
    assert [(pair.pair_id, pair.lengths, pair.label, pair.votes) for pair in dataset.pairs()] == [
        ("p8dcf324c1f88a99519f", (2, 4), 0.25, (0, 0.5)),
        ("p60c4c0eadd4a8868356", (3, 3), 1, None),
    ]
    assert [(query.pair_id, query.spans) for query in dataset.queries()] == [
        ("p91d1cde4ee6e6533a01", (("cb941c7233ea6cee8dde", 0, 3), ("e40e6c2677cb9b7d94d0", 0, 2)))
    ]
    for camera, shade in zip(dataset.cameras, (60, 180), strict=True):
        clips = [data_cards.decode_video(video) for _, video in dataset.iter_videos("train", camera)]
        assert [(len(clip), clip.mean()) for clip in clips] == [(n, pytest.approx(shade, abs=3)) for n in (3, 5, 4)]
    assert dataset.cameras == ["front", "wrist"]
