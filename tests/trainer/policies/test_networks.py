"""``--network``: the manual's two networks, a trained module, and networks that are refused."""

import copy
import json
import shutil
import sys

import numpy as np
import pytest
import torch
from torch import nn

import trainer
from data_cards import PrefkitError

pytestmark = pytest.mark.slow
SMALL = {"steps": 2, "cloning_steps": 2, "device": "cpu"}
CRITIC = {"rounds": 1, "critic_steps": 2, "reward_steps": 2, "fall_back": False}
STATES = np.random.default_rng(0).uniform(-1, 1, (500, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def examples(manual, tmp_path, monkeypatch):
    for _, block in manual["networks"]:
        if block.startswith("# "):
            assert len(block.splitlines()) < 40
            (tmp_path / block.split()[1]).write_text(block)
            monkeypatch.delitem(sys.modules, block.split()[1].removesuffix(".py"), raising=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


class Linear(nn.Module):
    """Trained to the mean of the toy robot's data, in units that are ``scale`` times its own, from ``offset``."""

    def __init__(self, scale=1.0, offset=0.0):
        super().__init__()
        self.layer, self.scale, self.offset = nn.Linear(3, 2), scale, offset
        self.layer.weight.data, self.layer.bias.data = torch.eye(2, 3) / 2, torch.full((2,), 0.2)

    def fit_scales(self, states):
        self.layer.reset_parameters()

    def act(self, inputs):
        return self.layer(inputs["state"]) * self.scale + self.offset

    def log_prob(self, inputs, actions):
        return torch.distributions.Normal(self.act(inputs), 0.2 * self.scale).log_prob(actions).sum((1, 2))


def bias(policy, robot):
    return float((policy(STATES) - robot.best(STATES)).mean())


@pytest.mark.parametrize(
    ("kind", "network", "more"),
    [
        (trainer.CPLSettings, "gaussian:Gaussian", {"steps": 50}),
        (trainer.ImproveSettings, "flow:Flow", {"steps": 200, "rounds": 1, "critic_steps": 100, "discount": 0}),
    ],
)
def test_the_manuals_networks_clone_the_data_and_then_lean_to_the_winners(robot, kind, network, more):
    run = trainer.train(kind(data=robot.write().root, network=network, cloning_steps=200, device="cpu", **more), "run")
    cloned, tuned = (bias(trainer.load_policy(run, clone=clone), robot) for clone in (True, False))
    assert cloned == pytest.approx(0.2, abs=0.06)
    assert tuned < cloned - 0.07


def test_a_trained_module_is_the_start_and_stays_as_it_is_whatever_the_units(robot):
    tuned = []
    for name, units in (("plain", {}), ("other", {"scale": 50.0, "offset": 7.0})):
        before = copy.deepcopy((module := Linear(**units)).state_dict())
        settings = trainer.PPLSettings(data=robot.write(name, **units).root, network=module, steps=50, device="cpu")
        run = trainer.train(settings, name)
        tuned.append(trainer.load_policy(run, network=module).network().layer.bias)
        torch.testing.assert_close(module.state_dict(), before)
        start = trainer.load_policy(run, clone=True, network=module)
        torch.testing.assert_close(start.network().state_dict(), before)
        np.testing.assert_allclose(start(STATES), module.act({"state": torch.tensor(STATES)}).detach(), atol=1e-5)
    assert (tuned[0] < 0.195).all()
    torch.testing.assert_close(*tuned, atol=2e-3, rtol=0)
    with pytest.raises(PrefkitError, match="network="):
        trainer.load_policy(run)
    assert trainer.train(settings, name, resume=True).metrics == run.metrics
    with pytest.raises(PrefkitError, match="--network"):
        trainer.train(
            trainer.PPLSettings(network=trainer.load_policy(run, network=module).network()), name, resume=True
        )


def test_a_factory_of_trained_weights_is_not_cloned_over_unasked(robot):
    given = {"data": robot.write().root, "network": lambda: Linear(), "steps": 1}
    with pytest.raises(PrefkitError, match="--cloning-steps 0"):
        trainer.train(trainer.SFTSettings(**given), "run")
    run = trainer.train(trainer.SFTSettings(**given, cloning_steps=0), "run")
    assert bias(trainer.load_policy(run, clone=True, network=Linear()), robot) == pytest.approx(0.2)
    with pytest.raises(PrefkitError, match="--network"):
        trainer.train(trainer.SFTSettings(data=given["data"], cloning_steps=0), "other")


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"act": None}, "lacks act"),
        ({"log_prob": None}, "lacks both log_prob.*loss"),
        ({"log_prob": None, "loss": Linear.log_prob}, "lacks log_prob.*improve"),
        ({"act": lambda self, inputs: self.layer(inputs["state"][:, -1])}, r"act .*\(13, 1, 2\).*not \(13, 2\)"),
        ({"loss": lambda *given: Linear.log_prob(*given).mean()}, r"loss .*\(13,\).*not \(\)"),
        ({"log_prob": lambda *given: Linear.log_prob(*given).detach()}, "log_prob .* no gradient"),
        ({"log_prob": lambda *given: Linear.log_prob(*given) * np.nan}, "log_prob .* NaN"),
        ({"act": lambda self, inputs: inputs["frames"]}, "act .* state .*KeyError"),
        ({"history": 0}, "history"),
    ],
)
def test_a_network_that_lacks_a_part_is_refused_before_training(robot, tmp_path, parts, cause):
    with pytest.raises(PrefkitError, match=cause):
        trainer.train(trainer.CPLSettings(data=robot.write().root, network=type("Odd", (Linear,), parts)()), "run")
    assert not (tmp_path / "run").exists()


