"""Which labels a run learns from, and what its figures are of."""

import csv
import json
from dataclasses import fields, replace
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest

import annotators
import data_cards
import trainer
from data_cards import Episode, Pair, Query, write_dataset

pytestmark = pytest.mark.slow

REWARD = ["--steps", 60, "--hidden-size", 16]
POLICY = ["--steps", 2, "--cloning-steps", 2, "--hidden-size", 8]


def add_contrary(dataset, name="human"):
    """A person's answers, each the opposite of the one in ``pairs``."""
    pairs = [pair for split in dataset.splits for pair in dataset.pairs(split) if pair.label != 0.5]
    sheet = dataset.root.parent / f"{name}.csv"
    sheet.write_text("pair_id,choice\n" + "".join(f"{p.pair_id},{'b' if p.label else 'a'}\n" for p in pairs))
    return annotators.import_labels(dataset, name, sheet)


@pytest.mark.parametrize(("method", "small"), [("ppl", [*POLICY, "--eval-episodes", 0]), ("bt", ["--steps", 1])])
def test_a_persons_labels_are_not_passed_over(metaworld_copy, command, follow, tmp_path, method, small):
    data = add_contrary(data_cards.open_dataset(metaworld_copy)).root
    refused = "pref-train", method, "--data", data, "--out", "run", *small
    message = command(*refused, fails=True)
    assert not (tmp_path / "run").exists()
    assert "'human'" in follow(message, "--labels", *refused)
    assert trainer.open_run("run").config["settings"]["labels"] == "human"


def test_other_simulated_sets_leave_the_default_as_it_is(metaworld_data, command):
    assert len(metaworld_data.label_sets) > 1
    printed = command("pref-train", "bt", "--data", metaworld_data.root, "--steps", 1)
    assert "'pairs'" in printed and "oracle" in printed


def test_the_only_label_set_of_the_newest_dataset_is_trained_on(robot, command):
    older = robot.write("older")
    episodes = {split: older.episodes(split) for split in older.splits}
    pair = older.pairs()[0]
    query = Query(**{field.name: getattr(pair, field.name) for field in fields(Query)})
    newer = write_dataset("data/newer", episodes, queries=[query], tasks={"follow": "follow the signal"})
    (sheet := robot.folder / "me.csv").write_text(f"pair_id,choice\n{query.pair_id},a\n")
    annotators.import_labels(newer, "me", sheet)
    command("pref-train", "sft", *POLICY)
    settings = trainer.open_run("runs/sft").config["settings"]
    assert (settings["data"], settings["labels"]) == (str(newer.root.resolve()), "me")


def test_accuracy_is_given_against_each_set_by_name(robot, command):
    data = add_contrary(robot.write()).root
    printed = command("pref-train", "bt", "--data", data, "--labels", "human", "--out", "run", *REWARD)
    metrics = trainer.open_run("run").metrics
    own = metrics["training_labels"]
    assert (metrics["eval_labels"], own["eval_labels"]) == ("pairs", "human")
    accuracy = own["accuracy"]["validation"]["follow"]
    assert accuracy > 0.7 and metrics["accuracy"]["validation"]["follow"] == pytest.approx(1 - accuracy)
    assert f"{1 - accuracy:.0%} of validation" in next(line for line in printed.splitlines() if "'pairs'" in line)
    assert f"{accuracy:.0%} of validation" in printed.rpartition("'human'")[2] and len(printed.splitlines()) <= 6
    printed = command("pref-train", "eval", "run")
    assert printed.index("'pairs'") < printed.index(f"{1 - accuracy:.3f}") < printed.index("'human'")
    assert trainer.evaluate_reward("run") == metrics
    assert (
        json.loads(command("pref-train", "eval", "run", "--eval-labels", "human", "--json"))["eval_labels"] == "human"
    )

    command("pref-train", "bt", "--config", "run", "--eval-labels", "human", "--out", "other")
    assert trainer.evaluate_reward("other", data=data)["eval_labels"] == "human"
    (title,) = (line for line in command("pref-train", "compare", "run", "other").splitlines() if "Results" in line)
    assert "'pairs'" in title and "'human'" in title


