"""The manual's tables, links, commands and Python."""

import re
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import httpx2
import numpy as np
import pytest

import annotators
import data_cards
import datagen
import trainer
from data_cards import open_dataset, validate
from data_cards.base import limits

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FIRST = ["README", "generating", "annotating", "rewards", "results"]
"""These make what the other pages use or add to."""
POLICY = "--steps 2 --cloning-steps 2 --eval-episodes 0"
ONLINE = "--rounds 1 --round-episodes 2 --round-steps 2 --queries 4 --episode-length 64 --eval-episodes 0"
SMALL = {
    r"pref-gen metaworld": "--episodes 4 --eval-episodes 2 --pairs 20 --eval-pairs 2 --episode-length 4 "
    "--segment-length 2 --workers 1",
    r"pref-gen (simulate|gym)": "--episodes 4 --eval-episodes 2 --pairs 20 --eval-pairs 2 --workers 1",
    r"pref-gen annotate .*--budget": "--budget 10",
    r"pref-gen maniskill": "--pairs 1 --eval-pairs 1 --image-size 32 --workers 1",
    r"pref-train (recouple|rfp|bt|custom)": "--steps 2",
    r"pref-train loop": f"{POLICY} --budget 4 --rounds 2 --round-episodes 2 --critic-steps 2 --reward-steps 2",
    r"pref-train ppl --online": ONLINE,
    r"pref-train pebble": f"{ONLINE} --sac-steps 2",
    r"pref-train improve .*pixels": f"{POLICY} --rounds 1 --critic-steps 2 --reward-steps 2 --encoder-steps 2",
    r"pref-train improve": f"{POLICY} --rounds 1 --critic-steps 2 --reward-steps 2 --no-fall-back",
    r"pref-train (ppl|piql)": POLICY,
    r"pref-train curate": "--anyway",
    r"pref-train eval": "--episodes 1",
    r"pref-train reproduce .*--loss": "--quick --workers 1 --row hinge",
    r"pref-train reproduce": "--quick --workers 1 --row RFP",
}
ELSEWHERE = r".* (user/|--executor|--teacher vlm(?!.*--dry-run)|--labels explained)"
"""These run beside the tests of the Hub, of the cluster and of the vision-language teacher."""


def test_the_tables_are_those_of_the_result_files():
    tables = runpy.run_path(str(ROOT / "benchmarks/tables.py"))
    pages = [page.read_text() for page in PAGES]
    marked = re.findall(r"<!-- table: (\S+) -->", "".join(pages))
    files = [path.stem for path in ROOT.glob("benchmarks/results/*.json")]
    assert sorted([*marked, *tables["UNSHOWN"]]) == sorted([*files, *tables["SUMMARIES"]])
    assert list(map(tables["refreshed"], pages)) == pages, "run: python benchmarks/tables.py"


@pytest.mark.slow
def test_the_built_reference_has_every_public_name_and_no_other(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "-qd", tmp_path], cwd=ROOT, check=True)
    packages = data_cards, annotators, datagen, trainer
    described = re.findall(r'<h3 id="(\w+\.\w+)"', (tmp_path / "api.html").read_text())
    assert sorted(described) == sorted(f"{each.__name__}.{name}" for each in packages for name in each.__all__)
    assert re.findall(r"(?m)^ +- (\w+)$", (ROOT / "docs/api.md").read_text()) == [
        name for each in packages for name in sorted(each.__all__, key=str.lower) if getattr(each, name)
    ]


def test_every_limit_is_stated():
    page = (ROOT / "docs/limits.md").read_text()
    stated = {float(number.replace(",", "")) for number in re.findall(r"(?<= )\d[\d,]*(?:\.\d+|e-\d+)?(?=[ ,])", page)}
    assert stated == {value for name, value in vars(limits).items() if name.isupper()}


def test_the_architecture_names_files_that_exist_and_each_once():
    files = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(set(files)) == len(files) > 10
    assert [file for file in files if not (ROOT / file).is_file()] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"#]*)(?:#([^)]+))?', page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def bring_files(folder, recordings):
    """What the manual takes its reader to have."""
    rng = np.random.default_rng(0)
    for name in ("train", "eval"):
        arrays = {f"{kind}_{side}": rng.normal(size=(6, 5, 3)) for kind in ("obs", "action") for side in (1, 2)}
        np.savez(folder / f"{name}.npz", **arrays, label=np.arange(6) % 2)
    recordings.robomimic(folder / "demos.hdf5")
    pair = open_dataset(folder / "data/metaworld").pairs()[0]
    (folder / "labels.csv").write_text(f"pair_id,choice\n{pair.pair_id},a\n")


def open_and_stop(words, folder):
    command = [Path(sys.executable).with_name(words[0]), *words[1:], "--port", "0"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as page:
        try:
            assert httpx2.get(f"{page.stdout.readline().strip()}api/state", trust_env=False).json()["question"]
        finally:
            page.send_signal(signal.SIGINT)
        page.communicate()
    assert page.returncode == 0


@pytest.mark.slow
def test_commands_and_python_run_at_small_sizes(manual, command, recordings, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: "")
    recordings.lerobot(tmp_path / "my-robot", "v3.0")
    (tmp_path / "mine.csv").write_text("episode_index,grade\n" + "".join(f"{n},{1 + n % 5}\n" for n in range(12)))
    for page in sorted(manual, key=lambda page: [*FIRST, page].index(page)):
        for language, block in manual[page]:
            if language == "python" and (named := re.match(r"# (\w+\.py)", block)):
                (tmp_path / named[1]).write_text(block)
            elif language == "python" and "gym.make" in block:  # SAPIEN chooses its driver once in a process.
                subprocess.run([sys.executable, "-c", block], check=True)
            elif language == "python":
                exec(compile(block, page, "exec"), {})
            for script in re.findall(r"^python (\w+\.py)$", block, re.MULTILINE) if language == "sh" else ():
                runpy.run_path(script)
            for line in re.findall(r"^pref-.*", block, re.MULTILINE) if language == "sh" else ():
                small = next((flags for start, flags in SMALL.items() if re.match(start, line)), "")
                if line.startswith("pref-gen label"):
                    open_and_stop(words := shlex.split(line, comments=True), tmp_path)
                    if "--name me --grade" in line:
                        command("pref-gen", "annotate", words[2], "--name", "me", "--from", "mine.csv")
                elif not re.match(ELSEWHERE, line):
                    command(*shlex.split(line, comments=True), *small.split())
        if page == "README":
            bring_files(tmp_path, recordings)
    made = {folder.name: open_dataset(folder) for folder in (tmp_path / "data").iterdir()}
    assert set(made) == {
        "metaworld",
        "maniskill",
        "door",
        "learned",
        "walker",
        "wipe",
        "pour",
        "dot",
        "swing",
        "styles",
        "twin",
        "mine",
        "arm",
        "robot",
        "gym",
        "pendulum",
        "reach",
    }
    assert not [problem for dataset in made.values() for problem in validate(dataset)]
    assert {"gentle", "still", "crowd", "second"} < set(made["metaworld"].label_sets)
    assert (tmp_path / "runs/custom/metrics.json").exists()
    assert (tmp_path / "runs/few/video.mp4").exists()
    assert "| hinge:loss |" in (tmp_path / "runs/reproduce/quick/recouple-3.md").read_text()
