"""What holds for every method: seeds, resuming, the run's folder, and refusing bad input."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainer
import trainer.training
from data_cards import PrefkitError
from data_cards.base.files import locked
from trainer.core import loop

REWARD = {"steps": 120, "batch_size": 8, "hidden_size": 8}
POLICY = {"steps": 120, "cloning_steps": 20, "batch_size": 4, "hidden_size": 8, "eval_episodes": 0}
METHODS = {
    "ic": (trainer.ReCouPLeSettings, REWARD),
    "ec": (trainer.ReCouPLeSettings, REWARD | {"variant": "ec"}),
    "rfp": (trainer.RFPSettings, REWARD),
    "bt-multi": (trainer.BTMultiSettings, REWARD),
    "bt": (trainer.BTSettings, REWARD),
    "ppl": (trainer.PPLSettings, POLICY),
    "estimated": (trainer.PPLSettings, POLICY | {"policy_labels": "estimated", "tasks": "push-wall"}),
    "cpl": (trainer.CPLSettings, POLICY | {"tasks": "push-wall"}),
    "sft": (trainer.SFTSettings, POLICY | {"tasks": "push-wall"}),
    "piql": (trainer.PIQLSettings, POLICY | {"reward_steps": 10, "tasks": "push-wall"}),
}


def settings_of(method, data, **changes):
    kind, values = METHODS[method]
    return kind(**values | {"data": data, "device": "cpu"} | changes)


def weights(run):
    return (run.path / "model.safetensors").read_bytes()


def interrupt(monkeypatch, settings, folder, at=110):
    """Train until step ``at`` of the first long phase, with a checkpoint at every chance."""
    step = loop._schedule

    def interrupted(phase, optimizer, number):
        if number == at:
            raise KeyboardInterrupt
        return step(phase, optimizer, number)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        patch.setattr(loop, "_schedule", interrupted)
        trainer.train(settings, folder)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_an_interrupted_run_resumes_to_the_same_weights(method, metaworld_data, tmp_path, monkeypatch, capsys):
    settings = settings_of(method, metaworld_data.root)
    whole = trainer.train(settings, tmp_path / "whole")
    interrupt(monkeypatch, settings, tmp_path / "parts")
    with pytest.raises(PrefkitError, match="--resume"):
        trainer.open_run(tmp_path / "parts")
    resumed = trainer.train(type(settings)(device="cpu"), tmp_path / "parts", resume=True)
    assert "Resuming after" in capsys.readouterr().err
    assert weights(resumed) == weights(whole)
    assert resumed.metrics == whole.metrics
    events = EventAccumulator(str(resumed.path)).Reload()
    assert [event.step for event in events.Scalars(events.Tags()["scalars"][-1])] == [50, 100, 120]


@pytest.mark.slow
def test_a_run_killed_with_sigkill_resumes_to_the_same_weights(metaworld_data, tmp_path):
    settings = settings_of("ppl", metaworld_data.root, steps=400)
    script = "import trainer.cli, trainer.core.loop; trainer.core.loop.CHECKPOINT_SECONDS = 0; trainer.cli.main()"
    process = subprocess.Popen([sys.executable, "-c", script, *shlex.split(settings.command("ppl"))], cwd=tmp_path)
    while not (tmp_path / "runs/ppl/checkpoint.safetensors").exists():
        assert process.poll() is None
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert not (tmp_path / "runs/ppl/metrics.json").exists()
    resumed = trainer.train(trainer.PPLSettings(device="cpu"), tmp_path / "runs/ppl", resume=True)
    assert weights(resumed) == weights(trainer.train(settings, tmp_path / "whole"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "change"),
    [
        ("ic", {"seed": 1}),
        ("ic", {"shuffle_reasons": True}),
        ("ic", {"printed_ic": True}),
        ("ppl", {"seed": 1}),
        ("ppl", {"shuffle_labels": True}),
        ("ppl", {"policy_labels": "deterministic"}),
        ("ppl", {"labels": "pairs"}),
        ("ppl", {"comparisons": "sparse"}),
    ],
)
def test_a_setting_changes_the_weights(method, change, metaworld_data, tmp_path):
    first = trainer.train(settings_of(method, metaworld_data.root, steps=5), tmp_path / "a")
    second = trainer.train(settings_of(method, metaworld_data.root, steps=5, **change), tmp_path / "b")
    assert weights(first) != weights(second)


@pytest.mark.slow
def test_a_resumed_run_keeps_its_settings_and_its_data(metaworld_copy, tmp_path, monkeypatch):
    settings = settings_of("cpl", metaworld_copy)
    interrupt(monkeypatch, settings, tmp_path / "run")
    with pytest.raises(PrefkitError, match="Add --resume"):
        trainer.train(settings, tmp_path / "run")
    with pytest.raises(PrefkitError, match="--seed 0, not 3"):
        trainer.train(trainer.CPLSettings(seed=3), tmp_path / "run", resume=True)
    with pytest.raises(PrefkitError, match="run of cpl, not sft"):
        trainer.train(trainer.SFTSettings(), tmp_path / "run", resume=True)
    config = json.loads((tmp_path / "run/config.json").read_text())
    config["files"]["episodes/train-00001.parquet"] = "0" * 64
    (tmp_path / "run/config.json").write_text(json.dumps(config))
    with pytest.raises(PrefkitError, match="data has changed"):
        trainer.train(settings, tmp_path / "run", resume=True)


@pytest.mark.slow
def test_a_finished_run_does_not_pass_for_one_on_new_data(metaworld_copy, tmp_path):
    run = trainer.train(settings_of("bt-multi", metaworld_copy, steps=1, tasks="pick-place"), tmp_path / "run")
    assert trainer.evaluate_reward(run.path) == run.metrics
    manifest = json.loads((metaworld_copy / "manifest.json").read_text())
    manifest["files"]["episodes/train-00000.parquet"]["sha256"] = "0" * 64
    (metaworld_copy / "manifest.json").write_text(json.dumps(manifest))
    for use in (
        trainer.evaluate_reward,
        trainer.relabel,
        lambda out: trainer.train(trainer.BTMultiSettings(), out, resume=True),
    ):
        with pytest.raises(PrefkitError, match="data has changed"):
            use(run.path)


@pytest.mark.slow
def test_a_loss_that_turns_nan_stops_the_run_and_saves_no_such_weights(metaworld_data, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(PrefkitError, match=r"NaN.*--learning-rate"):
        trainer.train(settings_of("cpl", metaworld_data.root, learning_rate=1e30), tmp_path / "run")
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "run/checkpoint.safetensors").values())
    assert not (tmp_path / "run/metrics.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "change", "message"),
    [
        ("ic", {"labels": "regret"}, "needs reasons"),
        ("ic", {"labels": "nope"}, "Choose from: pairs, policy-regret, regret"),
        ("ic", {"eval_labels": "nope"}, "Unknown label set"),
        ("ic", {"tasks": "push"}, "held out"),
        ("ic", {"device": "cuda:63"}, "Use --device cpu"),
        ("ic", {"device": "gpu"}, "Unknown device"),
        ("ppl", {"tasks": "push-wal"}, "Did you mean 'push-wall'"),
        ("ppl", {"steps": 0}, "--steps should be greater"),
        ("ppl", {"queries": 100}, "without --online"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(method, change, message, metaworld_data, tmp_path):
    with pytest.raises(PrefkitError, match=message):
        trainer.train(settings_of(method, metaworld_data.root, **change), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_missing_or_damaged_data_and_a_foreign_folder(cli, metaworld_copy, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/todo.txt").write_text("mine")
    with pytest.raises(PrefkitError, match="something other than"):
        trainer.train(settings_of("ppl", metaworld_copy), tmp_path / "notes")
    with pytest.raises(PrefkitError, match="does not exist"):
        trainer.train(settings_of("ppl", tmp_path / "absent"), tmp_path / "run")
    (metaworld_copy / "episodes/train-00000.parquet").unlink()
    assert "train-00000.parquet is missing" in cli("pref-train", "ppl", fails=True).stderr


@pytest.mark.slow
def test_a_language_model_that_cannot_be_downloaded(cli, metaworld_copy, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    message = cli("pref-train", "recouple", fails=True).stderr
    assert "Cannot load the language model google-t5/t5-small" in message
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_without_data_the_newest_that_suits_is_taken(metaworld_data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PrefkitError, match="run: pref-gen metaworld"):
        trainer.train(settings_of("cpl", None))
    for name in ("older", "newer"):
        shutil.copytree(metaworld_data.root, f"data/{name}", copy_function=shutil.copy)
    os.utime("data/older/manifest.json", (0, 0))
    runs = [trainer.train(settings_of("cpl", None, steps=1)) for _ in range(2)]
    assert "Training on data/newer. Also here, for --data: data/older." in capsys.readouterr().err
    assert [str(run.path) for run in runs] == ["runs/cpl", "runs/cpl-2"]
    assert runs[0].config["settings"]["labels"] == "regret"
    shutil.rmtree("runs/cpl")
    trainer.train(settings_of("cpl", None, steps=1, seed=7))
    assert trainer.train(trainer.CPLSettings(), resume=True).config["settings"]["seed"] == 7


@pytest.mark.slow
def test_fitting_imports_no_simulator(metaworld_data, tmp_path):
    script = f"""
