import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import trainer
from annotators import AnnotateSettings, annotate
from data_cards import PrefkitError, open_dataset
from datagen.workers import Pool
from trainer.core import loop
from trainer.core.loop import sharing
from trainer.reproduction.report import markdown_table
from trainer.reproduction.runner import TABLES, _chosen_rows
from trainer.reproduction.tables import Data, Trial, stages

HINGE = """
def loss(batch):
    rewards = batch.along(batch.task)
    return (1 - (2 * batch.label - 1) * (rewards[:, 0] - rewards[:, 1])).relu().mean()
"""
UNLABELLED = """
from trainer.policies.scores import ppl_score

def score(log_policy, log_behavior):
    return ppl_score(log_policy, 0 * log_behavior, lookahead=12)
"""


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_table_with_a_users_loss_resumes_and_its_commands_give_its_figures(command, tmp_path):
    (tmp_path / "my_hinge.py").write_text(HINGE)
    flags = ["reproduce", "recouple-3", "--quick", "--seeds", 2, "--workers", 1, "--loss", "my_hinge:loss"]
    report = json.loads(command("pref-train", *flags, "--row", "bt", "--row", "my_", "--json"))
    root = tmp_path / "runs/reproduce/quick"
    assert report == json.loads((root / "recouple-3.json").read_text())
    assert ([run["row"] for run in report["runs"]], report["missing_runs"]) == (["BT"] * 2 + ["my_hinge:loss"] * 2, 10)
    assert "10 of the table's runs have not been made" in (root / "recouple-3.md").read_text()
    assert (root / "recouple-3.png").read_bytes().startswith(b"\x89PNG")

    metrics = [trainer.open_run(run).metrics["accuracy"] for run in root.glob("runs/transfer-bt-*")]
    values = [accuracy["validation"]["push-wall"] for accuracy in metrics]
    (cell,) = [cell for cell in report["cells"] if (cell["row"], cell["column"]) == ("BT", "push-wall")]
    assert (cell["mean"], cell["spread"]) == pytest.approx((np.mean(values), np.std(values, ddof=1)), abs=1e-5)
    assert (cell["seeds"], cell["paper"]) == ([0, 1], 0.786)
    assert f"{np.mean(values):.3f} ± {np.std(values, ddof=1):.3f} (0.786) |  |\n" in markdown_table(report)

    program, *words = shlex.split(report["runs"][1]["command"].replace("data/", f"{root}/data/"))
    command(program, *words, "--out", "typed")
    assert weights(tmp_path / "typed") == weights(next(root.glob("runs/transfer-bt-1-*")))

    written = {path: path.stat().st_mtime_ns for path in root.glob("runs/*/model.safetensors")}
    (tmp_path / "my_hinge.py").write_text(HINGE.replace("1 - (", "20 - ("))
    page = command("pref-train", *flags, "--row", "bt")
    assert "| BT |" in page
    assert "| my" not in page, "the runs of the old loss passed for the new one's"
    assert {path: path.stat().st_mtime_ns for path in written} == written


@pytest.mark.slow
def test_an_edit_to_prefkit_makes_its_tables_again(tmp_path):
    for package in ("annotators", "data_cards", "datagen", "trainer"):
        shutil.copytree(Path(trainer.__file__).parents[1] / package, tmp_path / package)
    script = "import trainer; trainer.reproduce('recouple-3', quick=True, rows='BT-Multi', workers=1)"
    root = tmp_path / "runs/reproduce/quick"

    def runs_after(file, addition):
        with (tmp_path / file).open("a") as source:
            source.write(addition)
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
        return {weights(folder) for folder in root.glob("runs/*")}

    assert len(runs_after("trainer/rewards/network.py", "")) == 1
    assert len(runs_after("trainer/rewards/network.py", "_STEP_SCALE = 1 / 4\n")) == 2
    assert [folder.name for folder in root.glob("data/*")] == ["transfer"]
    assert len(runs_after("datagen/metaworld/env.py", "_HAND_SPREAD = _HAND_SPREAD / 2\n")) == 3
    assert sorted(folder.name for folder in root.glob("data/*")) == ["transfer", "transfer.stale-1"]


