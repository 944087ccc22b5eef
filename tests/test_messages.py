"""Whatever flag or command a message names must exist. The tests of each refusal then run its advice."""

import ast
import inspect
import re
from collections import ChainMap
from pathlib import Path

import typer

import datagen.cli
import trainer.cli

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = {"pref-gen": ChainMap(*datagen.cli.JOBS.values()), "pref-train": ChainMap(*trainer.cli.JOBS.values())}
OTHER_FLAGS = {"--repo-type", "--revision", "--local-dir", "--local", "--head", "--force", "--force-reinstall"}
"""Those of hf, git, ray and pip."""
OTHER_FLAGS |= {"--num-cpus", "--num-gpus", "--object-store-memory", "--temp-dir"}


def flags_of(command):
    app = typer.Typer(add_completion=False)
    app.command()(command)
    options = typer.main.get_command(app).params
    return {"--help", *(name for option in options for name in (*option.opts, *option.secondary_opts))}


def texts():
    for package in ("data_cards", "annotators", "datagen", "trainer", "examples"):
        for path in (ROOT / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    yield path.name, inspect.cleandoc(node.value)


def test_every_flag_and_command_that_is_named_exists():
    flags = {f"{program} {name}": flags_of(run) for program, known in PROGRAMS.items() for name, run in known.items()}
    every, named = OTHER_FLAGS.union(*flags.values()), set()
    for file, text in texts():
        if " " in text:
            named |= (found := set(re.findall(r"(?<![\w-])--[a-z][a-z-]*[a-z]\b(?!-)", text)))
            assert found <= every, file
        for command, words in re.findall(r"(?:^|: |`)(pref-(?:gen|train) [a-z-]+)((?: [\w./,:-]+)*)", text):
            assert set(re.findall(r"--[a-z-]+", words)) <= flags[command], (file, text)
    assert len(named) > 60
