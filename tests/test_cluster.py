"""A real Ray cluster of two nodes, on loopback."""

import os
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from importlib import metadata
from pathlib import Path

import psutil
import pytest
from stable_baselines3 import PPO

import trainer
from data_cards import PrefkitError, open_dataset
from datagen import (
    GymSettings,
    ManiSkillSettings,
    MetaWorldSettings,
    generate_gym,
    generate_maniskill,
    generate_metaworld,
)
from datagen.cluster import _work, choose_pool
from datagen.workers import Job

SETTINGS = MetaWorldSettings(
    tasks="reach", episodes=108, eval_episodes=4, pairs=40, eval_pairs=4, episode_length=4, segment_length=4
)
NODE = {"num_cpus": 1, "num_gpus": 0, "node_ip_address": "127.0.0.1", "object_store_memory": 100_000_000}


@contextmanager
def started(gpus=0, **config):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)  # Ray counts no more GPUs than it names.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # On any system, this keeps Ray to loopback.
        from ray.cluster_utils import Cluster

        nodes = Cluster()
        try:
            nodes.add_node(**NODE | {"num_gpus": gpus}, include_dashboard=False, _system_config=config)
            yield nodes
        finally:
            nodes.shutdown()


@pytest.fixture(scope="module")
def cluster():
    with started(health_check_initial_delay_ms=0, health_check_period_ms=500) as nodes:
        yield nodes


@pytest.fixture
def second_node(cluster):
    """The node beside the head. Its GPU is only a number that Ray counts."""
    node = cluster.add_node(**NODE | {"num_gpus": 1})
    yield node
    if node in cluster.worker_nodes:
        cluster.remove_node(node)


def freeze_a_job(node):
    """One of the node's workers, stopped in the middle of a job; or None."""
    for child in psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if "ray::_work" in " ".join(child.cmdline()):
                child.suspend()
                if "ray::_work" in " ".join(child.cmdline()):
                    return child
                child.resume()
    return None


@pytest.mark.slow
def test_a_job_that_is_always_killed_for_its_memory_ends_the_command():
    full = {"memory_usage_threshold": 0.001, "min_memory_free_bytes": -1, "memory_monitor_refresh_ms": 100}
    with started(gpus=1, **full) as nodes, choose_pool("ray", nodes.address, 1) as pool:
        for gpus in (0, 1):
            with pytest.raises(PrefkitError, match=r"hungry \((OutOfMemory|ActorDied)Error.*memory"):
                pool.map([Job("hungry", time.sleep, (600,), gpus=gpus)])


@pytest.mark.slow
def test_a_gpu_job_waits_for_a_cluster_that_grows_from_no_gpu(cluster, monkeypatch):
    added = []
    grow = lambda message: added.append(cluster.add_node(**NODE | {"num_gpus": 1}))  # noqa: E731
    monkeypatch.setattr("datagen.cluster.notice", grow)
    try:
        with choose_pool("ray", cluster.address, 1) as pool:
            assert pool.map([Job("sum", sum, ([1, 2],), gpus=1)]) == [3]
    finally:
        cluster.remove_node(*added)


@pytest.mark.slow
def test_a_node_that_dies_midway_changes_no_row(cluster, second_node, tmp_path):
    program, *words = SETTINGS.command("pref-gen metaworld").split()
    command = [Path(sys.executable).with_name(program), *words, "--executor", "ray", "--address", cluster.address]
    process = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True)
    while not (any(tmp_path.glob("data/metaworld/episodes/*.parquet")) and (worker := freeze_a_job(second_node))):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    cluster.remove_node(second_node, allow_graceful=False)
    with suppress(psutil.NoSuchProcess):
        worker.kill()
    assert not (tmp_path / "data/metaworld/manifest.json").exists()
    message = process.communicate(timeout=300)[1]
    assert process.returncode == 0, message
    local = generate_metaworld(SETTINGS, tmp_path / "local", workers=1)
    assert open_dataset(tmp_path / "data/metaworld").manifest == local.manifest


@pytest.mark.slow
def test_gpu_jobs_share_a_process_and_the_loss_of_their_last_node_is_named(cluster, second_node, monkeypatch, capsys):
    monkeypatch.setattr("datagen.cluster.PATIENCE_SECONDS", 0)
    with choose_pool("ray", cluster.address, None) as pool:
        pids = pool.map([Job(str(number), os.getpid, (), gpus=1) for number in range(4)])
    # One job waited for a second GPU, and at the end took over the first.
    assert sorted(Counter(pids).values()) == [1, 3]
    with choose_pool("ray", cluster.address, 1) as pool:
        results = pool.run([Job("short", time.sleep, (0,), gpus=1), Job("long", time.sleep, (600,), gpus=1)])
        next(results)
        cluster.remove_node(second_node, allow_graceful=False)
        with pytest.raises(PrefkitError, match=r"no node with a GPU .* is kept: add a node or use --device cpu"):
            next(results)
    assert "Waiting up to" in capsys.readouterr().err


