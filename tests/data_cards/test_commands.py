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