@pytest.mark.slow
def test_dense_and_sparse_cells_share_episodes_and_a_users_score_joins_them(tmp_path, monkeypatch):
    (tmp_path / "my_score.py").write_text(UNLABELLED)
    monkeypatch.chdir(tmp_path)
    report = trainer.reproduce("ppl", quick=True, rows="homogeneous", losses=["my_score:score"], workers=1)
    assert (len(report["runs"]), report["missing_runs"]) == (14, 20)
    root = tmp_path / "runs/reproduce/quick"
    (data,) = map(open_dataset, root.glob("data/*"))
    assert data.pairs(labels="regret-dense") == data.pairs(labels="regret")[:20]
    made = {}
    for run in map(trainer.open_run, root.glob("runs/*")):
        settings = run.config["settings"]
        name = settings.get("score") or settings.get("policy_labels") or run.config["method"]
        made[settings["comparisons"], "shuffled" if settings["shuffle_labels"] else name] = weights(run.path)
    assert (len(made), len(set(made.values()))) == (14, 12)
    assert made["dense", "my_score:score"] == made["dense", "deterministic"]


class InProcess(Pool):
    """Spares a worker's imports. Without ``shares_disk``, files travel as they do on a cluster."""

    shares_disk = True

    def __exit__(self, *exception):
        pass

    def run(self, jobs):
        return ((job, job.function(*job.arguments)) for job in jobs)


@pytest.fixture(scope="module")
def transfer_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@pytest.fixture
def make(transfer_folder, monkeypatch):
    """Quick tables that share one folder, and so one dataset, which is smaller yet than the quick one."""
    sizes = {
        "episodes": 4,
        "eval_episodes": 2,
        "pairs": 45,
        "eval_pairs": 4,
        "segment_length": 16,
        "episode_length": 48,
    }
    data = Data("transfer", {"reasons": "softmax", "tasks": "pick-place,push-wall", "holdout": "push"} | sizes)
    monkeypatch.setattr("trainer.reproduction.recouple.transfer_data", lambda quick: data)
    monkeypatch.setattr("trainer.reproduction.runner.choose_pool", lambda **_: InProcess())
    return lambda table, **given: trainer.reproduce(table, transfer_folder, quick=True, workers=1, **given)


@pytest.mark.parametrize(
    ("free_gb", "workers", "expected"), [(80, None, 16), (11, None, 2), (3, None, 1), (3, 5, 5), (80, 1, 1)]
)
def test_runs_share_a_gpu_as_far_as_its_memory_and_the_cores_go(free_gb, workers, expected, tmp_path, monkeypatch):
    class Unstarted(InProcess):
        def run(self, jobs):
            raise NotImplementedError

    sizes = []
    monkeypatch.setattr("trainer.reproduction.runner.choose_device", str)
    monkeypatch.setattr(
        "trainer.reproduction.runner.choose_pool", lambda workers, **_: sizes.append(workers) or Unstarted()
    )
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_gb * 10**9, 80 * 10**9))
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(16), raising=False)
    with pytest.raises(NotImplementedError):
        trainer.reproduce("ppl-online", tmp_path, quick=True, device="cuda", workers=workers)
    assert sizes[-1] == expected


def typed(run, root, command, folder):
    """The weights that a run's commands give in ``folder``, on a copy of its dataset."""
    shutil.copytree(root / "data", folder / "data")
    for line in [*run["preparation"], f"{run['command']} --out typed"]:
        command(*shlex.split(line), *["--overwrite"] * line.startswith("pref-gen"))
    return weights(folder / "typed")


@pytest.mark.slow
def test_a_teachers_row_trains_on_its_own_labels_whatever_had_their_name(make, transfer_folder):
    root = transfer_folder / "quick"
    make("teachers", rows="oracle, reasons on 10")
    annotate(root / "data/transfer", "mistake-explained", AnnotateSettings(teacher="oracle"))
    report = make("teachers", rows="mistake")
    assert (len(report["runs"]), report["missing_runs"]) == (3, 15)
    data = open_dataset(root / "data/transfer")
    assert data.manifest.label_sets["mistake-explained"].annotator == "mistake"
    assert 0 < np.mean([bool(pair.reason) for pair in data.pairs(labels="oracle-10")]) < 0.25
    assert make("teachers", rows="mistake") == report
    more = make("teachers", rows="oracle, reasons on 10", seeds=2)
    assert [run for run in more["runs"] if run["seed"] == 0] == report["runs"] != more["runs"]

    annotate(data.root, "oracle-10", AnnotateSettings(teacher="oracle"), overwrite=True)
    with pytest.raises(PrefkitError, match="has changed since"):
        make("teachers", rows="mistake")


