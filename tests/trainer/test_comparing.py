"""``pref-train compare``."""

import csv
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import trainer
from annotators import AnnotateSettings, annotate
from data_cards import PrefkitError
from trainer.comparison.statistics import Chance, holm, of_pairs, t_test

ROOT = Path(__file__).parents[2]
FORMAT_1 = ROOT / "tests/fixtures/format-1"


@pytest.fixture
def policy(tmp_path):
    """A copy of a format-1 run, with other settings and with the metrics of these outcomes of its starts."""
    from trainer.policies.evaluation import _summary

    def write(name, wins, returns, **settings):
        config = json.loads((FORMAT_1 / "policy/config.json").read_text())
        config["settings"] |= settings
        outcomes = [(number < wins, total) for number, total in enumerate(returns)]
        (folder := tmp_path / name).mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "metrics.json").write_text(json.dumps(_summary({"push": outcomes}, len(returns))))
        return folder

    return write


@pytest.mark.parametrize(("seeds", "oracle"), [((2, 0, 1), stats.ttest_rel), ((3, 4, 5), stats.ttest_ind)])
def test_seeds_are_grouped_and_tested_as_scipy_does(policy, seeds, oracle):
    returns, wins = np.random.default_rng(0).normal(-300, 40, (2, 3, 50)), np.array([[20, 31, 26], [33, 48, 30]])
    runs = [policy(f"a{n}", wins[0, n], returns[0, n], seed=n) for n in range(3)]
    runs += [policy(f"b{s}", wins[1, s % 3], returns[1, s % 3], seed=s, alpha=0.2, device="cpu") for s in seeds]
    found = trainer.compare_runs([*runs, runs[0], policy("again", 0, [0], seed=1)])
    assert [(g.name, g.settings, len(g.runs)) for g in found.groups] == [
        ("ppl alpha=0.1", {"alpha": 0.1}, 3),
        ("ppl alpha=0.2", {"alpha": 0.2}, 3),
    ]
    assert [note.split("/")[-1] for note in found.notes if "again is left out" in note] == ["a1."]
    for test, mean, (base, own) in zip(found.differences, found.means[::2], (wins / 50, returns.mean(2)), strict=True):
        expected = oracle(own, base, **({"equal_var": False} if oracle is stats.ttest_ind else {}))
        assert (test.p, *test.interval) == pytest.approx((expected.pvalue, *expected.confidence_interval()))
        assert test.allows_for == "starts and seeds"
        assert (mean.mean, *mean.interval) == pytest.approx(
            (base.mean(), *stats.ttest_1samp(base, 0).confidence_interval())
        )


def test_one_seed_is_tested_over_starts_and_says_so(policy, command):
    returns = np.random.default_rng(0).normal([[0], [1]], [[1], [3]], (2, 100))
    runs = [policy("a", 50, returns[0]), policy("b", 65, returns[1], labels="=sum")]
    printed = command("pref-train", "compare", *runs)
    assert "nothing of the method" in printed
    success, total = json.loads(command("pref-train", "compare", *runs, "--json"))["differences"]
    assert success["p"] == pytest.approx(
        stats.chi2_contingency([[50, 50], [65, 35]], correction=False).pvalue, abs=2e-3
    )
    assert total["p"] == pytest.approx(stats.ttest_ind(*returns, equal_var=False).pvalue)
    rows = list(csv.DictReader(Path("comparison/tests.csv").read_text().splitlines()))
    assert [(r["measure"], r["allows_for"]) for r in rows] == [("success", "starts"), ("return", "starts")]
    assert (float(rows[0]["difference"]), rows[0]["minus"]) == (0.15, "ppl labels=regret")
    assert Path("comparison/comparison.png").read_bytes().startswith(b"\x89PNG")
    Path("comparison/runs.csv").write_text("my,notes\n")
    assert "not an earlier comparison" in command("pref-train", "compare", *runs, fails=True)
    Path("comparison.png").write_text("my figure")
    assert "not of an earlier comparison" in command("pref-train", "compare", *runs, "--out", ".", fails=True)


def test_a_policy_of_another_task_is_said_to_have_no_test(policy):
    runs = [policy("a", 1, [1, 2]), policy("b", 1, [1, 2], tasks=["reach"])]
    (metrics := runs[1] / "metrics.json").write_text(metrics.read_text().replace("push", "reach"))
    found = trainer.compare_runs(runs)
    assert found.differences == []
    assert found.notes[-1].startswith("ppl tasks=reach has no test")


def test_seeds_that_agree_by_luck_prove_little(policy):
    runs = [policy(f"{a}-{s}", s + won, [9] * 20, seed=s, alpha=a) for a, won in ((1, 5), (2, 6)) for s in range(3)]
    success, total = trainer.compare_runs(runs).differences
    assert (success.p > 0.2, total.p, total.interval) == (True, 1, None)


