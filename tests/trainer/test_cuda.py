"""What only a real GPU can show. These need no simulator, and the reward methods need the language model."""

import gc
import itertools
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import trainer
from data_cards import PrefkitError, encode_video, write_dataset
from trainer.core import devices, loop

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and pytest --gpu")

CUDA = torch.device("cuda")
REWARD = {"steps": 120, "batch_size": 64, "hidden_size": 32}
POLICY = {"steps": 120, "cloning_steps": 60, "hidden_size": 32}
METHODS = {
    "ic": trainer.ReCouPLeSettings(**REWARD, segment_samples=0),
    "ec": trainer.ReCouPLeSettings(**REWARD, variant="ec", segment_samples=4),
    "rfp": trainer.RFPSettings(**REWARD),
    "bt": trainer.BTSettings(**REWARD),
    "ppl": trainer.PPLSettings(**POLICY, objective="centred"),
    "published": trainer.PPLSettings(**POLICY, objective="published", policy_labels="estimated"),
    "cpl": trainer.CPLSettings(**POLICY, likelihood="squared", objective="published"),
    "sft": trainer.SFTSettings(**POLICY),
    "improve": trainer.ImproveSettings(**POLICY, rounds=2, critic_steps=60, reward_steps=60, fall_back=False),
    "piql": trainer.PIQLSettings(**POLICY, reward_steps=60),
}
COUNTING = """
import trainer
CALLS = []

def loss(batch):
    CALLS.append(batch.segments.device.type)
    return trainer.losses.bt(batch)

def score(log_policy, log_behavior):
    CALLS.append(log_policy.device.type)
    return log_policy
"""


@pytest.fixture
def data(robot, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return str(robot.write(reasons=("it is closer", "it follows better")).root)


@pytest.fixture(params=["resident", "streamed"])
def placement(request, monkeypatch):
    monkeypatch.setattr(devices, "_DATA_SHARE", 0.5 if request.param == "resident" else 0)


def on(device, method, data, **changes):
    return METHODS[method].model_copy(update={"data": data, "device": device, **changes})


def weights(run):
    return (run.path / "model.safetensors").read_bytes()


@pytest.mark.parametrize("method", METHODS)
def test_replayed_updates_reach_the_weights_of_plain_ones(method, data, placement, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(1), replay(graph)))
    replayed, count = trainer.train(on("cuda", method, data)), len(replays)
    stepper = loop.stepper
    monkeypatch.setattr(loop, "stepper", lambda phase, *rest: stepper(replace(phase, calls_plugin=True), *rest))
    assert weights(trainer.train(on("cuda", method, data))) == weights(replayed)
    assert len(replays) == count >= 120 - devices.WARM_UP
    assert weights(trainer.train(on("cuda", method, data, seed=1))) != weights(replayed)


@pytest.mark.parametrize("method", METHODS)
def test_an_interrupted_run_resumes_to_the_same_weights(method, data, placement, tmp_path, monkeypatch, capsys):
    settings, schedule = on("cuda", method, data), loop._schedule

    def interrupted(phase, optimizer, step):
        if step == 110:
            raise KeyboardInterrupt
        schedule(phase, optimizer, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        patch.setattr(loop, "_schedule", interrupted)
        trainer.train(settings, tmp_path / "parts")
    assert weights(trainer.train(settings, tmp_path / "parts", resume=True)) == weights(trainer.train(settings))
    assert "Resuming after" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["ppl", "published", "cpl", "sft", "improve", "piql"])
def test_on_the_same_batches_a_gpu_learns_the_cpus_policy(method, data, monkeypatch):
    monkeypatch.setattr(devices, "_DATA_SHARE", 0)
    runs = [on("cpu", method, data), on("cuda", method, data), on("cpu", method, data, seed=1)]
    observations = np.random.default_rng(0).uniform(-1, 1, (200, 3)).astype(np.float32)
    cpu, cuda, other = (trainer.load_policy(trainer.train(each).path)(observations, "follow") for each in runs)
    assert np.abs(cuda - cpu).mean() < np.abs(other - cpu).mean() / 5


def test_a_users_function_is_called_at_every_step(data, tmp_path, monkeypatch):
    (tmp_path / "counting.py").write_text(COUNTING)
    monkeypatch.syspath_prepend(tmp_path)
    for settings in (
        trainer.CustomRewardSettings(**REWARD, loss="counting:loss", data=data, device="cuda"),
        trainer.PPLSettings(**POLICY, score="counting:score", data=data, device="cuda"),
    ):
        trainer.train(settings)
        assert sys.modules["counting"].CALLS.count("cuda") >= 120
        sys.modules["counting"].CALLS.clear()


