"""``--select``, and what a run says of its policy against its clone."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import trainer
from data_cards.card.user_text import UserText
from datagen.simulator import Outcome
from datagen.workers import ThisWorker
from trainer.core import loop
from trainer.policies.evaluation import THE_CLONE, gain, select, start_seeds
from trainer.runs.measures import policy_findings

FIXTURES = Path(__file__).parents[2] / "fixtures"
SMALL = {"steps": 100, "cloning_steps": 20, "hidden_size": 8, "eval_episodes": 5, "select_episodes": 6, "device": "cpu"}
SMALL |= {"data": FIXTURES / "format-2/cartpole", "labels": "pairs", "fall_back": False}


def chosen_among(players, seed=0):
    """Each of ``players`` gives the outcome of a start's seed."""
    spec = SimpleNamespace(tasks=["t"], simulator="", simulator_settings={})
    pool = SimpleNamespace(run=lambda jobs: ((j, list(map(j.arguments[0].act, j.arguments[0].seeds))) for j in jobs))
    pool.size = 1
    return select(
        {name: SimpleNamespace(spec=spec, actors={"t": act}) for name, act in players.items()}, pool, seed, 60
    )


def coins(rates):
    rng = np.random.default_rng(0)
    return {name: lambda _, rate=rate: Outcome(rng.random() < rate) for name, rate in rates.items()}


@pytest.mark.parametrize(
    ("rates", "best"),
    [
        ({"a": 0.3, "b": 0.6, "c": 0.95, "d": 0.1, "e": 0.5, "f": 0.6, THE_CLONE: 0.4}, "c"),
        ({"a": 0.2, "b": 0.25, "c": 0.2, THE_CLONE: 0.5}, THE_CLONE),
        ({"a": 0.7, THE_CLONE: 0.5}, "a"),
    ],
)
def test_the_best_is_nearly_always_found_with_fewer_episodes_than_all_would_play(rates, best):
    players = coins(rates)
    found = [chosen_among(players, seed) for seed in range(60)]
    assert np.mean([each["chosen"] == best for each in found]) >= 0.95
    assert np.mean([each["episodes"] for each in found]) < min(240, 60 * len(rates))


def test_the_clone_wins_neither_a_tie_nor_on_a_lucky_beginning():
    assert chosen_among(coins({THE_CLONE: 1, "a": 1, "b": 1}))["chosen"] == "a"
    ours, theirs = itertools.count(), itertools.count()
    late = {"a": lambda _: Outcome(next(ours) >= 10), THE_CLONE: lambda _: Outcome(next(theirs) < 10)}
    assert chosen_among(late)["chosen"] == "a"


def test_success_comes_before_return_and_return_decides_the_rest():
    ends = {"rich": (False, 9.0), "slow": (True, 1.0), "fast": (True, 2.0), THE_CLONE: (True, 0.0)}
    assert chosen_among({name: lambda _, end=end: Outcome(*end) for name, end in ends.items()})["chosen"] == "fast"


def test_candidates_share_starts_on_which_nothing_is_reported():
    seen = {"a": [], THE_CLONE: []}
    found = chosen_among({name: lambda seed, own=own: own.append(seed) or Outcome(True) for name, own in seen.items()})
    assert seen["a"] == seen[THE_CLONE]
    assert found["episodes"] == 2 * len(set(seen["a"])) == 120
    policy = SimpleNamespace(spec=SimpleNamespace(tasks=["t"]))
    assert not {*seen["a"]} & {
        seed for purpose in ("run", "eval") for seed in start_seeds(policy, purpose, 0, 200)["t"]
    }


@pytest.mark.parametrize(("ours", "theirs", "starts"), [(0.9, 0.4, 50), (0.98, 0.95, 50), (0.5, 0.5, 10)])
def test_the_interval_on_success_holds_the_true_difference(ours, theirs, starts):
    rng, held = np.random.default_rng(0), []
    for _ in range(400):
        luck = np.where(rng.random(starts) < 0.5, rng.random(starts), rng.random((2, starts)))
        low, high = gain(*([Outcome(won) for won in side] for side in luck < [[ours], [theirs]]))["interval"]
        held.append(low <= ours - theirs <= high)
    assert np.mean(held) > 0.93


@pytest.mark.parametrize(("lead", "words"), [(5, "beat"), (0, "was not shown to beat"), (-5, "did worse than")])
def test_the_interval_on_return_is_paired_by_starts(lead, words):
    rng = np.random.default_rng(0)
    ours, theirs = rng.normal(0, 100, 20) + rng.normal([[lead], [0]], 1, (2, 20))
    found = gain(*([Outcome(None, total) for total in side] for side in (ours, theirs)))
    assert found["interval"] == pytest.approx(tuple(stats.ttest_rel(ours, theirs).confidence_interval()))
    (sentence,) = policy_findings({"cloning_return": {"t": 0}, "gain": {"t": found}})
    assert f"the policy {words} its clone" in sentence