@pytest.mark.slow
def test_rewards_are_tested_on_the_pairs_that_they_share(robot, command):
    data = robot.write(tasks={"follow": ("follow the signal", 3), "track": ("track it", 3)})
    annotate(data.root, "sloppy", AnnotateSettings(teacher="mistake", mistake_rate=0.3))

    def train(name, seed=0, **settings):
        return trainer.train(trainer.BTMultiSettings(data=data.root, hidden_size=8, seed=seed, **settings), name)

    runs = [train(f"{steps}-{seed}", seed, steps=steps) for steps in (1, 150) for seed in range(2)]
    found = trainer.compare_runs(runs)
    stored = {(m.split, m.task, m.group): m.mean for m in found.means}
    assert (found.notes, [d.task for d in found.differences]) == ([], ["follow", "track", "(all tasks)"])
    for test in found.differences:
        means = [stored["validation", test.task, f"bt-multi steps={steps}"] for steps in (1, 150)]
        assert (test.difference, test.allows_for) == (pytest.approx(means[1] - means[0]), "pairs and seeds")
    assert found.differences[-1].pairs == 240

    other = train("other", steps=150, labels="sloppy", eval_labels="sloppy")
    dataset = trainer.runs.folder.training_dataset(other)
    labels = {pair.pair_id: pair.label for pair in dataset.pairs("validation")}
    agreed = sum(labels[pair.pair_id] == pair.label for pair in dataset.pairs("validation", "sloppy"))
    shutil.move(data.root, "moved")
    assert "If it has moved, name it with --data" in command("pref-train", "compare", runs[2], other)
    above, _ = command("pref-train", "compare", runs[2], other, "--data", "moved").split("Runs, grouped")
    assert "Different training labels and evaluation labels: " in above
    assert f"is tested on {agreed} of 240 pairs" in above


def test_format_1_runs_and_other_data(command, robot):
    command("pref-train", "recouple", "--config", FORMAT_1 / "reward", "--data", FORMAT_1 / "dataset", "--seed", 1)
    runs = [FORMAT_1 / "reward", "runs/recouple", FORMAT_1 / "bt"]
    found = trainer.compare_runs(runs)
    assert [(group.name, list(group.runs)) for group in found.groups] == [("recouple", [0, 1]), ("bt", [0])]
    assert found.notes[0] == "Different episodes, training labels and evaluation labels: recouple versus bt."
    assert (found.groups[1].settings["data"], found.differences) == ("imported", [])
    with pytest.raises(PrefkitError, match=r"reward.*policy"):
        trainer.compare_runs([FORMAT_1 / "reward", FORMAT_1 / "policy"])
    with pytest.raises(PrefkitError, match="--eval-episodes"):
        trainer.compare_runs([FORMAT_1 / "cpl", FORMAT_1 / "policy"])


def test_the_variance_over_pairs_is_that_of_a_sum_over_all_that_overlap():
    rng = np.random.default_rng(0)
    sides = rng.integers(14, size=(80, 2))
    values = rng.normal(size=14)[sides].sum(1)
    overlap = np.array([[bool({*one} & {*other}) for other in sides] for one in sides])
    errors = values - values.mean()
    expected = (errors @ overlap @ errors / (1 - overlap.mean()) + 1) / 80**2
    assert of_pairs(values, sides.astype(str).tolist()).variance == pytest.approx(expected)
    assert of_pairs(values, (sides % 9).astype(str).tolist()) is None


def test_two_seeds_that_agree_do_not_borrow_the_certainty_of_many_pairs():
    pairs, seeds = [Chance(0.01**2, 70)], [Chance(0.005**2, 1)]
    half = np.hypot(0.01 * stats.t.ppf(0.975, 70), 0.005 * stats.t.ppf(0.975, 1))
    interval, p = t_test(half, pairs, seeds)
    assert (*interval, p) == pytest.approx((0, 2 * half, 0.05))
    assert (t_test(0, pairs, seeds)[1], t_test(9, pairs)[1]) == pytest.approx((1, 0), abs=1e-9)


def test_holm():
    assert holm([0.04, 0.01, 0.03, 0.005, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.025, 0.6])


def test_false_positives_are_as_rare_as_p_says_and_a_real_lead_is_found():
    simulation = runpy.run_path(str(ROOT / "benchmarks/false_positives.py"))
    rates, case = simulation["rates"], simulation["CASES"]["3 seeds, 500 pairs of 72 episodes"]
    ours, naive = rates(case, 200)
    assert ours < 0.09 < 0.3 < naive
    assert rates(case, 30, lead=1.5)[0] > 0.8