@pytest.mark.slow
def test_queries_ask_what_the_first_model_is_least_sure_of(make, transfer_folder, command, tmp_path):
    root = transfer_folder / "quick"
    make("queries", rows="random, then 30")
    assert not list(root.glob("runs/*/order.csv")), "a row that was not asked for had its ranker trained"
    report = make("queries")
    assert (len(report["runs"]), report["missing_runs"]) == (4, 0)
    runs = {run.config["settings"]["labels"]: run for run in map(trainer.open_run, root.glob("runs/*-bt-multi-*"))}
    data = open_dataset(root / "data/transfer")
    first, ranked, random = (
        {pair.pair_id for pair in data.pairs(labels=f"{name}-0")} for name in ("first", "ranked-bt-multi", "random")
    )
    order = [pair.pair_id for pair in trainer.rank_pairs(runs["first-0"]) if pair.pair_id not in first]
    assert ranked == first | set(order[:30]) != random
    assert (len(first & random), len(random)) == (30, 60)
    assert typed(report["runs"][-1], root, command, tmp_path) == weights(runs["ranked-bt-multi-0"].path)


@pytest.mark.slow
def test_the_table_of_reasons_measures_its_runs(make):
    accuracy, policy = (run["figures"] for run in make("reasons-worth", rows="by aspect")["runs"])
    assert accuracy.keys() == {"progress", "smooth", "speed", "height"}
    assert np.mean([*accuracy.values()]) > 60
    assert np.isfinite(policy["policy's speed"])


@pytest.mark.slow
def test_a_policy_gets_its_reward_on_a_worker_that_shares_no_disk(
    make, transfer_folder, command, tmp_path, monkeypatch
):
    root = transfer_folder / "quick"
    monkeypatch.setattr(InProcess, "shares_disk", False)
    report = make("heldout-policy", rows=["BT-Multi", "cloning"])
    assert [run["row"] for run in report["runs"]] == ["BT-Multi", "The true reward", "Plain cloning"]
    assert report["missing_runs"] == 1
    (policy,) = [
        run for run in map(trainer.open_run, root.glob("runs/transfer-piql-*")) if "reward" in run.config["files"]
    ]
    reward = trainer.open_run(policy.config["settings"]["reward"])
    assert (reward.path.parent, reward.config["method"]) == (root / "runs", "bt-multi")
    assert typed(report["runs"][0], root, command, tmp_path) == weights(policy.path)

    (reward.path / "model.safetensors").write_bytes(b"trained anew")
    with pytest.raises(PrefkitError, match=str(policy.path)):
        make("heldout-policy", rows="BT-Multi")


@pytest.mark.parametrize(("table", "sizes"), [("queries", [4, 8]), ("heldout-policy", [4, 5])])
def test_runs_are_trained_once_and_after_those_they_need_and_an_edited_loss_outdates_them(table, sizes, tmp_path):
    entries = list(TABLES[table].entries(True, ["one:loss", "two:loss"]))
    codes = dict.fromkeys([None, "one:loss", "two:loss"], "")
    trials = [Trial(entry, 0, tmp_path, codes) for entry in entries]
    assert [len({trial.command for trial in stage}) for stage in stages(trials)] == sizes
    assert [len(stage) for stage in stages(trials)] == sizes
    for trial in trials:
        edited = Trial(trial.entry, 0, tmp_path, codes | {"one:loss": "edited"})
        assert (edited.folder != trial.folder) == ("one:loss" in " ".join([*trial.preparation, trial.command]))