@pytest.fixture
def here(monkeypatch):
    """Rollouts in this process, and no plot."""
    monkeypatch.setattr(ThisWorker, "exists", lambda: True)
    monkeypatch.setattr("trainer.runs.curves.plot", lambda *arguments: None)


@pytest.mark.slow
def test_a_run_holds_what_it_says_it_chose(here, command):
    from trainer.hub import _model_card
    from trainer.policies.evaluation import outcomes

    printed = command("pref-train", *trainer.PPLSettings(**SMALL).command("ppl").split(), "--out", "run")
    run = trainer.open_run("run")
    found = run.metrics["selection"]["cartpole"]
    assert {"λ 0.1", "λ 0.1 at step 50", "λ 0.7", THE_CLONE} <= found["candidates"].keys()
    assert len({each["return"] for each in found["candidates"].values()}) > 1
    best = found["candidates"][found["chosen"]]
    again = outcomes(trainer.load_policy(run), ThisWorker(), "select", 0, best["starts"])["cartpole"]
    assert np.mean([total for _, total in again]) == pytest.approx(best["return"])
    assert "published loss" in printed
    card = _model_card(run, {}, "user/run", UserText(), None).decode()
    for text in (printed, card):
        assert f"chose {found['chosen']} among" in text
        assert f"{found['episodes']} episodes" in text


@pytest.mark.slow
def test_none_trains_the_cautious_default_alone_and_eval_sets_it_against_its_clone(here, command):
    run = trainer.train(trainer.CPLSettings(**SMALL, select="none"), "run")
    assert "selection" not in run.metrics
    assert run.config["settings"]["lambda_loser"] == 0.1
    result = json.loads(command("pref-train", "eval", "run", "--episodes", 5, "--json"))
    for metrics in (run.metrics, result):
        lead = metrics["return"]["cartpole"] - metrics["cloning_return"]["cartpole"]
        assert metrics["gain"]["cartpole"]["difference"] == pytest.approx(lead)
    assert "95% interval" in command("pref-train", "eval", "run", "--episodes", 5).splitlines()[-1]


@pytest.mark.slow
def test_a_given_loser_weight_is_obeyed(here, tmp_path):
    run = trainer.train(trainer.CPLSettings(**SMALL, lambda_loser=0.7), tmp_path / "run")
    names = ["the trained policy", "the trained policy at step 50", THE_CLONE]
    assert list(run.metrics["selection"]["cartpole"]["candidates"]) == names
    assert run.config["settings"]["lambda_loser"] == 0.7


@pytest.mark.slow
def test_candidates_survive_an_interruption(here, tmp_path, monkeypatch):
    whole, updates, schedule = trainer.train(trainer.CPLSettings(**SMALL), tmp_path / "a"), [], loop._schedule

    def interrupted(*arguments):
        updates.append(schedule(*arguments))
        if len(updates) == 20 + 100 + 60:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        patch.setattr(loop, "_schedule", interrupted)
        trainer.train(trainer.CPLSettings(**SMALL), tmp_path / "b")
    assert trainer.train(trainer.CPLSettings(), tmp_path / "b", resume=True).metrics == whole.metrics


@pytest.mark.parametrize(
    ("run", "objective", "fall_back"), [("format-1/policy", "published", False), ("format-2/ppl", "centred", True)]
)
def test_a_stored_run_that_names_no_selection_had_none(run, objective, fall_back):
    settings = trainer.PPLSettings.from_file(FIXTURES / run)
    assert (settings.select, settings.objective, settings.fall_back) == ("none", objective, fall_back)


@pytest.mark.slow
def test_a_policy_that_training_made_worse_gives_way_to_its_clone(here, tmp_path, monkeypatch):
    def phases(self, learner, dataset):
        """Always push left."""
        output = learner.actor.output
        yield loop.Phase("wrecking", output, tuple, lambda: output.bias[1] - output.bias[0], 50, 1.0)

    monkeypatch.setattr(trainer.CPLSettings, "phases", phases)
    run = trainer.train(trainer.CPLSettings(**SMALL | {"cloning_steps": 200, "steps": 50}), tmp_path / "run")
    assert run.metrics["selection"]["cartpole"]["chosen"] == THE_CLONE
    assert (run.path / "model.safetensors").read_bytes() == (run.path / "clone.safetensors").read_bytes()
    assert (run.metrics["gain"], run.metrics["diagnostics"]["cartpole"]["move"]) == ({}, 0)
