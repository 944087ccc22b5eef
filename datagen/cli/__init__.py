"""The ``pref-gen`` command. Each subcommand parses, calls one Python function, and prints."""

from data_cards.commands import Command, run
from datagen.cli import datasets

COMMANDS: dict[str, Command] = {
    "inspect": datasets.inspect,
    "validate": datasets.validate,
}


def main() -> None:
    run("pref-gen", "Make, annotate and check robot preference datasets.", COMMANDS)
