"""A run made again from its stored settings."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import trainer
from annotators import AnnotateSettings, annotate
from data_cards import Episode, PrefkitError, open_dataset, write_dataset

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
POLICY = "--cloning-steps 3 --eval-episodes 0 --batch-size 4"


@pytest.mark.parametrize(
    "line", ["recouple --steps 4 --shuffle-reasons", f"ppl {POLICY} --steps 3 --alpha 0.1 --no-fall-back"]
)
def test_the_weights_are_the_same(robot, command, line):
    method, data = line.split()[0], robot.write(reasons=("it is near", "it is calm")).root
    command("pref-train", *line.split(), "--data", data, "--hidden-size", 8, "--seed", 3, "--out", "a")
    command("pref-train", method, "--config", "a", "--out", "b")
    assert Path("a/model.safetensors").read_bytes() == Path("b/model.safetensors").read_bytes()
    assert "b has the same weights as a." in command.notices
    name, flag = ("fall_back", "--fall-back") if method == "ppl" else ("shuffle_reasons", "--no-shuffle-reasons")
    command("pref-train", method, "--config", "a/config.json", flag, "--out", "c")
    old, new = (trainer.open_run(run).config["settings"] for run in "ac")
    assert new == old | {name: not old[name]}
    assert "weights" not in command.notices


@pytest.mark.parametrize("name", ["reward", "policy", "piql"])
def test_a_format_1_run_is_made_again(robot, command, name):
    """By what it does: Adam turns a gradient that is only rounding into a whole step, so weights vary by processor."""
    old, dataset = trainer.open_run(FORMAT_1 / name), open_dataset(FORMAT_1 / "dataset")

    def outputs(run):
        if name == "reward":
            return trainer.load_reward(run).logits(dataset, dataset.pairs())
        return trainer.load_policy(run)(dataset.episodes()[0].observations)

    def error(out, *flags):
        command("pref-train", old.config["method"], "--config", old, "--data", dataset.root, "--out", out, *flags)
        return np.abs(outputs(out) - outputs(old)).max() / np.abs(outputs(old)).max()

    assert error("again") < 0.05 < error("control", "--seed", 1)


def test_other_weights_are_explained(robot, command):
    shutil.copytree(FORMAT_1 / "imported", "imported")
    command("pref-train", "cpl", "--config", FORMAT_1 / "cpl")
    assert "but different weights. They have different rules for scaling" in command.notices
    command("pref-train", "cpl", "--config", "runs/cpl", "--data", robot.write(tasks={"walker": ("walk", 3)}).root)
    assert "They have different episodes and training labels." in command.notices


def test_labels_that_are_written_again_alike_are_still_a_runs_data(robot, tmp_path):
    root, teacher = robot.write().root, AnnotateSettings(teacher="oracle")
    annotate(root, "again", teacher)
    settings = trainer.BTSettings(data=root, labels="again", steps=2, hidden_size=8)
    run = trainer.train(settings, tmp_path / "run")
    annotate(root, "again", teacher, overwrite=True)
    assert trainer.evaluate_reward(run)["accuracy"] == run.metrics["accuracy"]
    (run.path / "metrics.json").unlink()
    assert trainer.train(settings, run, resume=True).metrics == run.metrics

    annotate(root, "again", AnnotateSettings(teacher="mistake"), overwrite=True)
    with pytest.raises(PrefkitError, match="pairs_again"):
        trainer.evaluate_reward(run)


def test_an_unfinished_run_of_the_first_release_is_refused_and_left_as_it_is(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "bt", tmp_path / "bt", ignore=shutil.ignore_patterns("metrics.json"))
    files = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(PrefkitError, match="first release"):
        trainer.train(trainer.BTSettings(), folder, resume=True)
    assert {path: path.read_bytes() for path in folder.iterdir()} == files


def test_a_finished_run_does_not_pass_for_that_of_a_dataset_that_has_grown(robot, tmp_path):
    settings = trainer.BTSettings(data=robot.write().root, steps=2, hidden_size=8)
    run = trainer.train(settings, tmp_path / "run")
    write_dataset(settings.data, {"train": [Episode(task="follow", policy="p0", **robot.arrays(999))]}, append=True)
    with pytest.raises(PrefkitError, match="has grown"):
        trainer.train(settings, run, resume=True)
    assert trainer.evaluate_reward(run)["accuracy"] == run.metrics["accuracy"]
