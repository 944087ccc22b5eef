"""What a run says of its own policy."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

import trainer
from data_cards import PrefkitError, write_dataset
from trainer.policies.diagnostics import Diagnostics
from trainer.runs.verdict import standard_error

SMALL = {"steps": 100, "cloning_steps": 200, "hidden_size": 16, "device": "cpu"}
POINTS = np.random.default_rng(0).uniform(-1, 1, (50, 3))


def is_its_clone(run):
    return np.array_equal(trainer.load_policy(run)(POINTS), trainer.load_policy(run, clone=True)(POINTS))


def test_the_figures_are_those_of_the_saved_policy_and_clone(robot, tmp_path):
    dataset = robot.write()
    run = trainer.train(trainer.PPLSettings(data=dataset.root, **SMALL), tmp_path / "run")
    policy, clone = trainer.load_policy(run), trainer.load_policy(run, clone=True)
    errors, moves = {}, {}
    for episode in (*dataset.episodes(), *dataset.episodes("validation")):
        cloned = clone(episode.observations[:-1])
        errors[episode.episode_id] = episode.actions - cloned
        moves[episode.episode_id] = policy(episode.observations[:-1]) - cloned
    ranked = {
        split: [(p.episode_a, p.episode_b)[:: 1 if p.label else -1] for p in dataset.pairs(split)]
        for split in dataset.splits
    }
    gains = {key: ((errors[key] ** 2 - (errors[key] - moves[key]) ** 2) / (2 * 0.2**2)).sum(1).mean() for key in errors}
    leans = {key: (errors[key] * moves[key]).sum() for key in errors}
    found = run.metrics["diagnostics"]["follow"]
    assert [found["winner_log_likelihood"], found["loser_log_likelihood"]] == pytest.approx(
        np.mean([[gains[winner], gains[loser]] for winner, loser in ranked["train"]], 0), abs=1e-3
    )
    right = np.mean([leans[winner] > leans[loser] for winner, loser in ranked["validation"]])
    assert found["validation_accuracy"] == pytest.approx(right, abs=0.03)
    moved, erred = (np.square([part[e.episode_id] for e in dataset.episodes()]).mean() for part in (moves, errors))
    assert found["move"] == pytest.approx(np.sqrt(moved / erred), rel=0.02)
    assert (found["validation_pairs"], found["at_chance"], found["fell_back"]) == (120, False, False)
    assert found["probe_accuracy"] > 0.75
    assert not is_its_clone(run)


def test_labels_that_are_all_ties_leave_the_clone(robot, tmp_path):
    run = trainer.train(trainer.PPLSettings(data=robot.write(label={"train": 0.5}).root, **SMALL), tmp_path / "run")
    assert is_its_clone(run)
    assert "is a tie" in run.metrics["warnings"][0]
    assert "only a behaviour clone" in run.metrics["warnings"][1]


def with_few_labels(dataset, folder, count, seed, coin=False):
    """No validation split, and so many of the training pairs."""
    rng = np.random.default_rng(seed)
    pairs = [dataset.pairs()[place] for place in rng.permutation(len(dataset.pairs()))[:count]]
    pairs = [replace(pair, label=float(rng.integers(2))) for pair in pairs] if coin else pairs
    return write_dataset(folder, {"train": dataset.episodes()}, pairs).root


@pytest.mark.slow
@pytest.mark.parametrize("kind", [trainer.PPLSettings, trainer.ImproveSettings])
def test_fifty_labels_are_told_from_coin_flips_with_no_validation_labels(kind, robot, tmp_path):
    dataset, found = robot.write(), {}
    sizes = SMALL | {"steps": 1} | ({"rounds": 1, "critic_steps": 1} if kind is trainer.ImproveSettings else {})
    for seed, coin in itertools.product(range(3), (False, True)):
        data = with_few_labels(dataset, tmp_path / f"data-{seed}-{coin}", 50, seed, coin)
        run = trainer.train(kind(data=data, **sizes), tmp_path / f"run-{seed}-{coin}")
        found.setdefault(coin, []).append(run.metrics["diagnostics"]["follow"]["at_chance"])
        assert is_its_clone(run) == found[coin][-1]
    assert found == {False: [False] * 3, True: [True] * 3}


@pytest.mark.parametrize("fall_back", [True, False])
def test_labels_of_a_coin_are_named_and_leave_the_clone_unless_that_is_declined(fall_back, robot, tmp_path):
    dataset, rng = robot.write(), np.random.default_rng(0)
    pairs = [replace(p, label=float(rng.integers(2))) for split in dataset.splits for p in dataset.pairs(split)]
    coin = write_dataset(tmp_path / "coin", {split: dataset.episodes(split) for split in dataset.splits}, pairs)
    run = trainer.train(trainer.PPLSettings(data=coin.root, fall_back=fall_back, **SMALL), tmp_path / "run")
    assert "not shown to beat chance" in run.metrics["warnings"][0]
    assert is_its_clone(run) == run.metrics["diagnostics"]["follow"]["fell_back"] == fall_back


def test_a_policy_that_leaves_its_data_is_named_where_there_is_no_simulator(robot, tmp_path):
    settings = trainer.CPLSettings(data=robot.write().root, lambda_loser=1, learning_rate=0.05, **SMALL)
    run = trainer.train(settings, tmp_path / "run")
    assert "far from those in the dataset" in run.metrics["warnings"][-1]
    policy, clone = (trainer.load_policy(run, clone=each)(POINTS) - robot.best(POINTS) for each in (False, True))
    assert np.abs(policy).mean() > np.abs(clone).mean()


@pytest.mark.parametrize(("success", "said"), [(0.3, ["ended below its clone: 30% against 40%"]), (0.4, [])])
def test_measured_success_overrules_the_size_of_the_move(success, said):
    metrics = {"success": {"t": success}, "cloning_success": {"t": 0.4}, "episodes": 10}
    warnings = Diagnostics(move=9).warnings("t", metrics)
    assert all(words in warning for words, warning in zip(said, warnings, strict=True))


def test_a_run_that_kept_no_clone_says_so(request):
    with pytest.raises(PrefkitError, match="has no clone"):
        trainer.load_policy(request.config.rootpath / "tests/fixtures/format-1/policy", clone=True)


def test_the_standard_error_is_the_spread_of_the_mean_when_pairs_share_episodes():
    rng, episodes = np.random.default_rng(0), torch.tensor(list(itertools.combinations(range(40), 2)))
    draws = [
        torch.tensor(rng.normal(size=40))[episodes].sum(1) + torch.tensor(rng.normal(size=780)) for _ in range(300)
    ]
    estimates = [standard_error(values, episodes) for values in draws]
    assert np.mean(estimates) == pytest.approx(np.std([values.mean() for values in draws]), rel=0.15)
    assert np.mean(estimates) > 3 * draws[0].std() / 780**0.5


@pytest.mark.slow
def test_the_published_loss_stays_near_the_clone_with_few_pairs_unless_a_rate_is_given(robot, tmp_path):
    given = SMALL | {"data": with_few_labels(robot.write(), tmp_path / "few", 50, 0), "fall_back": False}
    usual = trainer.train(trainer.PPLSettings(**given), tmp_path / "usual")
    told = trainer.train(trainer.PPLSettings(**given, learning_rate=0.005), tmp_path / "told")
    moves = [run.metrics["diagnostics"]["follow"]["move"] for run in (usual, told)]
    assert moves[0] < 0.1 < 0.3 < moves[1]
