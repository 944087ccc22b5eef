"""Validation curves: they end at the run's own figures, and change no weight."""

from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainer

STORED = Path(__file__).resolve().parents[1] / "fixtures" / "format-1"


def curves(run):
    events = EventAccumulator(str(run.path)).Reload()
    return {tag: {each.step: each.value for each in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def unwatched_weights(settings, folder, monkeypatch):
    for package in ("rewards", "policies"):
        monkeypatch.setattr(f"trainer.{package}.training.validation_pairs", lambda *arguments: [])
    run = trainer.train(settings, folder)
    assert all(tag.startswith("loss/") for tag in curves(run))
    return (run.path / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("kind", "given", "phase"),
    [(trainer.BTSettings, {}, "bt second"), (trainer.RFPSettings, {"readout": "reasons", "tasks": "second"}, "rfp")],
)
def test_a_rewards_curves_end_at_its_metrics(kind, given, phase, robot, tmp_path, monkeypatch):
    data = robot.write(tasks={"first": ("follow", 4), "second": ("obey", 3)}, reasons=("it is near", "it is true"))
    settings = kind(data=data.root, steps=60, hidden_size=8, batch_size=16, **given)
    run = trainer.train(settings, tmp_path / "run")
    found, pairs = curves(run), data.pairs("validation", tasks=["second"])
    assert list(found[f"validation_accuracy/{phase}"]) == [50, 60]
    assert found[f"validation_accuracy/{phase}"][60] == pytest.approx(run.metrics["accuracy"]["validation"]["second"])
    logits = trainer.load_reward(run).logits(data, pairs, split="validation")
    expected = np.logaddexp(0, [-z if pair.label else z for z, pair in zip(logits, pairs, strict=True)]).mean()
    assert found[f"validation_loss/{phase}"][60] == pytest.approx(expected, rel=1e-4)
    assert (run.path / "model.safetensors").read_bytes() == unwatched_weights(settings, tmp_path / "plain", monkeypatch)


def test_a_pixel_models_loss_ends_at_its_metrics(robot, tmp_path):
    run = trainer.train(trainer.BTMultiSettings(data=STORED / "videos", steps=2, batch_size=2), tmp_path / "run")
    expected = run.metrics["calibration"]["validation"]["log_loss"]
    assert curves(run)["validation_loss/bt-multi"] == {2: pytest.approx(expected, rel=1e-3)}


@pytest.mark.parametrize("kind", [trainer.PPLSettings, trainer.PIQLSettings])
def test_a_policys_curves_end_at_its_diagnostics(kind, robot, tmp_path, monkeypatch):
    data = robot.write()
    given = {"reward_steps": 2} if kind is trainer.PIQLSettings else {}
    settings = kind(data=data.root, steps=10, cloning_steps=100, hidden_size=16, **given)
    run = trainer.train(settings, tmp_path / "run")
    found, expected = curves(run), run.metrics["diagnostics"]["follow"]["validation_accuracy"]
    assert found[f"validation_accuracy/follow {settings.method}"] == {10: pytest.approx(expected)}
    assert found["validation_loss/follow cloning"][100] == pytest.approx(found["loss/follow cloning"][100], rel=0.2)
    assert (run.path / "model.safetensors").read_bytes() == unwatched_weights(settings, tmp_path / "plain", monkeypatch)