def test_a_strangers_run_imports_nothing_until_its_network_is_named(robot, tmp_path, command, capsys):
    command("pref-train", "sft", "--data", robot.write().root, "--network", "gaussian:Gaussian", "--steps", 1,
            "--cloning-steps", 1, "--out", "run")  # fmt: skip
    own = trainer.load_policy("run")(STATES)
    (file := tmp_path / "gaussian.py").write_text(file.read_text() + "# Edited.\n")
    trainer.load_policy("run")
    assert "gaussian:Gaussian was edited" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "cache")
    del sys.modules["gaussian"]
    assert "--network gaussian:Gaussian" in command("pref-train", "eval", "run", fails=True)
    assert "gaussian" not in sys.modules
    np.testing.assert_array_equal(trainer.load_policy("run", network="gaussian:Gaussian")(STATES), own)
    with pytest.raises(PrefkitError, match="another network"):
        trainer.load_policy("run", network="flow:Flow")


def test_a_run_that_was_edited_to_name_other_code_is_not_trusted(robot):
    run = trainer.train(trainer.SFTSettings(data=robot.write().root, network="gaussian:Gaussian", **SMALL), "run")
    run.config["model"]["network"] = "flow:Flow"
    (run.path / "config.json").write_text(json.dumps(run.config))
    with pytest.raises(PrefkitError, match="--network flow:Flow"):
        trainer.load_policy(run)


def test_a_notebooks_network_sees_frames_and_plans_chunks_in_a_simulator(robot, manual, tmp_path):
    import datagen

    (code,) = [block for _, block in manual["extending"] if block.startswith("# dot.py")]
    (tmp_path / "dot.py").write_text(code)
    sys.modules.pop("dot", None)
    sizes = {"episodes": 4, "eval_episodes": 2, "pairs": 8, "eval_pairs": 2, "segment_length": 4}
    data = datagen.simulate(datagen.SimulateSettings(simulator="dot:Dot", obs="rgb", **sizes), "dot", workers=1).root

    class Seeing(nn.Module):
        """It samples its actions, and has two names for one layer."""

        history = 2

        def __init__(self, shapes):
            super().__init__()
            assert shapes == trainer.NetworkShapes(state=1, actions=2, chunk=4, frames=(32, 32), features=0)
            self.layer = self.tied = nn.Linear(2 * (32 * 32 * 3 + 1), 8)

        def mean(self, inputs):
            seen = torch.cat([inputs["state"], inputs["frames"].flatten(2) / 255], 2)
            return self.layer(seen.flatten(1)).view(-1, 4, 2)

        def act(self, inputs):
            return torch.normal(self.mean(inputs), 1)

        def loss(self, inputs, actions):
            return (self.mean(inputs) - actions).square().mean((1, 2))

    seen = {"inputs": "pixels,robot", "robot_fields": "observation_0", "chunk": 4, "image_size": 32, "encoder_steps": 2}
    settings = trainer.ImproveSettings(
        data=data, network=Seeing, eval_episodes=4, select="none", **SMALL, **CRITIC, **seen
    )
    first, again = (trainer.train(settings, out) for out in ("first", "again"))
    assert first.metrics == again.metrics
    assert first.metrics["success"].keys() == first.metrics["cloning_success"].keys() == {"centre"}
    sys.modules.pop("dot", None)
