"""The manual's tables, links, commands and Python."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from data_cards import open_dataset, validate

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FIRST = ["README", "generating", "annotating", "training"]
"""These make what the other pages use."""
POLICY = "--steps 2 --cloning-steps 2 --eval-episodes 0"
ONLINE = "--rounds 1 --round-episodes 2 --round-steps 2 --queries 4 --episode-length 64 --eval-episodes 0"
SMALL = {
    r"pref-gen metaworld": "--episodes 4 --eval-episodes 2 --pairs 20 --eval-pairs 2 --episode-length 4 "
    "--segment-length 2 --workers 1",
    r"pref-gen annotate .*--budget": "--budget 10",
    r"pref-gen maniskill": "--pairs 1 --eval-pairs 1 --image-size 32 --workers 1",
    r"pref-train (recouple|bt|custom)": "--steps 2",
    r"pref-train ppl --online": ONLINE,
    r"pref-train pebble": f"{ONLINE} --sac-steps 2",
    r"pref-train (ppl|piql)": POLICY,
    r"pref-train eval": "--episodes 1",
}
ONLY_PARSED = r"\S+ (label|doctor|push|reproduce|maniskill .*--seed)|.* (user/|--executor|--video)"
"""These need a person, a Hub, a cluster or minutes, and have tests of their own."""


def test_the_tables_are_those_of_the_result_files():
    tables = runpy.run_path(str(ROOT / "benchmarks/tables.py"))
    pages = [page.read_text() for page in PAGES]
    marked = re.findall(r"<!-- table: (\S+) -->", "".join(pages))
    files = [path.stem for path in ROOT.glob("benchmarks/results/*.json")]
    assert sorted(marked) == sorted([*files, *tables["SUMMARIES"]])
    assert list(map(tables["refreshed"], pages)) == pages, "run: python benchmarks/tables.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"#]*)(?:#([^)]+))?', page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def bring_files(folder):
    """What the manual takes its reader to have."""
    rng = np.random.default_rng(0)
    for name in ("train", "eval"):
        arrays = {f"{kind}_{side}": rng.normal(size=(6, 5, 3)) for kind in ("obs", "action") for side in (1, 2)}
        np.savez(folder / f"{name}.npz", **arrays, label=np.arange(6) % 2)
    pair = open_dataset(folder / "data/metaworld").pairs()[0]
    (folder / "labels.csv").write_text(f"pair_id,choice\n{pair.pair_id},a\n")


def test_commands_and_python_run_at_small_sizes(command, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: "")
    for page in sorted(PAGES, key=lambda page: [*FIRST, page.stem].index(page.stem)):
        for language, block in re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
            if language == "python" and (named := re.match(r"# (\w+\.py)", block)):
                (tmp_path / named[1]).write_text(block)
            elif language == "python" and "gym.make" in block:  # SAPIEN chooses its driver once in a process.
                subprocess.run([sys.executable, "-c", block], check=True)
            elif language == "python":
                exec(compile(block, page.name, "exec"), {})
            for line in re.findall(r"^pref-.*", block, re.MULTILINE) if language == "sh" else ():
                small = next((flags for start, flags in SMALL.items() if re.match(start, line)), "")
                added = ["--help"] if re.match(ONLY_PARSED, line) else small.split()
                command(*shlex.split(line, comments=True), *added)
        if page.stem == "README":
            bring_files(tmp_path)
    made = {folder.name: open_dataset(folder) for folder in (tmp_path / "data").iterdir()}
    assert set(made) == {"metaworld", "maniskill", "door", "learned", "walker", "wipe"}
    assert not [problem for dataset in made.values() for problem in validate(dataset)]
    assert {"gentle", "crowd", "second"} < set(made["metaworld"].label_sets)
    assert (tmp_path / "runs/custom/metrics.json").exists()
