"""Results do not depend on a column's units, its offset or one extreme value, and no spread is made up."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainer
from trainer.core.networks import REWARDS, TARGETS, unit_free_scaling

POLICY = {"steps": 150, "cloning_steps": 150, "hidden_size": 16, "learning_rate": 3e-3}
REWARD = {"steps": 250, "batch_size": 32, "hidden_size": 32, "segment_samples": 0}
LARGEST = float(np.finfo(np.float32).max)
PROBES = np.random.default_rng(0).uniform(-1, 1, (200, 3))
UNITS = [(90.0, 0.0), (0.01, 0.0), (np.array([1e4, 1e-4]), np.array([-3e5, 0.002]))]


def policy_of(kind, data, **settings):
    return trainer.load_policy(trainer.train(kind(data=data.root, **POLICY | settings), f"{data.root}-run"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "extra", "units"),
    [
        (trainer.CPLSettings, {}, UNITS),
        (trainer.PPLSettings, {}, UNITS[2:]),
        (trainer.PPLSettings, {"likelihood": "squared"}, UNITS[2:]),
        (trainer.PPLSettings, {"policy_labels": "estimated"}, UNITS[2:]),
        (trainer.SFTSettings, {}, UNITS[2:]),
        (trainer.ImproveSettings, {"rounds": 2, "critic_steps": 60, "reward_steps": 100}, UNITS[2:]),
        (trainer.PIQLSettings, {"reward_steps": 50}, UNITS[2:]),
    ],
)
def test_actions_in_other_units_give_the_same_policy_in_those_units(kind, extra, units, robot):
    plain = policy_of(kind, robot.write(), **extra)(PROBES)
    assert np.abs(plain - robot.best(PROBES)).mean() < 0.25
    for number, (scale, offset) in enumerate(units):
        policy = policy_of(kind, robot.write(f"scaled-{number}", scale=scale, offset=offset), **extra)
        assert np.abs((policy(PROBES) - offset) / scale - plain).mean() < 0.01
        np.testing.assert_allclose(policy.spec.column_stds[0], np.full(2, 0.2) * scale, rtol=1e-4)
        np.testing.assert_allclose(policy.gaussian(PROBES[0])[1], 0.2 * scale, rtol=1e-4)


def spoil(column, value, split="train"):
    def change(arrays, own_split, number):
        if (own_split, number) == (split, 0):
            arrays[column][(5, 0)[: arrays[column].ndim]] = value

    return change


def rescale(arrays, split, number):
    arrays["observations"] = arrays["observations"] * [1e-6, 1e20, 1] + [1e-4, 0, 1e3]


def stop_clock(arrays, split, number):
    arrays["observations"][:, 2] = 0


def add_clock(arrays, split, number):
    arrays["observations"][:, 2] = 1.7e18


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        rescale,
        add_clock,
        spoil("observations", 1e20, "validation"),
        spoil("observations", LARGEST, "validation"),
        spoil("observations", 1e20),
        spoil("actions", -LARGEST),
    ],
    ids=["units", "clock", "1e20 in validation", "largest in validation", "1e20 in train", "largest action"],
)
def test_a_reward_model_keeps_its_accuracy(change, robot):
    def accuracy(data):
        run = trainer.train(trainer.BTSettings(data=data.root, **REWARD), f"{data.root}-run")
        first = data.episodes("validation")[0].episode_id
        pairs = [pair for pair in data.pairs("validation") if first not in (pair.episode_a, pair.episode_b)]
        logits = trainer.load_reward(run).logits(data, pairs, split="validation")
        return np.mean((logits > 0) == [pair.label for pair in pairs])

    plain = accuracy(robot.write("plain", change=stop_clock if change is add_clock else None))
    assert plain > 0.7
    assert accuracy(robot.write(change=change)) == pytest.approx(plain, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "extra", "column"),
    [
        (trainer.CPLSettings, {}, "observations"),
        (trainer.CPLSettings, {}, "actions"),
        (trainer.PPLSettings, {}, "log_probs"),
        (trainer.PPLSettings, {}, "policy_stds"),
        (trainer.PIQLSettings, {"reward": "true"}, "rewards"),
    ],
)
def test_one_extreme_value_barely_moves_a_policy(kind, extra, column, robot):
    plain, spoiled = (
        policy_of(kind, robot.write(name, change=change), **extra)(PROBES)
        for name, change in (("plain", None), ("spoiled", spoil(column, LARGEST)))
    )
    assert np.abs(spoiled - plain).mean() < 0.04


@pytest.mark.parametrize("episodes", [1, 5])
def test_stray_values_are_clipped_and_named(episodes, robot, tmp_path, capsys):
    def change(arrays, split, number):
        if split == "train" and number < episodes:
            arrays["actions"][5, 0] = arrays["observations"][2, 1] = 1e20

    run = trainer.train(trainer.SFTSettings(data=robot.write(change=change).root, **POLICY), tmp_path / "run")
    assert f"are clipped: {episodes} in observation_1." in capsys.readouterr().err
    assert f"are clipped: {episodes} in actions." in run.metrics["warnings"][0]
    assert np.abs(trainer.load_policy(run)(PROBES) - robot.best(PROBES)).mean() < 0.25


@pytest.mark.parametrize(("strays", "bonuses"), [(REWARDS, 1), (REWARDS, 20), (TARGETS, 2)])
def test_a_rare_bonus_or_action_is_no_stray(strays, bonuses):
    values = -0.1 * np.random.default_rng(0).uniform(-1, 1, 24_000) ** 2
    values[:bonuses] += 100
    np.testing.assert_array_equal(strays.clip(values), values)


def test_an_action_that_never_varied_is_given_as_it_was(robot):
    def close_gripper(arrays, split, number):
        arrays["actions"][:, 1] = 40

    data = robot.write(change=close_gripper, without=["policy_means", "policy_stds", "log_probs"])
    assert (policy_of(trainer.CPLSettings, data)(PROBES)[:, 1] == 40).all()


@pytest.mark.parametrize("without", [["policy_stds"], ["policy_stds", "log_probs"]])
def test_a_standard_deviation_that_was_not_stored_is_measured(without, robot):
    policy = policy_of(trainer.PPLSettings, robot.write(std=1.0, without=without), steps=1)
    assert policy.gaussian(PROBES[0])[1] == pytest.approx(1, rel=0.07)


@given(st.integers(0, 999), st.integers(30, 3000), st.integers(-20, 20))
def test_scaling_is_the_mean_and_spread_of_all_but_a_stray_value(seed, rows, power):
    rng = np.random.default_rng(seed)
    flag = np.arange(rows) < 2
    columns = (np.c_[rng.normal(3, 1, rows), rng.uniform(size=rows), flag] * 10.0**power).astype(np.float32)
    expected = columns.mean(0, dtype=float), columns.std(0, dtype=float)
    for given_columns in (columns, np.r_[columns, np.full((1, 3), LARGEST, np.float32)]):
        np.testing.assert_allclose(unit_free_scaling(given_columns), expected, rtol=1e-5)
