"""Datasets, journals and runs as commit c38f517 wrote them. Never remake these fixtures."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import annotators
import data_cards
import trainer

ROOT = Path(__file__).resolve().parents[1] / "fixtures" / "format-2" / "dataset"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Makes the current folder a copy of the fixtures. Runs there name their data by relative paths."""
    shutil.copytree(ROOT.parent, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return data_cards.open_dataset("cartpole")


def rows(labels):
    dataset = data_cards.open_dataset("cartpole")
    return [[p.pair_id, p.label, p.reason, p.votes] for split in dataset.splits for p in dataset.pairs(split, labels)]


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


def test_label_sets_have_the_same_rows(stored, holds):
    holds("cartpole-labels", {name: rows(name) for name in stored.label_sets})


def test_reasons_that_the_release_reworded_are_named(stored):
    assert ["swapped the clips" in problem for problem in data_cards.validate(stored)] == [True]


def test_a_persons_journal_with_swapped_sides_goes_on_unchanged(stored):
    journal, before = stored.root / "journals/human.jsonl", rows("human")
    last = stored.pairs("validation")[-1].pair_id
    more = f'{{"pair_id":"{last}","choice":"b","left":"b","time":"2027-01-02T12:00:00.000+00:00"}}\n'
    journal.write_bytes(begun := journal.read_bytes() + more.encode())
    grey = lambda segment: np.full((segment.length + 1, 16, 16, 3), 128, np.uint8)  # noqa: E731
    with annotators.labelling_page("cartpole", "human", annotators.LabelSettings(port=0), render=grey):
        pass
    assert journal.read_bytes() == begun
    assert sorted(rows("human")) == sorted([*before, [last, 0, None, None]])


def test_a_teachers_saved_answers_are_not_asked_for_again(stored, tmp_path, monkeypatch):
    (tmp_path / "calm.py").write_text("def teacher(a, b, rng):\n    return 0.25\n")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        annotators.annotate("cartpole", "calm", annotators.AnnotateSettings(teacher="calm:teacher"), keep_answers=True)
    finally:
        sys.modules.pop("calm", None)
    assert sorted(label for _, label, *_ in rows("calm")) == [0, 0, *[0.25] * 11, 1, 1]


@pytest.mark.parametrize("name", ["bt", "recouple"])
def test_a_reward_gives_the_same_values(name, stored, holds):
    model, episode = trainer.load_reward(name), stored.episodes()[0]
    rewards = model.rewards(episode.observations, episode.actions, episode.task)
    found = {"logits": model.logits(stored, stored.pairs()), "rewards": rewards}
    holds(f"cartpole-{name}", found | {"metrics": trainer.open_run(name).metrics})


@pytest.mark.parametrize("name", ["ppl", "piql"])
def test_a_policy_and_its_clone_give_the_same_probabilities(name, stored, holds):
    observations = stored.episodes()[0].observations[:3]
    found = {str(clone): trainer.load_policy(name, clone=clone).probabilities(observations) for clone in (False, True)}
    holds(f"cartpole-{name}", found)


@pytest.mark.parametrize(("name", "kind"), [("bt", trainer.BTSettings), ("ppl", trainer.PPLSettings)])
def test_a_run_that_was_killed_after_its_last_checkpoint_resumes(name, kind, stored):
    config = Path(name, "config.json")  # The release wrote the data's absolute path, which no fixture can hold.
    config.write_text(
        config.read_text().replace('": "cartpole",\n    "labels', f'": "{stored.root.resolve()}",\n    "labels')
    )
    weights = load_file(f"{name}/model.safetensors")
    for file in ("metrics.json", "model.safetensors"):
        Path(name, file).unlink()
    trainer.train(kind(), name, resume=True)
    again = load_file(f"{name}/model.safetensors")
    assert again.keys() == weights.keys()
    for key in weights:
        np.testing.assert_allclose(again[key], weights[key], atol=1e-5)
