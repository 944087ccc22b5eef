"""Generation that is stopped in any way, and run again, gives the files of an undisturbed run."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from data_cards import PrefkitError, open_dataset, validate

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("PREFKIT_TEST_KILLS", 4))
FLAGS = "metaworld --tasks reach --episodes 90 --eval-episodes 4 --pairs 40 --eval-pairs 4 --workers 2"
FLAGS += " --episode-length 4 --segment-length 4"


def start(folder):
    command = [Path(sys.executable).with_name("pref-gen"), *FLAGS.split(), "--out", folder]
    marked = os.environ | {"GENERATING": str(folder)}
    # A child would inherit an ignored Ctrl-C from a background job, but not a handled one.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(command, env=marked, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True)
    finally:
        signal.signal(signal.SIGINT, before)


def survivors(folder):
    """The command's processes that do not end by themselves. A zombie has no environment, and so is not among them."""
    for _ in range(600):
        alive = psutil.process_iter(["environ"])
        if not (marked := [p for p in alive if (p.info["environ"] or {}).get("GENERATING") == str(folder)]):
            break
        time.sleep(0.1)
    return marked


def finished_shards(folder):
    """When each finished shard was written."""
    records = [json.loads(path.read_text()) for path in folder.glob(".prefkit/progress/shards/*.json")]
    return {path: (folder / path).stat().st_mtime_ns for record in records for path in record["files"]}


def wait_for_a_shard(process, folder):
    while not finished_shards(folder):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def finish(folder, kept, whole):
    process = start(folder)
    message = process.communicate()[1]
    assert process.returncode == 0, message
    assert open_dataset(folder).manifest == whole.manifest
    assert validate(open_dataset(folder)) == []
    assert {path: (folder / path).stat().st_mtime_ns for path in kept} == kept


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder, began = tmp_path_factory.mktemp("whole"), time.monotonic()
    start(folder).communicate()
    return open_dataset(folder), time.monotonic() - began


def test_sigkill_at_random_moments(undisturbed, tmp_path):
    (whole, seconds), folder, kept = undisturbed, tmp_path / "data", {}
    moments, kills = random.Random(0), 0
    while kills < KILLS:
        process = start(folder)
        try:
            message = process.communicate(timeout=moments.uniform(0, seconds * (1 - len(kept) / 12)))[1]
            assert process.returncode == 0, message
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            kills += 1
            assert survivors(folder) == []
            process.communicate()
        kept = finished_shards(folder) | kept
        if (folder / "manifest.json").exists() or kills == KILLS:
            finish(folder, kept, whole)
            shutil.rmtree(folder)
            kept = {}


def test_ctrl_c_then_a_full_disk(undisturbed, tmp_path, tmp_path_factory):
    process = start(tmp_path)
    wait_for_a_shard(process, tmp_path)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    assert survivors(tmp_path) == []
    with pytest.raises(PrefkitError, match="unfinished"):
        open_dataset(tmp_path)

    for record in tmp_path.glob(".prefkit/progress/shards/validation-*"):
        record.unlink()
    full = tmp_path / "episodes/.validation-00000.parquet.partial"
    full.symlink_to("/dev/full")
    process = start(tmp_path)
    message = process.communicate()[1]
    assert "No space left on device" in message
    assert str(tmp_path) in message
    assert process.returncode == 1
    assert survivors(tmp_path) == []
    assert not full.is_symlink()
    kept = finished_shards(tmp_path)
    finish(tmp_path.rename(tmp_path_factory.mktemp("larger") / "data"), kept, undisturbed[0])


def test_a_second_command_then_a_killed_worker(undisturbed, tmp_path):
    process = start(tmp_path)
    wait_for_a_shard(process, tmp_path)
    workers = psutil.Process(process.pid).children()
    for worker in workers:
        worker.suspend()
    assert str(tmp_path) in start(tmp_path).communicate()[1]
    for worker in workers:  # Either may be idle by now, or in the middle of a reply.
        with suppress(psutil.NoSuchProcess):
            worker.kill()
    message = process.communicate(timeout=300)[1]
    assert any(f"(pid {worker.pid}) was killed by SIGKILL on " in message for worker in workers), message
    assert survivors(tmp_path) == []
    finish(tmp_path, finished_shards(tmp_path), undisturbed[0])
