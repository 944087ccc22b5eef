"""The ``pref-train`` command. Each subcommand parses, calls one Python function, and prints."""

from data_cards.commands import Command, run
from trainer.cli.methods import METHODS
from trainer.cli.push import push
from trainer.cli.rank import rank

COMMANDS: dict[str, Command] = {
    **METHODS,
    "rank": rank,
    "push": push,
}


def main() -> None:
    run("pref-train", "Train reward models and policies on preference datasets.", COMMANDS)