def test_a_run_of_some_tasks_says_how_much_it_covers(robot, command):
    data = robot.write(tasks={task: (task, 3) for task in ("one", "two", "three")}).root
    trained = command("pref-train", "bt", "--data", data, "--tasks", "two", "--out", "run", "--steps", 1)
    for printed in (trained, command("pref-train", "eval", "run"), command("pref-train", "compare", "run")):
        assert "1 of the dataset's 3 tasks" in printed and "one, three" in printed
    for name in ("score", "relabel"):
        assert "56 of the dataset's 168 episodes" in command("pref-train", name, "run")
        assert "one, three" in command.notices
    assert pq.read_metadata("run/rewards.parquet").num_rows == 56
    command("pref-train", "rank", "run")
    assert "one, three" in command.notices
    with (robot.folder / "order.csv").open() as order:
        assert {row["task"] for row in csv.DictReader(order)} == {"two"}


def write_with_copies(*arguments, **options):
    """As version 0.1.0 wrote a dataset: equal episodes stay in the splits that they are given."""
    with mock.patch.object(Episode, "steps_id", Episode.content_id):
        return write_dataset(*arguments, **options)


def with_copies(robot, count):
    """The first ``count`` of 16 validation episodes are copies of training ones, under other seeds."""
    plain = robot.write("plain")
    train, held = plain.episodes("train"), plain.episodes("validation")
    held[:count] = [replace(episode, seed=n, episode_id="") for n, episode in enumerate(train[:count])]
    pairs = [
        replace(plain.pairs()[0], episode_a=a.episode_id, episode_b=b.episode_id, label=n % 2, pair_id="")
        for n, a in enumerate(held)
        for b in held[:n]
    ]
    return write_with_copies("data/copied", {"train": train, "validation": held}, plain.pairs() + pairs)


def test_no_figure_counts_copies_of_training_episodes(robot, command):
    data, unseen = with_copies(robot, 6), 10 * 9 // 2
    assert "75 of the 120" in command("pref-train", "bt", "--data", data.root, *REWARD) + command.notices
    assert trainer.open_run("runs/bt").metrics["pairs"]["validation"] == {"follow": unseen}
    command("pref-train", "cpl", "--data", data.root, *POLICY)
    assert trainer.open_run("runs/cpl").metrics["diagnostics"]["follow"]["validation_pairs"] == unseen
    assert len(trainer.PairDataset(data, "validation")) == unseen


def test_a_split_of_copies_has_no_accuracy_and_no_curve(robot, command, tmp_path):
    command("pref-train", "bt", "--data", with_copies(robot, 16).root, *REWARD)
    assert "120 of the 120" in command.notices
    assert list(trainer.open_run("runs/bt").metrics["accuracy"]) == ["train"]
    (events,) = (tmp_path / "runs/bt").glob("events.*")
    assert b"loss/bt" in events.read_bytes() and b"validation" not in events.read_bytes()


@pytest.fixture
def filmed(robot):
    """Episodes that only their frames tell apart. The last validation one repeats a training one's."""
    still = {"observations": np.zeros((3, 1)), "actions": np.zeros((2, 1))}
    episodes = [Episode(task="t", policy="p", seed=seed, **still) for seed in range(5)]
    frames = (np.full((3, 32, 32, 3), shade, np.uint8) for shade in (0, 60, 120, 180, 0))
    videos = {e.episode_id: data_cards.encode_video(each) for e, each in zip(episodes, frames, strict=True)}
    same = {"task": "t", "instruction": "go", "start_a": 0, "start_b": 0, "length": 2, "label": 1, "annotator": "t"}
    ids = [episode.episode_id for episode in episodes]
    pairs = [Pair(episode_a=ids[a], episode_b=ids[b], **same) for a, b in ((0, 1), (2, 3), (3, 4))]
    return write_with_copies(
        robot.folder / "filmed", {"train": episodes[:2], "validation": episodes[2:]}, pairs, videos=videos
    )


def test_frames_tell_episodes_apart(filmed):
    assert trainer.PairDataset(filmed, "validation").pairs == filmed.pairs("validation")[:-1] != []


def test_a_policy_says_that_it_sees_no_camera(filmed, command):
    command("pref-train", "cpl", "--data", filmed.root, *POLICY)
    assert "cameras (main)" in command.notices
    assert any("cameras (main)" in warning for warning in trainer.open_run("runs/cpl").metrics["warnings"])
