"""The committed results of pref-train reproduce, and the script that adds to them."""

import copy
import json
import runpy
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from datagen import MetaWorldSettings
from trainer.reproduction.report import cells
from trainer.reproduction.runner import TABLES
from trainer.reproduction.tables import Trial
from trainer.rewards.settings import PIXEL_DEFAULTS

BENCHMARKS = Path(__file__).resolve().parent.parent / "benchmarks"
merged = runpy.run_path(str(BENCHMARKS / "record.py"))["merged"]
FIXTURE = BENCHMARKS.parent / "tests/fixtures/format-1/dataset"
POLICY = "--cloning-steps 8 --eval-episodes 0"
LOSSES = {
    "bt --language-model google-t5/t5-small": [0.12762],
    "rfp": [0.40559],
    "recouple": [0.53034],
    "recouple --variant ec": [0.44499],
    f"sft {POLICY}": [0.81022, 0.1562],
    f"cpl --learning-rate 0.001 {POLICY}": [0.81022, 0.69819],
    f"ppl --learning-rate 0.001 {POLICY}": [0.81022, 0.69803],
    f"cpl --objective centred {POLICY}": [0.81022, 0.15978, 0.76444],
    f"ppl --objective centred {POLICY}": [0.81022, 0.15978, 0.78755],
    f"piql --reward-steps 8 {POLICY}": [0.81022, 0.53727, 0.36299],
}