@pytest.mark.slow
def test_maniskill_and_gymnasium_give_the_rows_of_a_local_run(
    cluster, second_node, maniskill_data, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)  # The nodes began elsewhere, and so lack the checkpoint's file.
    where = {"executor": "ray", "address": cluster.address}
    cubes = ManiSkillSettings(**maniskill_data.manifest.generator.settings)
    assert generate_maniskill(cubes, "cubes", **where).manifest == maniskill_data.manifest
    PPO("MlpPolicy", "CartPole-v1").save("ppo.zip")
    sizes = {"episodes": 4, "eval_episodes": 2, "pairs": 4, "eval_pairs": 1}
    settings = GymSettings(env_id="CartPole-v1", policy=["sb3:ppo.zip"], **sizes)
    assert generate_gym(settings, "theirs", **where).manifest == generate_gym(settings, "ours", workers=1).manifest


@pytest.mark.slow
def test_a_tables_runs_on_the_cluster_are_those_of_this_machine(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("datagen.cluster.PATIENCE_SECONDS", 0)
    where = {"executor": "ray", "address": cluster.address, "device": "cpu"}
    report = trainer.reproduce("ppl", tmp_path, quick=True, rows=["Homogeneous sparse"], **where)
    (theirs,) = map(trainer.open_run, tmp_path.glob("quick/runs/*-cpl-*"))
    assert theirs.config["settings"]["data"] == str(tmp_path / "quick/data/drawer-open-homogeneous")
    ours = trainer.train(trainer.CPLSettings(**theirs.config["settings"]), tmp_path / "local")
    assert (theirs.path / "model.safetensors").read_bytes() == (ours.path / "model.safetensors").read_bytes()
    means = {cell["column"]: cell["mean"] for cell in report["cells"]}
    assert means["CPL, fixed λ"] == 100 * ours.metrics["success"]["drawer-open"]
    with pytest.raises(PrefkitError, match="no node with a GPU"):
        trainer.reproduce("ppl", tmp_path, quick=True, rows=["Homogeneous dense"], **where | {"device": "cuda"})


@pytest.mark.slow
def test_advice_leads_to_the_cluster(cluster, command, follow, tmp_path):
    small = MetaWorldSettings(**SETTINGS.model_dump() | {"episodes": 2, "pairs": 1})
    refused = [*small.command("pref-gen metaworld").split(), "--address", cluster.address]
    follow(command(*refused, fails=True), "--executor", *refused)
    assert len(open_dataset(tmp_path / "data/metaworld").episodes()) == 2


def test_a_node_with_other_versions_is_refused():
    refusal = _work({"numpy": "0.1"}, os.getpid)
    assert isinstance(refusal, PrefkitError) and "0.1" in str(refusal)
    assert "missing" in str(_work({"no-such-package": "1"}, os.getpid))
    other_build = metadata.version("torch").partition("+")[0] + "+cu128"
    assert _work({"torch": other_build}, os.getpid) == os.getpid()


@pytest.mark.slow
def test_a_machine_that_is_no_node_is_told_how_to_become_one(cluster, monkeypatch, tmp_path):
    from ray._private import services

    monkeypatch.setattr(services, "find_node_ids", set)  # Ray looks for a node among this machine's processes.
    impatient = partial(services.get_node_to_connect_for_driver, timeout_seconds=0.1)
    monkeypatch.setattr(services, "get_node_to_connect_for_driver", impatient)
    with pytest.raises(PrefkitError, match=f"not a node .* ray start --address {cluster.address} --num-cpus 0"):
        generate_metaworld(SETTINGS, tmp_path / "data", executor="ray", address=cluster.address)
    assert not (tmp_path / "data").exists()


def test_a_cluster_that_is_not_there_is_named_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{silent.getsockname()[1]}"
        for address, message in ((closed, "No Ray cluster answers"), (None, "--address"), ("head", "HOST:PORT")):
            with pytest.raises(PrefkitError, match=message):
                generate_metaworld(SETTINGS, tmp_path / "data", executor="ray", address=address)
    assert not (tmp_path / "data").exists()
    with pytest.raises(PrefkitError, match="Add --executor ray"):
        choose_pool("local", closed, None)


@pytest.mark.slow
def test_the_manuals_commands_run(cluster, manual_commands, command, tmp_path):
    sizes = "--episodes 2 --eval-episodes 2 --pairs 1 --eval-pairs 1 --episode-length 4 --segment-length 4"
    small = {"pref-gen": sizes.split(), "pref-train": ["--quick", "--row", "Homogeneous dense"]}
    for words in manual_commands("--executor"):
        command(*(word.replace("HEAD:6379", cluster.address) for word in words), *small[words[0]])
    assert open_dataset(tmp_path / "data/metaworld").tasks("test_heldout") == ["push"]
    assert "| Homogeneous dense: drawer-open |" in (tmp_path / "runs/reproduce/quick/ppl.md").read_text()
