import re

import numpy as np
import pytest
from pydantic import Field

import datagen.cli
import trainer.cli
from data_cards import open_dataset
from data_cards.base.commands import run, with_settings
from data_cards.base.settings import Settings
from data_cards.store.scratch import USUAL_GB

PROGRAMS = {"pref-gen": datagen.cli.JOBS, "pref-train": trainer.cli.JOBS}
COMMANDS = [(program, name) for program, jobs in PROGRAMS.items() for job in jobs.values() for name in job]


@pytest.mark.parametrize(("program", "name"), COMMANDS)
def test_no_help_says_required_or_default_twice(command, program, name):
    assert not re.search(r"\[(required|default)[^\]]*\]\s+\[\1", command(program, name, "--help"))


def test_a_description_cannot_repeat_the_marker(monkeypatch, capsys):
    class Mine(Settings):
        task: str = Field(description="A task. [required]")

    monkeypatch.setattr("sys.argv", ["mine", "go", "--help"])
    with pytest.raises(SystemExit):
        run("mine", "", {"Job": {"go": with_settings(Mine)(lambda settings: None)}})
    assert capsys.readouterr().out.count("[required]") == 1


def test_help_shows_a_switch_that_is_on_and_a_default_that_the_description_states(monkeypatch, capsys):
    class Mine(Settings):
        shuffle: bool = Field(True, description="Shuffle.")
        quiet: bool = Field(False, description="Hush.")
        steps: int = Field(5, description="Steps. [default: 7]")

    monkeypatch.setattr("sys.argv", ["mine", "go", "--help"])
    with pytest.raises(SystemExit):
        run("mine", "", {"Job": {"go": with_settings(Mine)(lambda settings: None)}})
    assert re.findall(r"(\w+)\.\s+\[default: (\w+)\]", capsys.readouterr().out) == [("Shuffle", "on"), ("Steps", "7")]


def sections(screen):
    """The names that each section of a help screen lists, by its title."""
    found = re.findall(r"^(\S.*):\n((?:  .*\n)+)", screen, re.MULTILINE)
    return {title: re.findall(r"^  (\S+)", body, re.MULTILINE) for title, body in found}


@pytest.mark.parametrize(
    ("program", "in_order"), [("pref-gen", "import label audit push"), ("pref-train", "recouple score ppl compare")]
)
def test_commands_are_listed_by_job_in_the_order_in_which_data_goes(command, program, in_order):
    jobs = list(sections(command(program, "--help")).values())
    places = [next(place for place, job in enumerate(jobs) if name in job) for name in in_order.split()]
    assert places == sorted(set(places))
    assert {name for job in jobs for name in job} == {"--help", *(name for p, name in COMMANDS if p == program)}


@pytest.mark.parametrize(("program", "name"), COMMANDS)
def test_few_flags_are_common_and_no_required_one_is_advanced(command, program, name):
    screen = command(program, name, "--help")
    assert 0 < len(sections(screen)["Options"]) <= 12
    assert "[required]" not in screen.partition("Advanced options:")[2]


def test_advanced_flags_are_listed_too(command):
    listed = sections(command("pref-gen", "gym", "--help"))
    assert listed["Arguments"] == ["ENV_ID"]
    assert {"--policy", "--out"} <= set(listed["Options"])
    assert {"--executor", "--reason-temperature", "--json"} <= set(listed["Advanced options"])


@pytest.mark.slow
def test_each_command_ends_with_the_next_one(command, follow, tmp_path):
    sizes = "--episodes 4 --eval-episodes 2 --pairs 4 --eval-pairs 1 --episode-length 40 --workers 1"
    made = command("pref-gen", "gym", "Pendulum-v1", *sizes.split(), "--out", "my data")
    assert "6 episodes" in made.splitlines()[-1]
    follow(follow(made, more="--steps 2"))
    assert len((tmp_path / "scores.csv").read_text().splitlines()) == 1 + 6


def test_an_import_ends_with_its_count_and_the_next_command(command, follow, tmp_path):
    rng = np.random.default_rng(0)
    for name in ("first.npz", "second.npz"):
        np.savez(tmp_path / name, obs=rng.random((9, 6, 3)), action=rng.random((9, 6, 2)), reward=rng.random((9, 6)))
    imported = command("pref-gen", "import", "first.npz", "--task", "reach", "--out", "my arm")
    assert "Imported 9 episodes to my arm" in imported.splitlines()[-1]
    (tmp_path / "grades.csv").write_text("episode_index,grade\n" + "".join(f"{n},{1 + n % 5}\n" for n in range(9)))
    follow(imported)
    assert len(open_dataset(tmp_path / "my arm").grades("me")) == 9
    grown = command("pref-gen", "import", "second.npz", "--task", "reach", "--out", "my arm", "--append")
    assert "my arm has 18 episodes" in grown.splitlines()[-1]


def test_the_memory_flag_states_the_real_default(command):
    assert f"[default: {USUAL_GB}]" in " ".join(command("pref-train", "score", "--help").split())


@pytest.mark.parametrize(("name", "labels"), [("dataset", "pairs"), ("jumping", "ann")])
def test_the_next_command_trains_on_peoples_labels_or_else_the_usual_ones(command, request, name, labels):
    printed = command("pref-gen", "inspect", request.config.rootpath / "tests/fixtures/format-1" / name)
    assert printed.split()[-2:] == ["--labels", labels]