def recorded(name):
    return json.loads((BENCHMARKS / f"results/{name}.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", [name for name in TABLES if (BENCHMARKS / f"results/{name}.json").exists()])
def test_recorded_runs_are_those_that_the_table_asks_for_today(name):
    whole = recorded(name)
    assert merged(name, whole | {"runs": []}, whole) == whole
    assert all(run["hardware"] for run in whole["runs"])


def planned(name):
    table = TABLES[name]
    return [Trial(entry, seed, Path(), {}) for entry in table.entries(False, ()) for seed in table.seeds_of(entry)]


def dataset_commands(trials):
    settings = {str(t.data): MetaWorldSettings(**t.entry.data.settings, seed=t.entry.data.seed) for t in trials}
    return {folder: given.command("pref-gen metaworld") for folder, given in settings.items()}


@pytest.mark.parametrize("name", ["teachers", "queries", "heldout-policy"])
def test_a_table_asks_for_exactly_the_recorded_datasets_and_runs_and_reads_the_same_figures(name):
    whole, trials = recorded(name), planned(name)
    assert dataset_commands(trials) == {data["folder"]: data["command"] for data in whole["datasets"]}
    for trial, run in zip(trials, whole["runs"], strict=True):
        assert (trial.entry.row, trial.seed, trial.command) == (run["row"], run["seed"], run["command"])
        assert trial.entry.figures(run["metrics"]) == pytest.approx(run["figures"], abs=1e-6)


def test_label_sets_and_earlier_runs_are_those_behind_the_recorded_runs():
    annotate = "pref-gen annotate data/transfer --name"
    teachers = ["oracle", "regret", "policy-regret", "noisy", "myopic", "mistake", "skip", "equal"]
    assert {command for trial in planned("teachers") for command in trial.preparation} == {
        *(f"{annotate} {name}-explained --teacher {name} --split train --reasons softmax" for name in teachers),
        f"{annotate} oracle-50 --teacher oracle --split train --reasons softmax --reason-fraction 0.5",
        f"{annotate} oracle-10 --teacher oracle --split train --reasons softmax --reason-fraction 0.1",
    }
    asking = "--teacher oracle --budget 150 --reasons softmax"
    ranker = "runs/bt-multi-data-data-transfer-labels-first-2-seed-2-steps-400"
    first, (random, ranked) = f"{annotate} first-2 {asking} --seed 2", planned("queries")[8::3]
    assert random.preparation == [first, f"{annotate} random-2 {asking} --extend first-2 --seed 2"]
    assert ranked.preparation == [
        first,
        f"pref-train bt-multi --data data/transfer --labels first-2 --seed 2 --steps 400 --out {ranker}",
        f"pref-train rank {ranker} --out {ranker}/order.csv",
        f"{annotate} ranked-bt-multi-2 {asking} --extend first-2 --seed 2 --order {ranker}/order.csv",
    ]
    assert planned("heldout-policy")[1].preparation == [
        "pref-train recouple --data data/transfer --seed 1 --out runs/recouple-data-data-transfer-seed-1"
    ]


def test_rows_of_unknown_defaults_are_replaced_all_at_once_or_not_at_all():
    whole = recorded("heldout-policy")
    again = whole | {"defaults": {"piql": {"steps": 6000}}}
    assert merged("heldout-policy", whole, again) == again
    with pytest.raises(ValueError, match="defaults are unknown"):
        merged("heldout-policy", whole, again | {"runs": whole["runs"][:3]})


def test_a_run_with_other_labels_is_refused():
    whole = recorded("teachers")
    other = whole["runs"][0] | {"preparation": ["pref-gen annotate data/transfer --name oracle-explained --budget 9"]}
    with pytest.raises(ValueError, match="is not a run of the full table"):
        merged("teachers", whole, whole | {"runs": [other]})


def test_a_changed_default_outdates_a_table(monkeypatch):
    whole = recorded("recouple-1")
    monkeypatch.setitem(PIXEL_DEFAULTS, "steps", 401)
    with pytest.raises(ValueError, match="default of steps"):
        merged("recouple-1", whole | {"runs": []}, whole)


@pytest.mark.slow
@pytest.mark.parametrize("words", LOSSES)
def test_training_is_what_it_was_when_the_tables_were_recorded(words, command, monkeypatch):
    """A change to a constant, a loss or a choice made from the data shows here. Then make the tables again."""
    monkeypatch.setattr("trainer.core.networks.has_fast_bfloat16", lambda device: False)
    command("pref-train", *words.split(), "--data", FIXTURE, "--steps", 8, "--device", "cpu", "--out", "run")
    events = EventAccumulator("run").Reload()
    losses = [events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"] if tag.startswith("loss/")]
    assert losses == pytest.approx(LOSSES[words], rel=2e-3)


def test_parts_in_any_order_make_the_whole_table():
    whole = recorded("recouple-3")
    first, rest = (whole | {"runs": runs} for runs in (whole["runs"][:6], whole["runs"][6:]))
    part = merged("recouple-3", whole | {"runs": []}, rest)
    assert (part["missing_runs"], part["cells"][0]["row"]) == (6, "RFP")
    assert merged("recouple-3", part, first) == whole


def test_a_finished_row_replaces_the_old_one_and_an_unfinished_one_does_not():
    whole = recorded("recouple-3")
    again = whole | {"runs": copy.deepcopy(whole["runs"][:5])}
    for run in again["runs"]:
        run["figures"]["push-wall"] = 0.5
    result = merged("recouple-3", whole, again)
    assert result["runs"] == again["runs"][:3] + whole["runs"][3:]
    assert [cell["row"] for cell in result["cells"] if cell["mean"] == 0.5] == ["BT"]


def test_a_run_with_other_settings_is_refused():
    whole = recorded("recouple-3")
    other = whole["runs"][0] | {"command": whole["runs"][0]["command"] + " --steps 30"}
    with pytest.raises(ValueError, match="--steps 30` is not a run of the full table"):
        merged("recouple-3", whole, whole | {"runs": [other]})


def test_rows_that_share_a_dataset_cannot_come_from_two_versions_of_it():
    whole = recorded("recouple-3")
    other = whole | {"datasets": [whole["datasets"][0] | {"behavior_success": {}}]}
    assert merged("recouple-3", whole, other) == other
    with pytest.raises(ValueError, match="data/transfer is not the recorded rows' dataset"):
        merged("recouple-3", whole, other | {"runs": whole["runs"][:3]})


def test_means_over_tasks_spread_over_seeds_and_not_over_tasks():
    success = {"Dense: door": (10, 30), "Dense: drawer": (90, 90), "Sparse: door": (0, 0), "Sparse: drawer": (40, 40)}
    runs = [
        {"row": row, "seed": seed, "figures": {"PPL": value, "Control": 7}}
        for row, values in success.items()
        for seed, value in enumerate(values)
    ]
    paper = {"Dense: door": {"PPL": 20}, "Dense: drawer": {"PPL": 25}}
    task_means = runpy.run_path(str(BENCHMARKS / "tables.py"))["task_means"]
    lines = task_means({"runs": runs, "cells": cells(runs, paper), "decimals": 0}).splitlines()
    assert lines[2:] == ["| Dense | 55 ± 7 (22.5) | 7 ± 0 |", "| Sparse | 20 ± 0 | 7 ± 0 |"]
