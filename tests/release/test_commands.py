"""The release's commands and flags, and the keys of what they print as JSON."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import datagen

_OPTION = re.compile(r"^  (--[\w-]+)(?: / (--[\w-]+))?(?: (\S+))?(.*(?:\n {3,}.*)*)", re.MULTILINE)


def described(text):
    """A command's arguments, and what each flag takes, from its help."""
    usage = " ".join(text.partition("\n\n")[0].split()).partition("[OPTIONS]")[2].split()
    flags, needs = {}, []
    for name, opposite, value, about in _OPTION.findall(text):
        takes = value[1:-1].split("|") if "|" in value else bool(value)
        flags |= dict.fromkeys(filter(None, (name, opposite)), takes)
        needs += [name] * ("[required]" in about)
    return {"arguments": len(usage), "optional": sum(word.startswith("[") for word in usage)} | {
        "flags": flags,
        "needs": needs,
    }


def test_every_command_and_flag_is_as_it_was(command, recorded):
    now = {}
    for program in ("pref-gen", "pref-train"):
        for name in re.findall(r"^  ([a-z][\w-]*)", command(program, "--help").partition("Commands:")[2], re.MULTILINE):
            now[f"{program} {name}"] = described(command(program, name, "--help"))
    then = recorded("commands", now)
    assert len(then) == 27
    for name, old in then.items():
        new = now[name]
        assert new["arguments"] >= old["arguments"], name
        assert new["arguments"] - new["optional"] <= old["arguments"] - old["optional"], name
        assert set(new["needs"]) <= set(old["needs"]), name
        for flag, took in old["flags"].items():
            assert flag in new["flags"], f"{name} {flag}"
            takes = new["flags"][flag]
            assert bool(takes) == bool(took), f"{name} {flag}"
            if isinstance(takes, list):
                assert isinstance(took, list) and set(took) <= set(takes), f"{name} {flag}"


def keys(value):
    """The shape of a JSON result: its objects' keys, with those of a list's first item."""
    if isinstance(value, dict):
        return {key: keys(item) for key, item in value.items()}
    return {"[0]": keys(value[0])} if isinstance(value, list) and value else {}


def test_commands_run_and_print_the_same_keys(command, stored, holds):
    small = "--steps 2 --hidden-size 4 --device cpu"
    lines = [
        "pref-gen inspect dataset",
        "pref-gen validate videos",
        "pref-gen audit imported",
        "pref-gen import pairs.npz --out again --task walker --instruction walk",
        "pref-gen annotate again --name crowd --teacher noisy --beta 2 --budget 4",
        "pref-gen annotate imported --name sheet --from sheet.csv --encoding utf-8",
        "pref-gen export imported --labels gentle --split train --out gentle.csv",
        "pref-gen card again --license mit",
        f"pref-train recouple --data dataset --out new --variant ec {small}",
        f"pref-train ppl --data dataset --cloning-steps 2 --eval-episodes 0 {small}",
        "pref-train eval reward --data dataset",
        "pref-train eval policy --episodes 1",
        "pref-train relabel bt --out rewards.parquet",
        "pref-train rank reward --data dataset --out order.csv",
    ]
    holds("printed", {line: keys(json.loads(command(*line.split(), "--json"))) for line in lines})
    holds("written", {"order.csv": Path("order.csv").read_text().splitlines()[0]})


@pytest.mark.parametrize("table", ["offline", "policy-labels", "heldout-policy", "teachers", "queries"])
def test_the_table_script_keeps_its_command_line(table, tmp_path):
    """A work folder that cannot be made stops it after its arguments were accepted, and before hours of training."""
    (tmp_path / "file").write_text("")
    script = Path(datagen.__file__).parents[1] / "benchmarks" / "metaworld_tables.py"
    arguments = [sys.executable, script, table, "--work", "file/work", "--results", "results"]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1, result.stderr
    assert "file/work" in result.stderr.splitlines()[-1]
