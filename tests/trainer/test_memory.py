"""Training within a memory budget, and resuming without the language model."""

import pytest

import trainer
from data_cards import memory_budget
from data_cards.store.scratch import Scratch
from trainer.core import loop, pretrained

POLICY = {"cloning_steps": 3, "eval_episodes": 0}
METHODS = {
    "recouple": (trainer.ReCouPLeSettings, {}),
    "ppl": (trainer.PPLSettings, POLICY),
    "improve": (trainer.ImproveSettings, POLICY | {"reward_steps": 3, "critic_steps": 3, "fall_back": False}),
    "piql": (trainer.PIQLSettings, POLICY | {"reward_steps": 3}),
}


def outcome(run):
    return (run.path / "model.safetensors").read_bytes(), run.metrics, run.config


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_the_budget_changes_no_result(method, robot, monkeypatch):
    kind, more = METHODS[method]
    given = {"data": robot.write(reasons=("it is nearer",)).root, "steps": 3, "hidden_size": 8, **more}
    mapped, mappings = Scratch.mapped, []
    monkeypatch.setattr(Scratch, "mapped", lambda self: (mappings.append(self), mapped(self))[1])
    usual = outcome(trainer.train(kind(**given), robot.folder / "usual"))
    assert not mappings
    assert outcome(trainer.train(kind(**given, memory_gb=0), robot.folder / "mapped")) == usual
    assert mappings


def test_a_run_resumes_under_another_budget_and_without_the_language_model(robot, monkeypatch):
    def interrupt(*given):
        raise KeyboardInterrupt

    given = {"data": robot.write(reasons=("it is nearer", "it follows")).root, "steps": 3, "hidden_size": 8}
    whole = trainer.train(trainer.ReCouPLeSettings(**given), robot.folder / "whole")
    with monkeypatch.context() as patch:
        patch.setattr(loop.Loop, "close", interrupt)
        with pytest.raises(KeyboardInterrupt):
            trainer.train(trainer.ReCouPLeSettings(**given, memory_gb=2), robot.folder / "cut")
    monkeypatch.setattr(pretrained, "_language_model", lambda name: pytest.fail("The language model was loaded."))
    resumed = trainer.train(trainer.ReCouPLeSettings(memory_gb=0), robot.folder / "cut", resume=True)
    assert outcome(resumed) == outcome(whole)
    assert not list(resumed.path.rglob("sentences*"))


def test_rewards_are_the_same_in_blocks_and_from_a_scratch_file(robot, monkeypatch):
    run = trainer.train(trainer.BTSettings(data=robot.write().root, steps=3, hidden_size=8), robot.folder / "run")
    usual = {each.episode_id: each.score for each in trainer.score_episodes(run)}
    monkeypatch.setattr("trainer.rewards.model.CACHED_STEPS", 50)
    with memory_budget(0):
        assert {each.episode_id: each.score for each in trainer.score_episodes(run)} == pytest.approx(usual, abs=1e-6)
