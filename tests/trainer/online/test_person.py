import json
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import trainer
from data_cards import open_dataset, validate

SIZES = (
    "--rounds 4 --round-episodes 4 --steps 10 --critic-steps 10 --reward-steps 10 --cloning-steps 10 --hidden-size 8"
)
PROGRAM = (
    "import datagen.workers, trainer.cli, signal; datagen.workers.ThisWorker.exists = lambda: True; "
    "signal.signal(signal.SIGINT, signal.default_int_handler); trainer.cli.main()"
)


@contextmanager
def running(*words):
    """The command, and the address of its page."""
    command = [sys.executable, "-c", PROGRAM, "loop", "--out", "run", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (address := re.search(r"http://127\S+", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            yield process, address[0]
        finally:
            process.kill()


@pytest.fixture
def tab():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])))
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        tab, errors = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"]).new_page(), []
        tab.set_default_timeout(120_000)
        tab.on("pageerror", lambda error: errors.append(error))
        yield tab
    assert errors == []


def answer(tab, numbers):
    for number in numbers:
        tab.wait_for_selector("[data-action=left]:enabled")
        tab.keyboard.press("ArrowLeft" if number % 2 else "ArrowRight")
        expect(tab.locator("#count")).to_have_text(f"{number} of 12 answered")


@pytest.mark.slow
def test_a_person_labels_through_rounds_a_kill_and_a_stop(simulate, tab):
    simulate()
    first = "--teacher", "person", "--budget", 12, "--eval-episodes", 0, *SIZES.split()
    with running(*first, "--port", 0) as (process, address):
        tab.goto(address)
        expect(tab.locator("#live-status")).to_contain_text("Round 1 of 4")
        expect(tab.locator("#live-clip video")).to_be_visible()
        answer(tab, range(1, 4))
        expect(tab.locator("#live-status")).to_contain_text("Round 2 of 4")  # While the fourth pair is still open.
        answer(tab, range(4, 6))
    assert process.returncode == -signal.SIGKILL

    with running("--resume", "--port", address.rpartition(":")[2].strip("/")) as (process, again):
        assert again == address
        answer(tab, range(6, 9))  # In the same tab, which was never reloaded.
        tab.click("#stop")
        expect(tab.locator("#instruction")).to_have_text("Stopped")
        assert "--resume" in process.communicate()[0]
    stopped = trainer.open_run("run")
    assert (process.returncode, stopped.metrics["stopped"], stopped.metrics["answers"]) == (0, True, 8)
    assert trainer.load_policy("run")(np.zeros(2)).shape == (2,)

    with running("--resume", "--port", 0) as (process, address):
        tab.goto(address)
        answer(tab, range(9, 13))
        expect(tab.locator("#instruction")).to_have_text("All done")
        process.communicate()
    run, grown = trainer.open_run("run"), open_dataset("run/data")
    assert (process.returncode, "stopped" in run.metrics, len(run.metrics["rounds"])) == (0, False, 4)
    asked = [
        name for path in sorted(Path("run/rounds").glob("*.json")) for name in json.loads(path.read_text())["queries"]
    ]
    labels = [(pair.pair_id, pair.label) for pair in grown.pairs("train", "person")]
    assert labels == list(zip(asked, [1, 0] * 6, strict=True))
    assert validate(grown) == []


@pytest.mark.slow
def test_ctrl_c_leaves_the_best_policy_so_far(simulate):
    simulate()
    with running("--teacher", "person", "--port", 0, "--eval-episodes", 2, *SIZES.split()) as (process, _):
        process.send_signal(signal.SIGINT)
        process.communicate()
    metrics = trainer.open_run("run").metrics
    assert (process.returncode, metrics["stopped"], metrics["success"]) == (0, True, metrics["cloning_success"])
