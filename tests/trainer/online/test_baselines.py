import numpy as np
import pytest
import stable_baselines3
import torch
from scipy import stats

import trainer
from data_cards import PrefkitError, open_dataset, validate
from data_cards.store.scratch import Scratch
from trainer.core import loop
from trainer.hub import _described

SMALL = {"tasks": "reach", "rounds": 3, "queries": 20, "round_episodes": 3, "round_steps": 20, "eval_episodes": 1}
SMALL |= {"episode_length": 32, "segment_length": 16, "hidden_size": 8, "device": "cpu"}


@pytest.mark.slow
def test_online_ppl_keeps_its_budget_saves_its_data_and_resumes(tmp_path, monkeypatch):
    settings = trainer.PPLSettings(online=True, teacher="oracle", **SMALL)
    run = trainer.train(settings, tmp_path / "whole")
    data = open_dataset(run.path / "data")
    assert validate(data) == []
    assert len(data.pairs()) == run.metrics["queries"] == 20
    assert [point["queries"] for point in run.metrics["curve"]] == [6, 13, 20]
    assert (run.path / "success.png").exists()
    episodes = data.episodes()
    assert [bool(episode.policy_means.any()) for episode in episodes] == [False] * 3 + [True] * 6
    for episode in episodes:
        expected = stats.norm.logpdf(episode.raw_actions, episode.policy_means, settings.noise).sum(1)
        np.testing.assert_allclose(episode.log_probs, expected, atol=1e-4)

    step, calls = loop.train_step, iter(range(99))

    def interrupted(*arguments):
        if next(calls) == 25:
            raise KeyboardInterrupt
        return step(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        patch.setattr(loop, "train_step", interrupted)
        trainer.train(settings.model_copy(update={"memory_gb": 2}), tmp_path / "parts")
    mapped, mappings = Scratch.mapped, []
    monkeypatch.setattr(Scratch, "mapped", lambda self: (mappings.append(self), mapped(self))[1])
    resumed = trainer.train(trainer.PPLSettings(device="cpu", memory_gb=0), tmp_path / "parts", resume=True)
    assert "--memory-gb" not in open_dataset(resumed.path / "data").manifest.generator.command
    assert mappings
    assert (resumed.path / "model.safetensors").read_bytes() == (run.path / "model.safetensors").read_bytes()
    assert open_dataset(resumed.path / "data").pairs() == data.pairs()
    assert resumed.metrics == run.metrics


@pytest.mark.slow
def test_pebble_trains_on_learned_rewards_alone_and_saves_sacs_policy(tmp_path, monkeypatch):
    made = []

    class Watched(stable_baselines3.SAC):
        def train(self, *arguments):
            made.append(self)
            rewards = self.replay_buffer.rewards
            assert ((np.abs(rewards) <= 1) & (rewards != 0)).all()
            super().train(*arguments)

    monkeypatch.setattr(stable_baselines3, "SAC", Watched)
    run = trainer.train(trainer.PebbleSettings(sac_steps=10, batch_size=16, **SMALL), tmp_path / "run")
    policy, sac = trainer.load_policy(run.path), made[-1]
    assert run.metrics["kept_round"] == 3
    assert (len(made), sac.replay_buffer.size()) == (2, 2 * 3 * 31)  # The last round only checks the policy.
    standardized, weights = sac.replay_buffer.observations[:20, 0], policy.actors["reach"].weights
    observations = standardized * weights["standardize.scale"] + weights["standardize.mean"]
    with torch.no_grad():
        np.testing.assert_allclose(policy(observations), sac.predict(standardized, deterministic=True)[0], atol=1e-5)
    spread = np.std([sac.predict(standardized)[0] for _ in range(200)], axis=0).mean()
    assert policy.gaussian(observations[0])[1] == pytest.approx(spread, rel=0.15)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tasks": None}, "one Meta-World task"),
        ({"tasks": "drawer-opne"}, "Did you mean 'drawer-open'"),
        ({"labels": "pairs"}, "no --labels"),
        ({"queries": 2}, "Lower --rounds"),
        ({"queries": 1000}, "Raise --round-episodes"),
        ({"steps": 5}, "steps"),
    ],
)
def test_bad_online_settings(change, message, tmp_path):
    with pytest.raises(PrefkitError, match=message):
        trainer.train(trainer.PPLSettings(online=True, **SMALL | change), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_offline_and_online_ppl_each_list_their_own_flags(command):
    offline, online = (command("pref-train", "ppl", *words, "--help") for words in ((), ["--online"]))
    assert ("--cloning-steps" in offline, "--queries" in offline, "--online" in offline) == (True, False, True)
    assert ("--select" in online, "--queries" in online) == (False, True)
    with pytest.raises(PrefkitError, match="queries"):
        trainer.PPLSettings(queries=100)


@pytest.mark.slow
def test_an_online_run_is_repeated_from_its_folder_or_its_cards_command(command, tmp_path):
    settings = trainer.PPLSettings(online=True, **SMALL | {"rounds": 1, "queries": 5, "eval_episodes": 0})
    first = trainer.train(settings, tmp_path / "first")
    command("pref-train", "ppl", "--config", first.path, "--out", "second")
    command(*_described(first.config)[0].split(), "--out", "third")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("first", "second", "third")}) == 1


def test_an_offline_run_is_not_resumed_as_an_online_one(request):
    offline = request.config.rootpath / "tests/fixtures/format-1/policy"
    with pytest.raises(PrefkitError, match="--online False"):
        trainer.train(trainer.PPLSettings(online=True), offline, resume=True)


def test_a_settings_file_says_whether_ppl_is_online(tmp_path):
    (path := tmp_path / "ppl.yaml").write_text("online: true\nqueries: 600\n")
    assert trainer.PPLSettings.from_file(path) == trainer.PPLSettings(online=True, queries=600)
    path.write_text("online: no\nqueries: 600\n")
    with pytest.raises(PrefkitError, match="queries"):
        trainer.PPLSettings.from_file(path)