def test_a_run_leaves_the_callers_random_numbers_alone(data):
    torch.manual_seed(7)
    expected = torch.rand(3, device=CUDA), torch.rand(3)
    torch.manual_seed(7)
    trainer.train(on("cuda", "ppl", data))
    assert all(map(torch.equal, expected, (torch.rand(3, device=CUDA), torch.rand(3))))


def test_many_runs_in_a_process_take_no_more_memory_than_two(data):
    reserved = []
    for _ in range(8):
        trainer.train(on("cuda", "piql", data))
        gc.collect()
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[1]


def test_an_older_graph_may_be_freed_while_one_is_recorded():
    def recorded(before):
        total = torch.zeros((), device=CUDA)
        replay = devices.Replay(lambda batch: (before(), total.add_(batch[0]))[1], lambda: (total * 0 + 1,), CUDA)
        assert [replay().item() for _ in range(6)] == [1, 2, 3, 4, 5, 6]
        return replay

    older, calls = [recorded(lambda: None)], itertools.count()
    recorded(lambda: next(calls) == devices.WARM_UP and older.clear())
    assert not older


def test_a_full_gpu_is_named_and_the_run_goes_on_without_it(data, tmp_path):
    settings = on("cuda", "sft", data, batch_size=400_000, hidden_size=128, steps=5)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1e8) / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(PrefkitError, match="--device cpu"):
            trainer.train(settings, tmp_path / "run")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert trainer.train(settings.model_copy(update={"device": "cpu"}), tmp_path / "run", resume=True).metrics


def test_loaded_models_give_the_cpus_answers_on_a_gpu(data):
    reward = trainer.load_reward(trainer.train(on("cuda", "ic", data)).path)
    observations, actions = torch.rand(5, 7, 3), torch.rand(5, 7, 2)
    expected = reward(observations, actions, "follow"), reward.by("it is closer")(observations, actions, "follow")
    taken = actions.to(CUDA).requires_grad_()
    reward.to(CUDA)
    found = [each(observations.to(CUDA), taken, "follow") for each in (reward, reward.by("it is closer"))]
    torch.testing.assert_close([each.cpu() for each in found], list(expected), atol=1e-4, rtol=1e-4)
    assert torch.autograd.grad(found[0].sum(), taken)[0].abs().sum() > 0
    stored = reward.rewards(observations[0].numpy(), actions[0].numpy(), "follow")
    np.testing.assert_allclose(stored, expected[0][0].detach(), atol=1e-4)


def test_figures_measured_on_a_gpu_are_those_of_the_saved_model_on_the_cpu(data):
    run = trainer.train(on("cuda", "rfp", data))
    again = trainer.evaluate_reward(run)
    assert again["accuracy"] == run.metrics["accuracy"]
    brier = run.metrics["calibration"]["validation"]["brier"]
    assert again["calibration"]["validation"]["brier"] == pytest.approx(brier, abs=1e-5)


def test_a_pixel_model_learns_and_repeats(robot, placement, tmp_path):
    plain, rng = robot.write(), np.random.default_rng(0)

    def film(episode):
        light = rng.normal(230 + 12 * episode.rewards.sum(), 5, (len(episode) + 1, 48, 48, 3))
        return encode_video(light.clip(0, 255).astype(np.uint8))

    episodes = {split: plain.episodes(split) for split in plain.splits}
    videos = {episode.episode_id: film(episode) for group in episodes.values() for episode in group}
    pairs = [pair for split in plain.splits for pair in plain.pairs(split)]
    data = write_dataset(tmp_path / "filmed", episodes, pairs, videos=videos)
    settings = trainer.BTSettings(data=str(data.root), inputs="pixels", steps=150, device="cuda")
    first, second = (trainer.train(settings, tmp_path / name) for name in "ab")
    assert first.metrics["accuracy"]["validation"]["follow"] > 0.85
    assert weights(first) == weights(second)


def test_a_run_on_the_cpu_does_not_start_cuda(data, tmp_path):
    script = f"""
import torch, trainer
trainer.train(trainer.SFTSettings(data={json.dumps(data)}, steps=2, cloning_steps=2, device="cpu"))
print(torch.cuda.is_initialized())
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip() == "False"
