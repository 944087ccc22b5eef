"""What a release stored must open in every later one. Never remake these fixtures; a new format adds a folder."""

import json
from pathlib import Path

import numpy as np
import pytest

import annotators
import data_cards
import trainer

FORMAT_1 = Path(__file__).resolve().parents[1] / "fixtures" / "format-1"
EPISODE_FACTS = ("episode_id", "task", "policy", "seed", "success", "success_step", "terminated", "attributes")
ARRAYS = "observations actions rewards reward_terms raw_actions policy_means policy_stds log_probs value_steps values"
PAIR_FIELDS = "pair_id task instruction episode_a start_a episode_b start_b length label score_a score_b reason"


def digest(array):
    """The shape, and a sum in which every place has its own weight."""
    return None if array is None else [*array.shape, float(array.ravel() @ np.cos(np.arange(array.size)))]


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


@pytest.mark.parametrize("name", ["dataset", "videos", "imported", "jumping", "online/data"])
def test_a_dataset_has_the_same_values_and_is_not_rewritten(name, stored, holds):
    before = {path: path.read_bytes() for path in Path(name).rglob("*") if path.is_file()}
    dataset = data_cards.open_dataset(Path(name))
    manifest = dataset.manifest
    found = {
        "splits": {split: dataset.tasks(split) for split in dataset.splits},
        "generator": [manifest.generator.name, manifest.generator.command, manifest.generator.settings],
        "facts": [manifest.versions, manifest.license, {path: file.sha256 for path, file in manifest.files.items()}],
        "tasks": {k: [t.instruction, t.action_fields, t.reward_terms, t.max_reward] for k, t in manifest.tasks.items()},
        "policies": {key: policy.settings for key, policy in manifest.policies.items()},
        "label_sets": {key: [info.origin, info.annotator, info.dense] for key, info in manifest.label_sets.items()},
        "summary": {key: data_cards.summarize(dataset)[key] for key in ("pairs", "episodes")},
    }
    for split in dataset.splits:
        for index, episode in enumerate(dataset.episodes(split)):
            arrays = [digest(getattr(episode, column)) for column in [*ARRAYS.split(), "sim_states"]]
            found[f"{split} episode {index}"] = [*(getattr(episode, fact) for fact in EPISODE_FACTS), *arrays]
        for labels in dataset.label_sets:
            fields = [*PAIR_FIELDS.split(), "reason_key", "annotator", "choice"]
            found[f"{split} {labels}"] = [[getattr(p, field) for field in fields] for p in dataset.pairs(split, labels)]
    holds(f"stored-{Path(name).parts[0]}", found)
    assert name == "jumping" or data_cards.validate(dataset) == []  # That one has wrong first observations.
    assert {path: path.read_bytes() for path in Path(name).rglob("*") if path.is_file()} == before


def test_videos_and_a_pixel_reward_give_the_same_values(stored, holds):
    dataset, model = data_cards.open_dataset("videos"), trainer.load_reward("pixels")
    clips = {name: data_cards.decode_video(video) for name, video in dataset.iter_videos("train")}
    holds("frames", {name: [*clip.shape, *clip.mean(axis=(0, 1, 2))] for name, clip in clips.items()}, 0.01)
    episode = dataset.episodes()[0]
    rewards = model.rewards(episode.observations, episode.actions, "pick", frames=clips[episode.episode_id])
    holds("run-pixels", {"rewards": rewards[::10], "logits": model.logits(dataset, dataset.pairs())}, 1e-3)


def test_a_reward_for_each_task_gives_the_same_values(stored, holds):
    dataset, model = data_cards.open_dataset("imported"), trainer.load_reward("bt")
    assert (model.covers("walker"), model.covers("push"), model.spec.hidden_size) == (True, False, 4)
    logits, accuracy = model.logits(dataset, dataset.pairs()), trainer.evaluate_reward("bt")["accuracy"]
    assert accuracy == trainer.open_run("bt", "reward").metrics["accuracy"]
    holds("run-bt", {"logits": logits, "rewards": model.step_rewards(dataset, "walker")})


@pytest.mark.parametrize("name", ["policy", "cpl", "piql", "online", "pebble"])
def test_a_policy_gives_the_same_actions(name, stored, holds):
    run, policy = trainer.open_run(name, "policy"), trainer.load_policy(name)
    observation = np.cos(np.arange(len(policy.spec.observation_fields)))
    (task,) = policy.spec.tasks
    mean, std = policy.gaussian(observation, task)
    np.testing.assert_array_equal([policy(observation), policy.actors[task](observation)], [mean, mean])
    holds(f"run-{name}", {"method": run.config["method"], "metrics": run.metrics, "mean": mean, "std": std})


@pytest.mark.parametrize(("name", "kind"), [("bt", "BT"), ("cpl", "CPL"), ("piql", "PIQL"), ("online", "PPL")])
def test_a_finished_run_is_left_as_it_is(name, kind, stored):
    weights = Path(name, "model.safetensors").read_bytes()
    run = trainer.train(getattr(trainer, f"{kind}Settings")(), name, resume=True)
    assert (run.metrics, Path(name, "model.safetensors").read_bytes()) == (trainer.open_run(name).metrics, weights)


@pytest.mark.parametrize(("name", "kind"), [("cpl", trainer.CPLSettings), ("online", trainer.PPLSettings)])
def test_a_run_that_names_no_objective_has_the_published_one(name, kind, stored):
    given = {"online": True} if name == "online" else {}
    assert trainer.train(kind(objective="published", **given), name, resume=True).metrics
    with pytest.raises(data_cards.PrefkitError, match="--objective published, not centred"):
        trainer.train(kind(objective="centred"), name, resume=True)


def grey(segment):
    return np.full((segment.length + 1, 16, 16, 3), 128, np.uint8)


def answers():
    return {p.pair_id: (p.label, p.reason) for p in data_cards.open_dataset("imported").pairs(labels="ann")}


def test_a_persons_journal_is_published_whole(stored):
    journal, before = stored / "imported/journals/ann.jsonl", answers()
    more = b'{"pair_id":"p41d15cbff17666b2f20","choice":"b","left":"b","time":"2026-12-27T10:05:00.000+00:00"}\n'
    journal.write_bytes(begun := journal.read_bytes() + more)
    with annotators.labelling_page("imported", "ann", annotators.LabelSettings(port=0), render=grey):
        pass
    assert journal.read_bytes() == begun
    assert answers() == before | {"p41d15cbff17666b2f20": (0, None)}