import sys, trainer
trainer.train(trainer.PPLSettings(data={str(metaworld_data.root)!r}, steps=1, cloning_steps=1, eval_episodes=0))
trainer.train(trainer.ReCouPLeSettings(data={str(metaworld_data.root)!r}, steps=1))
print([name for name in ("gymnasium", "metaworld", "mujoco", "sapien") if name in sys.modules])
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "[]"


def test_a_command_spells_a_usual_default_where_another_would_apply():
    assert trainer.BTSettings(steps=3000).command("bt") == "bt --steps 3000"
    assert trainer.BTSettings(steps=3000, inputs="state").command("bt") == "bt --inputs state --steps 3000"
    assert trainer.PPLSettings(batch_size=16, online=True).command("ppl") == "ppl --batch-size 16 --online"
    assert trainer.PPLSettings(batch_size=16).command("ppl") == "ppl"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "given"),
    [
        (trainer.PPLSettings, {"score": "own:score", "lookahead": 3}),
        (trainer.PIQLSettings, {"reward": "true", "reward_steps": 5}),
        (trainer.BTSettings, {"pooling": "flatten"}),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(method, given, metaworld_data, tmp_path):
    with pytest.raises(PrefkitError, match=f"--{list(given)[-1].replace('_', '-')} (has no effect|is part of)"):
        trainer.train(method(data=metaworld_data.root, **given), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("finished", "seed"), [(False, 1), (True, 1), (True, 0)])
def test_runs_that_start_together_each_get_a_folder(finished, seed, robot, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = trainer.SFTSettings(data=str(robot.write().root), steps=2, cloning_steps=2)
    plan = trainer.training.plan_policy

    def overtaken(given):
        monkeypatch.setattr(trainer.training, "plan_policy", plan)
        trainer.train(settings.model_copy(update={"seed": seed}))
        if not finished:
            held.enter_context(locked(tmp_path / "runs/sft"))
        return plan(given)

    monkeypatch.setattr(trainer.training, "plan_policy", overtaken)
    with ExitStack() as held:
        assert str(trainer.train(settings).path) == "runs/sft-2"
    assert [trainer.open_run(f"runs/{name}").config["settings"]["seed"] for name in ("sft", "sft-2")] == [seed, 0]