@pytest.mark.slow
def test_shared_cloning_and_frames_change_no_weight(metaworld_data, maniskill_data, tmp_path, monkeypatch):
    policy = {"data": metaworld_data.root, "steps": 5, "cloning_steps": 60, "eval_episodes": 0}
    pixels = {"data": maniskill_data.root, "steps": 2, "batch_size": 4}
    runs = [
        trainer.SFTSettings(**policy),
        trainer.PPLSettings(**policy),
        trainer.PPLSettings(**policy, seed=1),
        trainer.PPLSettings(**policy, hidden_size=8),
        trainer.BTMultiSettings(**pixels),
        trainer.BTMultiSettings(**pixels, tasks="push"),
    ]
    alone = [trainer.train(settings, tmp_path / f"alone-{n}") for n, settings in enumerate(runs)]
    step, phases = loop.train_step, []
    monkeypatch.setattr(loop, "train_step", lambda phase, *rest: (phases.append(phase.name), step(phase, *rest))[1])
    for number, settings in enumerate(runs):
        with sharing(settings.data):
            run = trainer.train(settings, tmp_path / f"shared-{number}")
        assert (weights(run.path), run.metrics) == (weights(alone[number].path), alone[number].metrics)
    assert phases.count("push-wall cloning") == 3 * 60


@pytest.mark.parametrize(
    ("name", "rows", "columns"),
    [("recouple-1", 11, 4), ("recouple-2", 8, 8), ("recouple-3", 6, 4), ("ppl", 24, 8), ("confound", 4, 4)],
)
def test_every_figure_of_a_paper_has_a_cell(name, rows, columns):
    tasks = {"recouple-3": ["pick-place", "pick-place-wall", "push-wall"]}.get(name, ["pick", "push", "place", "pull"])
    scores = dict.fromkeys(tasks, 0.0)
    accuracy = {"validation": scores, "test_swapped": scores, "test_heldout": {"push": 0.0}}
    cells = set()
    for entry in TABLES[name].entries(False, []):
        success = {entry.data.settings.get("tasks"): 0.0}
        metrics = {"accuracy": accuracy, "success": success, "cloning_success": success}
        cells |= {(entry.row, column) for column in entry.figures(metrics)}
    assert len(cells) == rows * columns
    assert {(row, column) for row, figures in TABLES[name].paper.items() for column in figures} <= cells


@pytest.mark.parametrize(
    ("table", "given", "count"),
    [
        ("ppl", ["door-open"], 4),
        ("ppl", [" Sparse", "dense: door"], 14),
        ("recouple-1", ["bt"], 1),
        ("ppl", [], 24),
        ("teachers", ["oracle"], 1),
        ("policy-labels", ["regret"], 6),
    ],
)
def test_rows_are_chosen_by_their_name_or_else_by_words(table, given, count):
    assert len(_chosen_rows(list(TABLES[table].entries(False, [])), given)) == count


@pytest.mark.parametrize(
    ("table", "given", "message"),
    [
        ("recouple3", {}, "'recouple-3'"),
        ("ppl", {"seeds": 0}, "--seeds"),
        ("ppl", {"rows": ["CPL"]}, "'CPL'.*Homogeneous dense: bin-picking"),
        ("ppl", {"losses": ["trainer.rewards.losses:bt"]}, "log_policy"),
        ("confound", {"losses": ["builtins:repr"]}, "builtins:repr.* str"),
        ("centred", {"losses": ["trainer.rewards.losses:bt"]}, "log_policy"),
        ("confound", {"losses": ["absent:loss"]}, "absent:loss"),
        ("confound", {"device": "gpu"}, "'gpu'"),
        ("confound", {"workers": 0}, "--workers"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(table, given, message, tmp_path):
    with pytest.raises(PrefkitError, match=message):
        trainer.reproduce(table, tmp_path / "out", **given)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_another_dataset_in_a_tables_folder_is_kept_and_named(metaworld_data, tmp_path):
    folder = shutil.copytree(metaworld_data.root, tmp_path / "quick/data/transfer")
    with pytest.raises(PrefkitError, match=str(folder)):
        trainer.reproduce("recouple-3", tmp_path, quick=True)
    assert open_dataset(folder).manifest == metaworld_data.manifest


@pytest.mark.slow
def test_learners_whose_networks_differ_share_a_dataset_and_no_clone(tmp_path):
    report = trainer.reproduce("loop", tmp_path, quick=True, workers=1)
    assert report["missing_runs"] == 0
    assert {run["command"].split()[1] for run in report["runs"]} == {"improve", "loop", "pebble", "ppl"}
