import re

import pytest
from pydantic import Field

import datagen.cli
import trainer.cli
from data_cards.base.commands import run, with_settings
from data_cards.base.settings import Settings

COMMANDS = [("pref-gen", name) for name in datagen.cli.COMMANDS] + [("pref-train", n) for n in trainer.cli.COMMANDS]


@pytest.mark.parametrize(("program", "name"), COMMANDS)
def test_no_help_says_required_or_default_twice(command, program, name):
    assert not re.search(r"\[(required|default)[^\]]*\]\s+\[\1", command(program, name, "--help"))


def test_a_description_cannot_repeat_the_marker(monkeypatch, capsys):
    class Mine(Settings):
        task: str = Field(description="A task. [required]")

    monkeypatch.setattr("sys.argv", ["mine", "--help"])
    with pytest.raises(SystemExit):
        run("mine", "", {"go": with_settings(Mine)(lambda settings: None)})
    assert capsys.readouterr().out.count("[required]") == 1


def test_help_shows_a_switch_that_is_on_and_a_default_that_the_description_states(monkeypatch, capsys):
    class Mine(Settings):
        shuffle: bool = Field(True, description="Shuffle.")
        quiet: bool = Field(False, description="Hush.")
        steps: int = Field(5, description="Steps. [default: 7]")

    monkeypatch.setattr("sys.argv", ["mine", "--help"])
    with pytest.raises(SystemExit):
        run("mine", "", {"go": with_settings(Mine)(lambda settings: None)})
    assert re.findall(r"(\w+)\.\s+\[default: (\w+)\]", capsys.readouterr().out) == [("Shuffle", "on"), ("Steps", "7")]
